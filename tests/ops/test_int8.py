"""Products in int8: the same integers from every kernel, whatever the data and the devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import sunformer
from sunformer.ops import int8

FORMATS = pytest.mark.parametrize("format", int8.FORMATS)
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, "f")


@functools.partial(jax.jit, static_argnames=("format", "backend", "transposed", "tiles"))
def _both_ways(x, kernel, bias, dy, format, **options):
    def layer(x, kernel, bias):
        stored = kernel.T if options.get("transposed") else kernel
        return sunformer.linear(x, stored, bias, products=(format,) * 3, **options)

    y, pull_back = jax.vjp(layer, x, kernel, bias)
    return y, *pull_back(dy)


def results(*arguments, **options):
    return [np.float32(x) for x in _both_ways(*arguments, **options)]


@pytest.fixture(autouse=True)
def own_traces(request):
    """The instruction set is read when a function is traced."""
    if "each_isa" in request.fixturenames:
        _both_ways.clear_cache()


def layer_of(M, K, N):
    return [normal(M, K), normal(K, N), normal(N), normal(M, N)]


def assert_same(got, want):
    """One integer that differs by 1 gives 1e-4 or more. Scaling the sums may round otherwise."""
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=2e-6 * np.nanmax(abs(y), initial=0))


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@functools.cache
def awkward(format):
    """Odd sizes of two blocks, with rows of zeros, of outliers and of saturating pairs."""
    x, kernel, bias, dy = layer_of(1061, 1031, 67)
    x[1], x[2], x[3], x[4] = 0, 3, -3, 3 * np.sign(x[4])
    kernel[:, 0], kernel[:, 1], kernel[:, 2], dy[:, 5], dy[7] = 3, -3, 0, 2, -2
    x[5, 9] = kernel[8, 4] = 40
    return (x, kernel, bias, dy), results(x, kernel, bias, dy, format, backend="xla")


@FORMATS
@pytest.mark.sampled
def test_every_instruction_set_gives_xlas_integers(each_isa, format):
    arrays, want = awkward(format)
    other_way = each_isa == "xla" or int8.is_rotated(format)
    assert_same(results(*arrays, format, backend=each_isa, transposed=other_way), want)


def test_sums_of_the_largest_integers_are_exact(each_isa):
    x, kernel = (127 * RNG.choice([-1, 1, 1, 1], n).astype("f") for n in [(19, 1024), (1024, 35)])
    x[0], kernel[:, 0], kernel[:, 1] = 127, 127, -127
    y = sunformer.linear(x, kernel, products=("int8", None, None), backend=each_isa)
    np.testing.assert_allclose(y, np.int64(x) @ np.int64(kernel), rtol=3e-7)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.sampled
def test_every_instruction_set_shows_what_is_not_finite(each_isa, value):
    x, kernel = normal(5, 70), normal(70, 7)
    x[1, 69] = kernel[0, 3] = value
    for format in int8.FORMATS:
        y = sunformer.linear(x, kernel, products=(format, None, None), backend=each_isa)
        np.testing.assert_array_equal(np.isnan(y), (np.c_[:5] == 1) | (np.r_[:7] == 3))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1, 1), {}),
        ((0, 5, 3), {}),
        ((70, 2100, 130), {"tiles": (8, 8), "transposed": True}),
        ((2100, 3, 65), {"tiles": (1000, 1000)}),
    ],
)
def test_native_kernels_take_any_size(use, shape, options):
    arrays = layer_of(*shape)
    got = results(*arrays, "int8_hadamard", backend=use("native"), **options)
    assert_same(got, results(*arrays, "int8_hadamard", backend="xla"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_native_kernels_read_and_write_16_bits(use, dtype):
    x, kernel, bias, dy = layer_of(37, 130, 71)
    arrays = jnp.asarray(x, dtype), kernel, bias, jnp.asarray(dy, dtype)
    got, want = (results(*arrays, "int8", backend=x) for x in (use("native"), "xla"))
    assert_same(got[2:], want[2:])
    for x, y in zip(got[:2], want[:2], strict=True):
        assert np.mean(x != y) < 0.002  # where the last bit of float32 decides the rounding


@FORMATS
@pytest.mark.sampled
def test_a_sum_too_long_for_int32_is_right(backend, format):
    ones = np.ones((1, 140_000), np.float32)
    y = sunformer.linear(ones, ones.T, products=(format, None, None), backend=backend)
    assert y == pytest.approx(140_000, rel=0.008)  # a step of int8


def test_a_huge_outlier_touches_only_its_own_row(backend):
    x, kernel = normal(6, 128), normal(128, 40) / 100
    clean = sunformer.linear(x, kernel, products=("int8", None, None), backend=backend)
    x[2, 5] = 1e38
    y = sunformer.linear(x, kernel, products=("int8", None, None), backend=backend)
    np.testing.assert_array_equal(np.delete(y, 2, 0), np.delete(clean, 2, 0))
    assert error(np.float64(y[2]) / 1e38, kernel[5]) < 0.01


def test_the_rotation_saves_the_small_values_beside_an_outlier(backend):
    x, kernel = normal(64, 256), normal(256, 40)
    x[:, 5], kernel[5] = 100, 0.01
    plain, rotated = (
        error(sunformer.linear(x, kernel, products=(f, None, None), backend=backend), x @ kernel)
        for f in int8.FORMATS
    )
    assert rotated < plain / 3


def test_a_sharded_batch_gives_what_each_device_would_alone(backend):
    x, kernel, bias, dy = layer_of(80, 33, 21)
    halves = [results(x[n], kernel, bias, dy[n], "int8", backend=backend) for n in np.s_[:40, 40:]]
    want = [join(both) for join, *both in zip([np.vstack] * 2 + [sum] * 2, *halves, strict=True)]
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    run = functools.partial(_both_ways, format="int8", backend=backend)
    specs = P("data"), P(), P(), P("data")
    mapped = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=(*specs[::3], P(), P()))
    assert_same(jax.jit(mapped)(x, kernel, bias, dy), want)

    x, dy = jax.device_put((x, dy), NamedSharding(mesh, P("data")))
    got = run(x, kernel, bias, dy)
    assert_same(got[:2], want[:2])
    assert error(got[2], want[2]) < 0.02
    assert "all-gather" not in jax.jit(run).lower(x, kernel, bias, dy).compile().as_text()


def test_a_stack_of_kernels_is_mapped(backend):
    stacks = [np.stack(x) for x in zip(layer_of(9, 33, 21), layer_of(9, 33, 21), strict=True)]
    got = jax.vmap(functools.partial(_both_ways, format="int8", backend=backend))(*stacks)
    for n in range(2):
        assert_same([x[n] for x in got], results(*(x[n] for x in stacks), "int8", backend=backend))


@pytest.mark.parametrize("product", range(3))
@pytest.mark.sampled
def test_the_loss_takes_a_format_for_each_product(backend, product):
    x, table, targets = normal(50, 40), 0.2 * normal(90, 40), np.arange(50)

    def run(*products):
        options = {"products": products, "backend": backend, "chunk": 32}
        loss = functools.partial(sunformer.linear_cross_entropy, targets=targets, **options)
        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1)))(x, table))

    got, want = run(*("int8" if n == product else None for n in range(3))), run(None, None, None)
    errors = [error(*pair) for pair in zip(got, want, strict=True)]
    assert 1e-6 < errors.pop(product) < 0.03
    assert max(errors) < (1e-6 if product else 0.03)  # the logits reach both gradients


@FORMATS
@pytest.mark.sampled
def test_the_loss_keeps_probabilities_far_below_a_step_of_int8(backend, format):
    x, table, bias = 1 + normal(70, 24), 0.1 + 0.02 * normal(700, 24), normal(700) / 9
    targets, weights = RNG.integers(700, size=70), np.float32(np.arange(70) % 3)
    targets[0] = -100  # its weight is 0

    def gradients(format):
        def loss(x, table, bias):
            options = {"products": (format,) * 3, "backend": backend, "chunk": 40, "bias": bias}
            return sunformer.linear_cross_entropy(x, table, targets, weights, **options)

        return jax.jit(jax.grad(loss, (0, 1, 2)))(x, table, bias)

    assert max(map(error, gradients(format), gradients(None))) < 0.02


def test_what_the_tables_rows_share_does_not_reach_the_features(backend):
    x, table, targets = 4 * normal(60, 24), 5 + 0.2 * normal(3000, 24), np.arange(60)

    def gradient(format):
        options = {"products": (format,) * 3, "backend": backend}
        return jax.grad(sunformer.linear_cross_entropy)(x, table, targets, **options)

    assert error(gradient("int8"), gradient(None)) < 0.05
