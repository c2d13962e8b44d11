"""Products of operands in 8 bits. Scales are float32, and taken from the data at every call.

int8 has a scale for each row along the summed axis, and its sums are exact. float8 has one for the
whole operand, a power of two, since that is what a GPU's own product takes. An infinity or a NaN
makes its scale NaN, and so shows in the result.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sunformer.ops.dtypes import narrow, narrow_product
from sunformer.ops.largest import reference as largest

FORMATS = ("int8", "float8")
_EXACT_DEPTH = 1 << 17  # so many products of two int8 fit in an int32


class Quantized(NamedTuple):
    """`values * scale`, with the summed axis last."""

    values: jax.Array
    scale: jax.Array  # (rows, 1) for int8, and a scalar for float8


def quantize(x: jax.Array, format: str, axis: int, gradient: bool = False) -> Quantized:
    """A matrix to be summed along `axis`. In float8 a gradient is e5m2, and the rest e4m3."""
    wide = x.astype(jnp.float32) if axis else x.T.astype(jnp.float32)
    if format == "int8":
        return _int8(wide)
    dtype = jnp.float8_e5m2 if gradient else jnp.float8_e4m3fn
    scale = _power_above(largest(x) / float(jnp.finfo(dtype).max))
    return Quantized((wide / scale).astype(dtype), scale)


def _int8(x: jax.Array) -> Quantized:
    peak = abs(x).max(1, keepdims=True, initial=0)
    scale = jnp.where(
        jnp.isfinite(x).all(1, keepdims=True), jnp.maximum(peak / 127, 2.0**-126), jnp.nan
    )
    return Quantized(jnp.round(x / scale).clip(-127, 127).astype(jnp.int8), scale)


def _power_above(x: jax.Array) -> jax.Array:
    """Of two. It is at least 2 ** -100, so that a scaled float8 is a normal bfloat16."""
    bits = jax.lax.bitcast_convert_type(jnp.maximum(x, 2.0**-100), jnp.int32)
    power = jax.lax.bitcast_convert_type((bits + 0x7FFFFF) & 0x7F800000, jnp.float32)
    return jnp.where(jnp.isfinite(x), power, jnp.nan)


def multiply(
    a: Quantized, b: Quantized, dtype: DTypeLike, bias: jax.Array | None = None
) -> jax.Array:
    """(M, K) by (N, K), giving (M, N) in `dtype`."""
    if a.values.dtype != jnp.int8:
        # XLA turns this very pattern into one float8 product. The scaled values are exact.
        wide = jnp.bfloat16 if jnp.dtype(dtype) == jnp.bfloat16 else jnp.float32
        left, right = (x.values.astype(wide) * x.scale.astype(wide) for x in (a, b))
        return narrow_product("MK,NK", left, right, dtype, bias)

    def exact_sums(start: int) -> jax.Array:
        left, right = (x.values[:, start : start + _EXACT_DEPTH] for x in (a, b))
        return jnp.einsum("MK,NK->MN", left, right, preferred_element_type=jnp.int32)

    starts = range(0, max(a.values.shape[1], 1), _EXACT_DEPTH)
    out = sum(exact_sums(start).astype(jnp.float32) for start in starts) * a.scale * b.scale.T
    return narrow(out if bias is None else out + bias[None], jnp.dtype(dtype).name)
