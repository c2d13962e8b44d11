"""int8 matmuls in plain JAX. The native kernels give the same integers, as does any device.

A block of the summed axis shares a float32 scale, taken from the data at every call, and its sum is
exact. An infinity or a NaN makes its block's scale NaN, and so shows in the result.
"""

import jax
import jax.numpy as jnp

from sunformer.ops.sharding import vary_like

FORMATS = ("int8", "int8_hadamard")
BLOCK, ROTATION = 1024, 64  # as in ops/native/kernels.h
_MIN_AMAX, _MAX_AMAX = (127 - 110) << 23, 0x7F7F0000  # the bits of 2 ** -110, and of 3.39e38


def is_rotated(format: str) -> bool:
    return format == "int8_hadamard"


def rotate(x: jax.Array) -> jax.Array:
    """Multiplies each `ROTATION` columns by a Hadamard matrix, to spread an outlier over them.

    A product of two rotated operands is `ROTATION` times what it was.
    """
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % ROTATION)])
    for gap in (1 << n for n in range(ROTATION.bit_length() - 1)):
        a, b = jnp.unstack(x.reshape(len(x), x.shape[1] // (2 * gap), 2, gap), axis=2)
        x = jnp.stack([a + b, a - b], 2).reshape(x.shape)
    return x


def quantize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Quantizes each row of float32 (rows, block) to int8. Also returns the scales (rows, 1).

    A GPU's division may be two bits off. So the peak is rounded up to 8 bits, and 127 over it to
    12, which no such error can change.
    """

    def bits(x: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(x, jnp.int32)

    def leading(bits: jax.Array, dropped: int) -> jax.Array:
        return jax.lax.bitcast_convert_type(bits >> dropped << dropped, jnp.float32)

    amax = (bits(x) & 0x7FFFFFFF).max(1, keepdims=True, initial=_MIN_AMAX)  # a NaN's is highest
    factor = leading(bits(127 / leading(amax.clip(max=_MAX_AMAX) + 0xFFFF, 16)) + 0x800, 12)
    scale = jnp.where(amax <= _MAX_AMAX, 1 / factor, jnp.nan)
    return jnp.round(x * factor).astype(jnp.int8), scale


def multiply(a: jax.Array, b: jax.Array, format: str) -> jax.Array:
    """Quantizes (M, K) and (N, K) by blocks of K and multiplies them, giving float32 (M, N)."""

    def add_block(total: jax.Array, blocks: list[jax.Array]) -> tuple[jax.Array, None]:
        upcast = (x.astype(jnp.float32) for x in blocks)
        (a, a_scale), (b, b_scale) = (quantize(rotate(x) if rotated else x) for x in upcast)
        exact = jnp.einsum("MK,NK->MN", a, b, preferred_element_type=jnp.int32)
        a_scale = a_scale / ROTATION if rotated else a_scale
        return total + exact.astype(jnp.float32) * (a_scale * b_scale.T), None

    rotated = is_rotated(format)
    whole = max(a.shape[1] - 1, 0) // BLOCK  # the blocks before the last, which may be short
    total = vary_like(jnp.zeros((len(a), len(b)), jnp.float32), (a, b))
    if whole:
        stacks = [x[:, : whole * BLOCK].reshape(len(x), whole, BLOCK) for x in (a, b)]
        total, _ = jax.lax.scan(add_block, total, [x.swapaxes(0, 1) for x in stacks])
    return add_block(total, [x[:, whole * BLOCK :] for x in (a, b)])[0]
