"""Newton-Schulz against float64, and Muon against optax's."""

import functools

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import sunformer
from sunformer.ops.newton_schulz import orthogonalize

RNG = np.random.default_rng(0)


def with_spectrum(rows, columns, power):
    """A matrix whose singular values fall as a power of their rank, as a gradient's do."""
    rank = min(rows, columns)
    u, v = (np.linalg.qr(RNG.normal(size=(n, rank)))[0] for n in (rows, columns))
    return np.float32((u * np.arange(1.0, rank + 1) ** -power) @ v.T)


def five_steps(x):
    x = np.float64(x) / (np.linalg.norm(x) + 1e-8)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def on_a_device(function):
    """Only inside `shard_map` does "auto" know that it has one device's arrays."""
    mesh = Mesh(jax.devices()[:1], "data")
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False))


# The last has more than one tile of rows and of depth.
SHAPES = (1, 5, 0), (37, 101, 1), (101, 37, 8), (64, 64, 2), (300, 210, 1)
MATRICES = [with_spectrum(*shape) for shape in SHAPES]


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_the_gram_form_is_the_plain_iteration(each_isa):
    stack = np.stack([MATRICES[1], 0 * MATRICES[1], 1e-5 * MATRICES[1]])
    *results, stacked = on_a_device(functools.partial(orthogonalize, backend=each_isa))(
        [*MATRICES, stack]
    )
    for x, got in zip([*MATRICES, stack[2]], [*results, stacked[2]], strict=True):
        assert error(got, five_steps(x)) < 3e-3
    np.testing.assert_array_equal(stacked[1], 0)


def test_bfloat16_stays_bounded_whatever_the_spectrum():
    results = jax.jit(functools.partial(orthogonalize, dtype="bfloat16"))(MATRICES[1:4])
    assert 1e-3 < error(results[0], five_steps(MATRICES[1])) < 0.06
    assert max(np.linalg.norm(x, 2) for x in results) < 1.25


def random_tree(*lead):
    shapes = {"a": (6, 10), "b": (6, 10), "c": (6, 10), "tall": (9, 5)}
    shapes |= {"embedding": (50, 6), "gain": (6,)}
    return {name: np.float32(RNG.normal(size=(*lead, *x))) for name, x in shapes.items()}


def after_steps(tx, params, state, grads):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, state), grads)[0]


RATE = optax.linear_schedule(0.1, 0.01, 4)


def optax_result(params, grads):
    rules = {
        "muon": optax.contrib.muon(RATE, weight_decay=0.1, consistent_rms=0.2),
        "adam": optax.adamw(RATE, weight_decay=0.1),
    }
    labels = {name: "adam" if name in ("embedding", "gain") else "muon" for name in params}
    theirs = optax.chain(optax.clip_by_global_norm(3.0), optax.partition(rules, labels))
    return after_steps(theirs, params, theirs.init(params), grads)[0]


@pytest.mark.parametrize(
    ("shape", "options", "tolerance"),
    [
        ((1,), {}, 2e-5),
        ((4,), {}, 2e-5),
        ((2, 3), {"collective": "xla"}, 2e-5),
        ((2,), {"transport": "int8"}, 0.05),
    ],
)
def test_on_the_ring_it_is_optax_s_muon_with_a_share_of_the_state(shape, options, tolerance):
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    mesh = Mesh(devices, ("outer", "inner")[: len(shape)])
    params, grads = random_tree(), random_tree(mesh.size, 4)
    inner = sunformer.muon(RATE, weight_decay=0.1)
    tx = sunformer.ring_sharded(inner, mesh.axis_names, max_grad_norm=3.0, **options)

    def run(params, grads):
        return after_steps(tx, params, tx.init(params), jax.tree.map(lambda x: x[0], grads))

    split = P(mesh.axis_names)
    specs = {"in_specs": (P(), split), "out_specs": (P(), split)}
    got, state = jax.jit(jax.shard_map(run, mesh=mesh, check_vma=False, **specs))(params, grads)
    want = optax_result(params, jax.tree.map(lambda x: x.mean(0), grads))
    for name in ("a", "c", "tall") if "transport" in options else params:
        np.testing.assert_allclose(got[name], want[name], atol=tolerance, err_msg=name)
    assert optax.tree.size(state.inner_state) < 1.05 * optax.tree.size(inner.init(params))


def test_a_skipped_step_changes_nothing():
    tx, params = sunformer.muon(0.1, weight_decay=0.1), random_tree()
    update = jax.jit(tx.update)
    _, state = update(random_tree(), tx.init(params), params, skip=False)
    bad = jax.tree.map(lambda x: x * np.nan, params)
    updates, after = update(bad, state, params, skip=True)
    chex.assert_trees_all_equal((updates, after), (optax.tree.zeros_like(params), state))
