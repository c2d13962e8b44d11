"""Products in 8 bits. `sunformer check` has their error on ordinary values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sunformer
from sunformer import Format, Policy

RNG = np.random.default_rng(0)
X, KERNEL = RNG.normal(size=(5, 19)).astype("f"), RNG.normal(size=(19, 7)).astype("f")
FORMATS = pytest.mark.parametrize("format", ["int8", "int8_hadamard", "float8"])


def results(products, x=X, kernel=KERNEL):
    y, pull_back = jax.vjp(lambda *a: sunformer.linear(*a, products=products), x, kernel)
    return y, *pull_back(jnp.sin(jnp.arange(y.size, dtype=jnp.float32)).reshape(y.shape))


@FORMATS
@pytest.mark.parametrize("product", range(3))
def test_each_product_has_its_own_format(format, product):
    products = tuple(format if n == product else None for n in range(3))
    pairs = zip(results(products), results((None,) * 3), strict=True)
    errors = [np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]
    assert 1e-3 < errors.pop(product) < 0.1
    assert errors == [0, 0]


@FORMATS
def test_scales_follow_the_data(format):
    y = results((format,) * 3)[0]
    for factor in (2.0**-60, 2.0**60, 0):
        np.testing.assert_array_equal(results((format,) * 3, X * factor)[0], y * factor)


@FORMATS
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_what_is_not_finite_is_not_hidden(format, value):
    x = X.copy()
    x[1, 2] = value
    y, _, d_kernel = results((format,) * 3, x)
    assert np.isnan(y[1]).all()
    assert np.isnan(d_kernel[2]).all()


def test_the_float8_preset_leaves_the_head_and_widened_layers_alone():
    rules = {"blocks/1": {"compute": "bfloat16"}, "blocks/2": {"weight_gradient": None}}
    policy, narrow = Policy("float8", rules), ("bfloat16",) * 3
    assert policy.format("blocks/0/mlp/out") == Format(*narrow, *["float8"] * 3)
    assert policy.format("blocks/2/mlp/out") == Format(*narrow, "float8", "float8")
    for layer in ("blocks/1/mlp/out", "blocks/0/attention/core", "head/projection"):
        assert policy.format(layer) == Format(*narrow)
