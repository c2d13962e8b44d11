"""Our attention as the `attention_fn` of Flax's own modules."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sunformer.ops.attention.api import attend
from sunformer.ops.attention.mods import MaskMod, ScoreMod
from sunformer.ops.attention.problem import describe


# Linen passes only the arguments that this signature names, so every one of them is named.
def flax_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: object = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: object = None,
    attn_weights_value_einsum: object = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    fusion: str = "auto",
    backend: str = "auto",
) -> jax.Array:
    """Runs `attention` as the `attention_fn` of a Flax module.

    It suits `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.
    Inputs are (..., length, heads, head size), and Flax's arguments keep Flax's meaning. The
    softmax is always float32. Bind the last seven arguments with `functools.partial`: they are
    those of `attention`, except that the first query lines up with the first key, as in Flax.
    """
    del force_fp32_for_softmax
    if module is not None:
        raise ValueError(
            "sow_weights needs the attention weights, which fused attention never holds"
        )
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError("flax_attention fuses both products, so it cannot use a custom einsum")
    if min(query.ndim, key.ndim) < 3 or not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        raise ValueError(
            "query, key and value must be (..., length, heads, head size) with the same leading "
            f"axes; got {query.shape}, {key.shape} and {value.shape}"
        )
    T, S = query.shape[-3], key.shape[-3]
    if T == 1 and S > 1 and (causal or window is not None or mask_mod or score_mod):
        raise ValueError(
            "causal, window and the mods need the query's position, which Flax does not pass when "
            "it decodes from a cache; leave them unbound for decoding, and use a mask"
        )

    batch = query.shape[:-3]
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    operands, options = describe(
        *(x.astype(dtype).reshape(math.prod(batch), *x.shape[-3:]) for x in (query, key, value)),
        causal=bool(is_causal or causal),
        q_offset=None if T == S else 0,
        window=window,
        mask=None if mask is None else _one_batch_axis("mask", jnp.asarray(mask, bool), batch),
        bias=None if bias is None else _one_batch_axis("bias", jnp.asarray(bias), batch),
        softcap=softcap,
        mask_mod=mask_mod,
        score_mod=score_mod,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_key=dropout_rng,
    )
    if broadcast_dropout and operands.seeds is not None:
        shared = jnp.broadcast_to(operands.seeds[:1, :1], operands.seeds.shape)
        operands = operands._replace(seeds=shared)
    options = dataclasses.replace(options, precision=precision)
    return attend(operands, options, fusion, backend).reshape(query.shape)


def _one_batch_axis(name: str, x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """Flattens the axes before (H, T, S), keeping a size of 1 if `x` is shared by the batch."""
    leading, rest = x.shape[:-3], x.shape[-3:]
    if math.prod(leading) == 1:
        return x.reshape(rest)
    try:
        return jnp.broadcast_to(x, batch + rest).reshape(-1, *rest)
    except ValueError:
        raise ValueError(f"{name} of shape {x.shape} does not fit batch axes {batch}") from None
