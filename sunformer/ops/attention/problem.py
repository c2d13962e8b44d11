"""One attention call in the checked, normal form that every back end takes.

Shapes: B batch, T queries, S keys, H query heads, K key heads, E head size.
"""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sunformer.ops import dropout
from sunformer.ops.attention.mods import MaskMod, Mod, ScoreMod, trace_mask_mod, trace_score_mod

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
UNLIMITED = 2**40  # further than any two int32 positions are apart


class ByDistance(NamedTuple):
    """A relative position bias: it depends only on a key's distance, so it is linear in size."""

    bias: jax.Array  # (B or 1, H or 1, T + S - 1): for query i and key j, entry j - i + T - 1


class Operands(NamedTuple):
    """The arrays of a call. A mask or a bias has four axes, each of full size or of size 1."""

    q: jax.Array  # (B, T, H, E)
    k: jax.Array  # (B, S, K, E)
    v: jax.Array  # (B, S, K, E)
    bias: jax.Array | None  # float32; by distance, its last two axes are (1, T + S - 1)
    offsets: jax.Array  # int32 (B, 2): global positions of the first query and the first key
    q_segments: jax.Array | None  # int32 (B, T)
    k_segments: jax.Array | None  # int32 (B, S)
    mask: jax.Array | None
    seeds: jax.Array | None  # uint32 (B, H), from the example's key and the global head
    mask_mod: Mod | None = None
    score_mod: Mod | None = None

    @property
    def has_mods(self) -> bool:
        return self.mask_mod is not None or self.score_mod is not None


@dataclasses.dataclass(frozen=True)
class Options:
    """The static options of a call, which are known at compile time."""

    behind: int  # a query at position p sees keys at p - behind ... p + ahead
    ahead: int
    scale: float
    softcap: float | None
    dropout_rate: float
    default_offsets: bool  # the last query lines up with the last key
    precision: jax.lax.PrecisionLike = None  # of XLA's products; the native ones are the highest
    forward_only: bool = False  # no backward pass will need these very scores again
    diagonal: int | None = None  # if the bias is by distance, its entry for query i and key i
    returns_lse: bool = False  # the caller reads the log-sum-exp


class Softmax(NamedTuple):
    """The result of a fused forward pass.

    The log-sum-exp is `peak + logsum`. The parts stay apart because rounding would lose the second
    beside a huge first, as under a bias of -1e9. A row that sees nothing has -inf and 0.
    """

    out: jax.Array  # (B, T, H, E)
    peak: jax.Array  # float32 (B, H, T): the largest score
    logsum: jax.Array  # float32 (B, H, T): log of the sum of exp(score - peak)


# What a backward pass reads. The last two are the cotangents of the output and the log-sum-exp.
Backward = tuple[Operands, Softmax, jax.Array, jax.Array | None]


class Gradients(NamedTuple):
    dq: jax.Array
    dk: jax.Array
    dv: jax.Array
    d_bias: jax.Array | None = None  # may be wider than the bias; the caller sums it
    d_floats: Sequence[jax.Array] | None = None  # of those that `score_mod` closes over


class Wanted(NamedTuple):
    """Which gradients a backward pass gives, beside those of q, k and v."""

    bias: bool = False
    score_mod: bool = False


def describe(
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
    bias: ArrayLike | ByDistance | None = None,
    softcap: float | None = None,
    scale: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    return_lse: bool = False,
    k_offset: ArrayLike = 0,
    head_offset: int | jax.Array = 0,
) -> tuple[Operands, Options]:
    """Validates the arguments of `attention`, and returns them as operands and static options.

    The last two place a shard of the keys or of the heads within the whole problem.
    """
    q, k, v = _checked_qkv(q, k, v)
    (B, T, H, E), S = q.shape, k.shape[1]
    if isinstance(scale, jax.core.Tracer):
        q, scale = (q * scale).astype(q.dtype), 1.0

    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    if window is not None and (not isinstance(window, numbers.Integral) or window < 1):
        raise ValueError(f"window must be a positive Python integer or None, got {window!r}")
    reach = UNLIMITED if window is None else min(int(window) - 1, UNLIMITED)
    options = Options(
        behind=reach,
        ahead=0 if causal else reach,
        scale=max(E, 1) ** -0.5 if scale is None else _number("scale", scale),
        softcap=None if softcap is None else _number("softcap", softcap),
        dropout_rate=_number("dropout_rate", dropout_rate),
        default_offsets=q_offset is None and isinstance(k_offset, int) and k_offset == 0,
        diagonal=T - 1 if isinstance(bias, ByDistance) else None,
        returns_lse=bool(return_lse),
    )
    if options.softcap is not None and options.softcap <= 0:
        raise ValueError(f"softcap must be positive or None, got {softcap}")

    starts = (
        _offset("q_offset", S - T if q_offset is None else q_offset, B),
        _offset("k_offset", k_offset, B),
    )
    operands = Operands(
        q,
        k,
        v,
        _checked_bias(bias, (B, H, T, S)),
        jnp.stack(starts, axis=1),
        *_checked_segments(segment_ids, kv_segment_ids, B, T, S),
        _checked_mask(mask, (B, H, T, S)),
        _seeds(options.dropout_rate, dropout_key, B, head_offset + jnp.arange(H)),
        trace_mask_mod(mask_mod, q),
        trace_score_mod(score_mod, q),
    )
    return operands, options


def _number(name: str, value: ArrayLike) -> float:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a Python number, got {value!r}") from None
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {value}")
    return number


def _checked_qkv(
    q: ArrayLike, k: ArrayLike, v: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k, v = map(jnp.asarray, (q, k, v))
    got = f"got q {q.shape}, k {k.shape}, v {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"q, k and v must be (batch, length, heads, head size); {got}")
    if k.shape != v.shape:
        raise ValueError(f"k and v must have the same shape; {got}")
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(f"q and k must have the same batch and head size; {got}")
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(f"k's {k.shape[2]} heads must divide q's {q.shape[2]}; {got}")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in DTYPES:
        raise TypeError(
            "q, k and v must all be float32, all bfloat16 or all float16; "
            f"got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    return q, k, v


def _integers(name: str, x: ArrayLike) -> jax.Array:
    """Returns `x` as int32, and raises if it is not integer or does not fit."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and (x != x.astype(np.int32)).any():
        raise ValueError(f"{name} must fit in int32, got values {x.min()} to {x.max()}")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    return x.astype(jnp.int32)


def _offset(name: str, offset: ArrayLike, batch: int) -> jax.Array:
    offset = _integers(name, offset)
    if offset.shape not in ((), (1,), (batch,)):
        raise ValueError(f"{name} must be a scalar or have shape ({batch},), got {offset.shape}")
    return jnp.broadcast_to(offset, (batch,))


def _checked_segments(
    of_queries: ArrayLike | None, of_keys: ArrayLike | None, B: int, T: int, S: int
) -> tuple[jax.Array | None, jax.Array | None]:
    if of_queries is None:
        if of_keys is not None:
            raise ValueError("kv_segment_ids was given without segment_ids; pass both")
        return None, None
    if of_keys is None and S != T:
        raise ValueError(f"kv_segment_ids is required, since there are {T} queries and {S} keys")

    def checked(name: str, ids: ArrayLike, length: int) -> jax.Array:
        ids = _integers(name, ids)
        if ids.shape != (B, length):
            raise ValueError(f"{name} must have shape {(B, length)}, got {ids.shape}")
        return ids

    of_queries = checked("segment_ids", of_queries, T)
    return of_queries, of_queries if of_keys is None else checked("kv_segment_ids", of_keys, S)


def _four_axes(name: str, x: jax.Array, full: tuple[int, ...]) -> jax.Array:
    """Returns `x` with leading axes of size 1, checked to broadcast to (B, H, T, S)."""
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(size not in (1, n) for size, n in zip(shape, full, strict=True)):
        raise ValueError(f"{name} must broadcast to (B, H, T, S) = {full}, got shape {x.shape}")
    return x.reshape(shape)


def _checked_mask(mask: ArrayLike | None, full: tuple[int, ...]) -> jax.Array | None:
    if mask is None:
        return None
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(
            f"mask must be boolean, with True visible, got {mask.dtype}; "
            "pass an additive mask as bias"
        )
    return _four_axes("mask", mask, full)


def _checked_bias(bias: ArrayLike | ByDistance | None, full: tuple[int, ...]) -> jax.Array | None:
    if bias is None:
        return None
    if isinstance(bias, ByDistance):
        return _checked_bias(bias.bias[:, :, None], (*full[:2], 1, sum(full[2:]) - 1))
    bias = jnp.asarray(bias)
    if not jnp.issubdtype(bias.dtype, jnp.floating):
        raise TypeError(f"bias must be floating-point, got {bias.dtype}; pass booleans as mask")
    return _four_axes("bias", bias, full).astype(jnp.float32)


def _seeds(rate: float, key: jax.Array | None, batch: int, heads: jax.Array) -> jax.Array | None:
    """Returns a uint32 dropout seed for each example and head, (B, H), or None at a rate of 0."""
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    if rate == 0:
        return None
    if key is None:
        raise ValueError(f"dropout_rate is {rate}, so dropout_key is required")
    return dropout.random_bits(dropout.example_seeds(key, batch)[:, None], heads[None])
