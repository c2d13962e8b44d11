import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from sunformer import Ring


def mapped(function, *shape):
    axes = ("outer", "inner")[-len(shape) :]
    mesh = Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), axes)
    axis = axes if len(axes) > 1 else axes[0]

    def local(x):
        return jax.tree.map(lambda y: y[None], function(x[0], axis))

    return jax.jit(
        jax.shard_map(local, mesh=mesh, in_specs=P(axes), out_specs=P(axes), check_vma=False)
    )


@pytest.mark.parametrize(
    ("both_directions", "duplex"), [(False, False), (True, False), (True, True)]
)
@pytest.mark.parametrize("shape", [(1,), (2,), (5,), (8,), (2, 6), (3, 2)])
def test_any_ring_gives_the_sums(shape, both_directions, duplex):
    rng, count = np.random.default_rng(0), np.prod(shape)
    order = dict(zip(("inner", "outer"), map(rng.permutation, shape[::-1]), strict=False))
    ring, x = (
        Ring(order, both_directions, duplex=duplex),
        np.float32(rng.integers(100, size=(count, count, 7))),
    )

    def all_three(x, axis):
        return (
            ring.reduce_scatter(x, axis),
            ring.all_gather(x[0], axis),
            ring.all_reduce(x[0], axis),
        )

    scattered, gathered, reduced = mapped(all_three, *shape)(x)
    np.testing.assert_array_equal(scattered, x.sum(0))
    np.testing.assert_array_equal(gathered, [x[:, 0]] * count)
    np.testing.assert_array_equal(reduced, [x[:, 0].sum(0)] * count)


def test_messages_follow_the_order_and_the_program_does_not_grow():
    def program(ring, count):
        return mapped(ring.all_reduce, count).lower(jnp.ones((count, 24))).as_text()

    text = program(Ring([2, 0, 3, 1], both_directions=True), 4)
    assert "[[2, 0], [0, 3], [3, 1], [1, 2]]" in text
    assert "[[1, 3], [3, 0], [0, 2], [2, 1]]" in text
    assert program(Ring(), 3).count("\n") == program(Ring(), 12).count("\n")
    with pytest.raises(
        ValueError, match=r"each of the 3 devices of axis 'inner' once, got \[0, 1\]"
    ):
        program(Ring([0, 1]), 3)
