"""Our attention with the arguments of `jax.nn.dot_product_attention`."""

import dataclasses
import numbers
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sunformer.ops.attention.api import attend_with_lse
from sunformer.ops.attention.problem import describe


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Runs `attention` in place of `jax.nn.dot_product_attention`, whose arguments these are.

    Inputs are (B, T, H, E) or (T, H, E), and the first query lines up with the first key. One
    result differs: a query that sees no key gives 0, where JAX averages the values.

    Args:
      implementation: "cudnn" asks for that back end. Otherwise the fastest runs.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation must be None, 'xla' or 'cudnn', got {implementation!r}")
    shape = jnp.shape(query)
    q, k, v = (jnp.array(x, ndmin=4, copy=False) for x in (query, key, value))
    (B, T), S = q.shape[:2], k.shape[1]
    segments = {}
    if query_seq_lengths is not None or key_value_seq_lengths is not None:
        segments = {
            "segment_ids": _segments("query_seq_lengths", query_seq_lengths, B, T, padding=1),
            "kv_segment_ids": _segments("key_value_seq_lengths", key_value_seq_lengths, B, S, 2),
        }
    operands, options = describe(
        *(q, k, v),
        causal=is_causal,
        q_offset=None if T == S else 0,
        mask=mask,
        bias=bias,
        scale=scale,
        return_lse=return_residual,
        **segments,  # type: ignore[arg-type]
    )
    if local_window_size is not None:
        behind, ahead = _window(local_window_size)
        options = dataclasses.replace(options, behind=behind, ahead=min(ahead, options.ahead))
    backend = "cudnn" if implementation == "cudnn" else "auto"
    out, lse = attend_with_lse(operands, options, "auto", backend)
    if lse is None:
        return out.reshape(shape)
    residual = jax.lax.stop_gradient(lse).swapaxes(1, 2).astype(out.dtype)
    return out.reshape(shape), residual.reshape(shape[:-1])


def _segments(
    name: str, lengths: ArrayLike | None, batch: int, size: int, padding: int
) -> jax.Array:
    """Returns segment ids (B, size): 0 within each example's length, and `padding` after it."""
    lengths = jnp.full(batch, size) if lengths is None else jnp.asarray(lengths)
    if lengths.shape != (batch,):
        raise ValueError(f"{name} must have shape ({batch},), got {lengths.shape}")
    return jnp.where(jnp.arange(size)[None] < lengths[:, None], 0, padding)


def _window(size: int | tuple[int, int]) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(x, numbers.Integral) and x >= 0 for x in sides):
        raise ValueError(f"local_window_size must be one or two integers from 0 up, got {size!r}")
    return int(sides[0]), int(sides[1])
