"""The ops of decoding, on every back end, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import sunformer
from sunformer.config.fields import KernelConfig
from sunformer.ops import kv_cache, quantized, sampling

RNG = np.random.default_rng


def error(got, want):
    return np.linalg.norm(np.asarray(got) - want) / np.linalg.norm(want)


@pytest.mark.parametrize("rows", [1, 7, 16, 37])
@pytest.mark.parametrize("format", quantized.FORMATS)
@pytest.mark.sampled
def test_a_stored_product_has_the_integers_of_training(each_isa, rows, format):
    jax.clear_caches()  # the layout follows the instruction set
    x, matrix, bias = (RNG(0).standard_normal(n, "f") for n in [(rows, 1100), (70, 1100), 70])
    w = quantized.quantize(matrix, format)
    got = quantized.multiply(x, w, bias, each_isa)
    if format == "int8":
        products = "int8_hadamard", None, None
        want = sunformer.linear(x, matrix.T, bias, products=products, backend="xla")
    else:
        want = quantized.multiply(x, quantized.to_int8(w), bias, "xla")
    assert error(got, np.asarray(want)) < 1e-6
    assert error(got, x @ matrix.T + bias) < {"int8": 0.015, "int4": 0.11}[format]


@pytest.mark.parametrize(("format", "bits", "limit"), [("int8", 8.1, 0.01), ("int4", 4.3, 0.11)])
def test_a_table_takes_its_bits_and_gives_its_rows(format, bits, limit):
    table, ids = 3 + RNG(0).standard_normal((640, 512), "f"), np.array([[0, 639, 65]])
    w = quantized.quantize(table, format, RNG(1).uniform(1, 1.2, 512).astype("f"))
    assert 8 * (w.values.nbytes + w.scales.nbytes) / table.size < bits
    assert error(quantized.look_up(w, ids) - 3, table[ids] - 3) < limit


@pytest.mark.parametrize(
    ("dtype", "size", "window", "limit"),
    [
        ("float32", 19, None, 1e-5),
        ("bfloat16", 80, 9, 1e-2),
        ("int8", 64, 21, 2e-2),
        ("int8", 24, None, 2e-2),
    ],
)
@pytest.mark.sampled
def test_attention_follows_the_table(each_isa, dtype, size, window, limit):
    """A run of a prompt, a short one that shares its start, and padding."""
    rng, kernels = RNG(0), KernelConfig(each_isa)
    table = rng.permutation(80).reshape(2, 40).astype("i")
    table[1, :20] = table[0, :20]
    rows, ends = np.int32([0] * 33 + [1] * 3 + [0]), np.int32([*range(1, 34), 21, 22, 23, 0])
    q, k, v = (rng.standard_normal((37, heads, size), "f") for heads in (10, 2, 2))
    bias, view = (
        rng.standard_normal((10, 40), "f"),
        kv_cache.BlockTable(*map(jnp.asarray, (table, rows, ends))),
    )
    pool = kv_cache.store(kv_cache.KVCache.empty(2, 80, size, dtype), k, v, view, kernels)
    got = kv_cache.attend(q, pool, view, kernels, scale=0.1, window=window, bias=bias)
    for t in range(36):
        seen = [*range(min(ends[t], 20 if rows[t] else 33)), *range(33, t + 1)][-(window or 40) :]
        keys, values = (x[seen].repeat(5, 1) for x in (k, v))
        scores = 0.1 * np.einsum("HE,SHE->HS", q[t], keys) + bias[:, -len(seen) :]
        want = np.einsum("HS,SHE->HE", special.softmax(scores, 1), values)
        assert error(got[t], want) < limit, t
    assert np.isfinite(got).all()


@pytest.mark.parametrize(
    ("how", "weights"),
    [
        ((0, None, None), [0, 1, 0, 0]),
        ((1, None, None), [1, 4, 2, 3]),
        ((0.5, None, None), [1, 16, 4, 9]),
        ((1, 3, None), [0, 4, 2, 3]),
        ((1, None, 0.5), [0, 4, 0, 3]),
        ((1, 2, 0.5), [0, 1, 0, 0]),
        ((1e-300, 10**12, 1), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(backend, how, weights):
    logits, draws = (
        np.log(np.float32([[1, 4, 2, 3, 99]] * 630)),
        (np.arange(630, dtype="f") + 0.5) / 630,
    )
    tokens = sampling.choose(logits, draws, sampling.settings(*how), 4, backend)
    np.testing.assert_allclose(
        np.bincount(tokens, minlength=4), np.multiply(weights, 630 / sum(weights))
    )


def test_logits_that_are_not_finite_give_no_token(each_isa):
    logits = RNG(0).standard_normal((4, 101), "f")
    logits[0, 100], logits[1, 7], logits[2, 50], logits[3, 3] = np.nan, np.inf, -np.inf, 9
    tokens = sampling.choose(logits, np.zeros(4, "f"), np.zeros(3, "f"), 101, each_isa)
    assert tokens.tolist() == [-1, -1, logits[2].argmax(), 3]
