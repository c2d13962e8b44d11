"""Paged attention off the CPU, where each decoded token gathers its own slots."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from sunformer.config.fields import KernelConfig
from sunformer.ops import kv_cache

SLOTS, WIDTH = 200, 24
RNG = np.random.default_rng(0)
TABLE = RNG.permutation(SLOTS)[: 4 * WIDTH].reshape(4, WIDTH)
TABLE[1, :9] = TABLE[0, :9]  # a shared prefix
STEP = kv_cache.BlockTable.of(TABLE, [2, 0, 1, 3], [WIDTH, 1, 13, 0])  # the last is padding
Q = RNG.standard_normal((4, 6, 64), "f")
BIAS = RNG.standard_normal((6, WIDTH), "f")
MODS = (lambda b, h, i, j: (i - j) % 3 != 1, lambda x, b, h, i, j: x + 0.1 * j * (b - h))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"bias": BIAS}),
        ("float32", {"mods": MODS}),
        ("int8", {"window": 5, "bias": BIAS}),
    ],
)
def test_gathering_gives_what_a_mask_over_the_whole_cache_does(pretend, dtype, options):
    kernels = KernelConfig("xla")
    each = np.arange(SLOTS)
    whole = kv_cache.BlockTable(*map(jnp.asarray, (each[None], 0 * each, each + 1)))
    k, v = np.random.default_rng(1).standard_normal((2, SLOTS, 2, 64), "f")
    cache = kv_cache.store(kv_cache.KVCache.empty(2, SLOTS, 64, dtype), k, v, whole, kernels)
    want = kv_cache.attend(Q, cache, STEP, kernels, scale=0.1, **options)
    pretend()
    got = kv_cache.attend(Q, cache, STEP, kernels, scale=0.1, **options)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(("window", "keys"), [(None, WIDTH), (8, 8)])
def test_the_kernel_gets_only_a_tokens_own_keys(pretend, lower, window, keys):
    def attend(cache):
        return kv_cache.attend(Q, cache, STEP, KernelConfig(), scale=0.1, window=window)

    pretend()
    text = lower(attend, kv_cache.KVCache.empty(2, SLOTS, 64, "bfloat16"))
    (call,) = re.findall("custom_call @SunformerCudaAttentionForward.*", text)
    assert f"tensor<4x{keys}x2x64xbf16>" in call
    assert f"{SLOTS}x" not in call
