"""Matmuls of float8 (FP8) operands, with per-tensor scaling from the current amax.

An operand has one scale, a power of two, since that is what a GPU's own product takes. It comes
from the data at every call. An infinity or a NaN makes it NaN, and so shows in the result.
"""

from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sunformer.ops import amax
from sunformer.ops.derivatives import like
from sunformer.ops.dtypes import rounded_matmul


class Quantized(NamedTuple):
    """A float8 matrix that stands for `values * scale`, with the contracted axis last."""

    values: jax.Array
    scale: jax.Array


def quantize(x: jax.Array, axis: int, gradient: bool = False) -> Quantized:
    """Quantizes a matrix to be contracted along `axis`: to e5m2 if a gradient, or else to e4m3."""
    upcast = x.astype(jnp.float32) if axis else x.T.astype(jnp.float32)
    dtype = jnp.float8_e5m2 if gradient else jnp.float8_e4m3fn
    scale = _power_above(amax.reference(x) / float(jnp.finfo(dtype).max))
    return Quantized((upcast / scale).astype(dtype), scale)


def _power_above(x: jax.Array) -> jax.Array:
    """Rounds x up to a power of two, at least 2**-100, so a scaled float8 is a normal bfloat16."""
    bits = jax.lax.bitcast_convert_type(jnp.maximum(x, 2.0**-100), jnp.int32)
    power = jax.lax.bitcast_convert_type((bits + 0x7FFFFF) & 0x7F800000, jnp.float32)
    return jnp.where(jnp.isfinite(x), power, jnp.nan)


def multiply(
    a: Quantized, b: Quantized, dtype: DTypeLike, bias: jax.Array | None = None
) -> jax.Array:
    """Multiplies (M, K) by (N, K) and adds the bias, giving (M, N) in `dtype`."""
    # XLA turns this very pattern into one float8 product. The scaled values are exact.
    upcast = jnp.bfloat16 if jnp.dtype(dtype) == jnp.bfloat16 else jnp.float32

    def matmul(a: Quantized, b: Quantized, bias: jax.Array | None) -> jax.Array:
        left, right = (x.values.astype(upcast) * x.scale.astype(upcast) for x in (a, b))
        return rounded_matmul("MK,NK", left, right, dtype, bias)

    return like(_refuse, matmul, a, b, bias)


def _refuse(*_: object) -> NoReturn:
    """Refuses other derivatives, since a tangent would be rounded at its primal's scale."""
    raise NotImplementedError("a product in float8 has only a first derivative, in reverse mode")
