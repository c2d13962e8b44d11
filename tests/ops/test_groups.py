"""`linear` with groups of rows, against one call for each group."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sunformer import linear

# Empty groups, thin ones, one over an int8 block, and rows that are in none.
SIZES, ROWS = np.array([0, 3, 1100, 0, 70, 17, 0]), 1200


def arguments(rows=ROWS, count=SIZES.size):
    rng = np.random.default_rng(0)
    shapes = (rows, 72), (count, 72, 65), (count, 65), (rows, 65)
    return [rng.standard_normal(shape, "f") for shape in shapes]


def both_ways(function, x, kernel, bias, dy):
    y, pull_back = jax.vjp(function, x, kernel, bias)
    return y, *pull_back(dy)


def one_by_one(x, kernel, bias, **how):
    *parts, rest = jnp.split(x, SIZES.cumsum())
    found = [linear(a, kernel[n], bias[n], **how) for n, a in enumerate(parts) if len(a)]
    return jnp.concatenate([*found, jnp.zeros((len(rest), kernel.shape[2]))])


@pytest.mark.parametrize("format", ["float32", "bfloat16", "int8_hadamard"])
@pytest.mark.sampled
def test_each_group_gets_its_own_product_and_gradients(format, backend):
    how = {"products": (format,) * 3, "backend": backend}

    @jax.jit
    def compare(groups, *arrays):
        functions = functools.partial(linear, groups=groups), one_by_one
        return [both_ways(functools.partial(x, **how), *arrays) for x in functions]

    chex.assert_trees_all_close(*compare(SIZES, *arguments()), rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("format", ["float32", "int8"])
@pytest.mark.parametrize("sizes", [(0, 1, 0), (0, 0, 0)])
@pytest.mark.sampled
def test_the_weights_of_an_empty_group_have_no_part(sizes, format, backend):
    x, kernel, bias, dy = arguments(1, 3)
    want = (x @ kernel[1] + bias[1:2]) * sizes[1]
    kernel[::2] = np.nan
    function = functools.partial(linear, groups=sizes, products=(format,) * 3, backend=backend)
    y, dx, d_kernel, d_bias = jax.jit(functools.partial(both_ways, function))(x, kernel, bias, dy)
    np.testing.assert_allclose(y, want, atol=0.3 if format == "int8" else 1e-5)
    assert np.isfinite(dx).all()
    assert not any(x[::2].any() for x in (d_kernel, d_bias))


def test_rows_that_are_sharded_are_still_counted_together(backend):
    x, kernel, bias, _ = arguments(8, 2)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    got = linear(sharded, kernel, bias, groups=[6, 2], backend=backend)
    want = np.concatenate([x[:6] @ kernel[0] + bias[:1], x[6:] @ kernel[1] + bias[1:]])
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"groups": [1.0, 1.0]}, "groups must be integers"),
        ({"groups": [1, 1, 0]}, r"kernel must have shape \(3, 72, N\)"),
        ({"groups": [1, 1], "transposed": True}, "neither transposed"),
        *[({"groups": x}, "counts of the rows") for x in ([2, 1], [-1, 2], [2**32, 1])],
    ],
)
def test_bad_groups_are_refused(how, message):
    with pytest.raises(ValueError, match=message):
        linear(*arguments(2, 2)[:3], **how)


@pytest.mark.parametrize("sizes", [(2, 1), (-1, 2)])
@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_the_kernel_reads_no_row_that_is_not_there(sizes, backend):
    traced = jax.jit(functools.partial(linear, backend=backend))
    with pytest.raises(jax.errors.JaxRuntimeError, match="counts of the rows"):
        traced(*arguments(2, 2)[:3], groups=sizes).block_until_ready()


def test_no_rows(backend):
    assert linear(*arguments(0, 2)[:3], groups=[0, 0], backend=backend).shape[0] == 0
