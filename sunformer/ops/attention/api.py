"""The public attention function: flash attention with GQA, sliding windows and packed sequences."""

import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sunformer.ops.attention import fused, reference
from sunformer.ops.attention.mods import MaskMod, ScoreMod
from sunformer.ops.attention.plan import check_fusion, plan_by_platform, record, recording
from sunformer.ops.attention.problem import UNLIMITED, Operands, Options, describe
from sunformer.ops.attention.scores import Span, dropout_factors, with_dense_bias
from sunformer.ops.attention.tiling import AttentionPlan
from sunformer.ops.dispatch import default_if, delegate
from sunformer.ops.sharding import sharded_like
from sunformer.ops.tiles import Tiles, given_tiles


@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, return_lse: Literal[False] = ..., **options: Any
) -> jax.Array: ...
@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, return_lse: Literal[True], **options: Any
) -> tuple[jax.Array, jax.Array]: ...
def attention(  # type: ignore[misc]
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    q_offset: ArrayLike | None = None,
    window: int | None = None,
    segment_ids: ArrayLike | None = None,
    kv_segment_ids: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    scale: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    return_lse: bool = False,
    fusion: str = "auto",
    backend: str = "auto",
    tiles: Tiles | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Returns softmax(scale · q kᵀ + bias) v over the visible keys, accumulated in float32.

    Args:
      q: (B, T, H, E), in float32, bfloat16 or float16.
      k, v: (B, S, K, E) in q's dtype, where K divides H.
      causal: a query sees no later position.
      q_offset: query i is at position i + q_offset, and key j at j. A scalar or (B,), and may be
        traced. The default, S - T, lines up the last query with the last key.
      window: a query sees keys less than this many positions away.
      segment_ids, kv_segment_ids: (B, T) and (B, S) integers. A query sees keys of its own
        segment. The second defaults to the first.
      mask: booleans that broadcast to (B, H, T, S). True is visible.
      bias: floats that broadcast to (B, H, T, S). Differentiable, and -inf hides a key.
      softcap: squashes scaled scores to softcap · tanh(score / softcap), before the bias.
      scale: defaults to E ** -0.5.
      dropout_rate, dropout_key: drops weights, with one key or a key per example.
      mask_mod: `(b, h, i, j) -> visible`, of the example, the query head, and the query's and the
        key's positions. Tiles that it hides are skipped.
      score_mod: `(score, b, h, i, j) -> score`, after the bias. Arrays that it closes over get
        gradients.
      return_lse: also returns each query's log-sum-exp, float32 (B, H, T). It is differentiable.
      fusion: "none", "coarse", "fine", or "auto" to choose by length.
      backend: "xla", "native", "cuda", "cudnn", your own, or "auto" for the fastest on the
        platform that the call is compiled for. `attention_plan` tells which.
      tiles: queries and keys in a tile, where there are tiles. Coarse fusion takes all the keys.

    Returns:
      (B, T, H, E) in q's dtype. A query that sees no key gives 0.
    """
    operands, options = describe(
        q,
        k,
        v,
        causal=causal,
        q_offset=q_offset,
        window=window,
        segment_ids=segment_ids,
        kv_segment_ids=kv_segment_ids,
        mask=mask,
        bias=bias,
        softcap=softcap,
        scale=scale,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        mask_mod=mask_mod,
        score_mod=score_mod,
        return_lse=return_lse,
    )
    out, lse = attend_with_lse(operands, options, fusion, backend, tiles)
    return out if lse is None else (out, lse)


def attend(
    operands: Operands, options: Options, fusion: str, backend: str, tiles: Tiles | None = None
) -> jax.Array:
    """Runs attention on the operands and options that `describe` returned."""
    return attend_with_lse(operands, options, fusion, backend, tiles)[0]


def attend_with_lse(
    operands: Operands, options: Options, fusion: str, backend: str, tiles: Tiles | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the output, and the log-sum-exp if the options ask for it."""
    is_empty = 0 in operands.q.shape or 0 in operands.k.shape
    B, T, H, _ = operands.q.shape
    if run := delegate("attention", backend):
        check_fusion(fusion)
        record({"default": AttentionPlan(run.backend.name, "none" if fusion == "auto" else fusion)})
        tiling = {"fusion": default_if(fusion == "auto", fusion), "tiles": given_tiles(tiles)}
        if not is_empty:
            keywords = _keywords(*with_dense_bias(operands, options)) | tiling
            if not options.returns_lse:
                return run(operands.q, *operands[:3], **keywords), None
            like = operands.q, jax.ShapeDtypeStruct((B, H, T), jnp.float32)
            return run(like, *operands[:3], **keywords)
    else:
        plans = plan_by_platform(operands, options, fusion, backend, tiles)
        if not is_empty:
            return sunformer_attention(operands, options, tuple(plans.items()))
    lse = jnp.full((B, H, T), -jnp.inf, jnp.float32) if options.returns_lse else None
    return jnp.zeros_like(operands.q), lse


def _keywords(operands: Operands, options: Options) -> dict[str, object]:
    """Returns the call's options under `attention`'s names, for a user's back end."""
    (_, T, _, E), S = operands.q.shape, operands.k.shape[1]

    def dropout(weights: jax.Array) -> jax.Array:
        factors = dropout_factors(operands, options, Span(0, T), Span(0, S))
        return (weights * factors).astype(weights.dtype)

    offsets, k_segments = operands.offsets, operands.k_segments
    return {
        "causal": options.ahead < options.behind,
        "q_offset": default_if(options.default_offsets, offsets[:, 0] - offsets[:, 1]),
        "window": None if options.behind == UNLIMITED else options.behind + 1,
        "segment_ids": operands.q_segments,
        "kv_segment_ids": default_if(k_segments is operands.q_segments, k_segments),
        "mask": operands.mask,
        "bias": operands.bias,
        "softcap": options.softcap,
        "scale": default_if(options.scale == E**-0.5, options.scale),
        "dropout": None if operands.seeds is None else dropout,
        "precision": options.precision,
        "mask_mod": operands.mask_mod and jnp.vectorize(operands.mask_mod),
        "score_mod": operands.score_mod and jnp.vectorize(operands.score_mod),
        "return_lse": options.returns_lse,
    }


@functools.partial(jax.jit, static_argnums=(1, 2))
def sunformer_attention(
    operands: Operands, options: Options, plans: fused.Plans
) -> tuple[jax.Array, jax.Array | None]:
    def run(operands: Operands) -> tuple[jax.Array, jax.Array | None]:
        if plans[0][1].fusion == "none":
            out, lse = reference.attend(operands, options)
        else:
            out, lse = fused.attend(operands, options, plans)
        # With q's axes, so that it can be given q's sharding.
        return out, lse.swapaxes(1, 2)[..., None] if options.returns_lse else None

    out, lse = sharded_like(run, operands.q)(operands)
    return out, None if lse is None else lse[..., 0].swapaxes(1, 2)


def attention_plan(
    q: ArrayLike | jax.ShapeDtypeStruct,
    k: ArrayLike | jax.ShapeDtypeStruct,
    v: ArrayLike | jax.ShapeDtypeStruct,
    *,
    fusion: str = "auto",
    backend: str = "auto",
    tiles: Tiles | None = None,
    **options: Any,
) -> AttentionPlan:
    """Returns how `attention` would run on JAX's default device, without computing anything.

    q, k and v may be `jax.ShapeDtypeStruct`s.
    """
    plans: list[AttentionPlan] = []

    def trace(*qkv: jax.Array) -> None:
        operands, described = describe(*qkv, **options)
        plan = attend if delegate("attention", backend) else plan_by_platform
        plan(operands, described, fusion, backend, tiles)

    with recording(plans):
        jax.eval_shape(trace, q, k, v)
    return plans[0]
