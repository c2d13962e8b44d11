"""`flax_attention` inside Flax's own modules, against their default attention."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from sunformer import flax_attention
from sunformer.checks.oracle import assert_close, expected, make_inputs

RNG = np.random.default_rng(0)


def nnx_pair(**settings):
    return [
        nnx.MultiHeadAttention(2, 16, **({"decode": False} | settings), **fn, rngs=nnx.Rngs(0))
        for fn in ({"attention_fn": flax_attention}, {})
    ]


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_linen_with_a_float_mask_and_dropout_switched_off(batch):
    x = RNG.normal(size=(*batch, 9, 16)).astype(np.float32)
    mask = linen.make_causal_mask(x[..., 0])
    assert mask.dtype == np.float32
    plain = linen.MultiHeadDotProductAttention(2, dropout_rate=0.5, deterministic=True)
    params = jax.jit(plain.init)(jax.random.key(0), x)

    def run(module):
        return jax.jit(jax.value_and_grad(lambda p: module.apply(p, x, mask=mask).var()))(params)

    chex.assert_trees_all_close(
        run(plain.clone(attention_fn=flax_attention)), run(plain), atol=1e-5
    )


@pytest.mark.parametrize("keys", [4, 6, 9])
def test_nnx_is_causal_lines_up_the_first_query(keys):
    x, memory = (RNG.normal(size=(2, n, 16)).astype(np.float32) for n in (6, keys))
    run = jax.jit(jax.value_and_grad(lambda module: module(x, memory, is_causal=True).var()))
    ours, theirs = (jax.tree.leaves(run(module)) for module in nnx_pair())
    chex.assert_trees_all_close(ours, theirs, atol=1e-5)


def test_nnx_decoding():
    x = RNG.normal(size=(2, 3, 16)).astype(np.float32)
    ours, whole = nnx_pair(decode=True)
    ours.init_cache(x.shape)
    steps = jnp.concatenate([ours(x[:, i : i + 1]) for i in range(3)], axis=1)
    np.testing.assert_allclose(steps, whole(x, is_causal=True, decode=False), atol=1e-5)


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_is_shared_only_when_broadcast(broadcast):
    q = np.zeros((2, 32, 2, 32), np.float32)
    v = np.broadcast_to(np.eye(32, dtype=np.float32)[None, :, None], q.shape)
    out = flax_attention(
        q, q, v, dropout_rate=0.5, dropout_rng=jax.random.key(0), broadcast_dropout=broadcast
    )
    assert 0.4 < (out == 0).mean() < 0.6
    assert (out == out[:1, :, :1]).all() == broadcast


def test_dtype_bias_precision_and_bound_options():
    inputs, bias = make_inputs(), RNG.normal(size=(2, 1, 1, 70)).astype(np.float32)
    options = {"causal": True, "window": 9, "softcap": 2.0, "bias": bias}
    out = flax_attention(*inputs[:3], dtype=jnp.float16, **options)
    assert out.dtype == jnp.float16
    assert_close({"out": out}, expected(*inputs, **options), "float16")
    on_xla = functools.partial(flax_attention, backend="xla", precision="highest")
    assert "HIGHEST" in jax.jit(on_xla).lower(*inputs[:3]).as_text()


def test_what_cannot_be_honoured_is_refused():
    x = np.ones((1, 4, 16), np.float32)
    with pytest.raises(ValueError, match="sow_weights"):
        nnx_pair()[0](x, sow_weights=True)
    custom = linen.MultiHeadDotProductAttention(
        2, attention_fn=flax_attention, qk_attn_weights_einsum_cls=lambda: jnp.einsum
    )
    with pytest.raises(ValueError, match="custom einsum"):
        custom.init(jax.random.key(0), x)
    with pytest.raises(ValueError, match="decodes from a cache"):
        flax_attention(*make_inputs(T=1, S=5)[:3], causal=True)
