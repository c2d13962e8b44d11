"""The public attention function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sunformer.ops.attention import fused, reference
from sunformer.ops.attention.plan import AttentionPlan, on_default_device, plan_by_platform
from sunformer.ops.attention.problem import Operands, Options, describe
from sunformer.ops.sharding import sharded_like
from sunformer.ops.tiles import Tiles


def attention(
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
    fusion: str = "auto",
    backend: str = "auto",
    tiles: Tiles | None = None,
) -> jax.Array:
    """softmax(scale · q kᵀ + bias) v over the visible keys, accumulated in float32.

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
      fusion: "none", "coarse", "fine", or "auto" to choose by length.
      backend: "xla", "native", "cuda", "cudnn", or "auto" for the fastest on the platform that the
        call is compiled for. `attention_plan` tells which.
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
    )
    return attend(operands, options, fusion, backend, tiles)


def attend(
    operands: Operands, options: Options, fusion: str, backend: str, tiles: Tiles | None = None
) -> jax.Array:
    """Runs a described call."""
    plans = plan_by_platform(operands, options, fusion, backend, tiles)
    if 0 in operands.q.shape or 0 in operands.k.shape:
        return jnp.zeros_like(operands.q)
    return _run(operands, options, tuple(plans.items()))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _run(operands: Operands, options: Options, plans: fused.Plans) -> jax.Array:
    def run(operands: Operands) -> jax.Array:
        if plans[0][1].fusion == "none":
            return reference.attend(operands, options)[0]
        return fused.attend(operands, options, plans)[0]

    return sharded_like(run, operands.q)(operands)


def attention_plan(
    q: Any,
    k: Any,
    v: Any,
    *,
    fusion: str = "auto",
    backend: str = "auto",
    tiles: Tiles | None = None,
    **options: Any,
) -> AttentionPlan:
    """How `attention` would run these arguments on JAX's default device. Nothing is computed.

    q, k and v may be `jax.ShapeDtypeStruct`s.
    """
    plans: dict[str, AttentionPlan] = {}

    def trace(*qkv: jax.Array) -> None:
        plans.update(plan_by_platform(*describe(*qkv, **options), fusion, backend, tiles))

    jax.eval_shape(trace, q, k, v)
    return on_default_device(plans)
