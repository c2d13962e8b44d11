"""Compression of gradients and weights: the formats in which float32 values travel between devices.

In int8, each `BLOCK` values are followed by their scale: the least bfloat16 that brings the largest
to 127 or less. A block with a value that is not finite arrives as NaNs. int4 is the same with 7,
and has two values to a byte. Only local steps use it, since it needs error feedback.
"""

import functools

import jax
import jax.numpy as jnp

from sunformer.ops import native
from sunformer.ops.dispatch import NATIVE, XLA, Choice, Kernels, choose
from sunformer.ops.dtypes import downcast
from sunformer.ops.sharding import vary_like

FORMATS = ("float32", "bfloat16", "int8")  # widest first
BLOCK = 128
_BLOCK_BYTES = {"int8": BLOCK + 2, "int4": BLOCK // 2 + 2}
_bits = jax.lax.bitcast_convert_type


def granule(format: str) -> int:
    """Returns how many values the format codes together."""
    return BLOCK if format in _BLOCK_BYTES else 1


def message_dtype(format: str) -> str:
    return {"float32": "float32", "bfloat16": "uint16"}.get(format, "uint8")


def message_bytes(count: int, format: str) -> int:
    """Returns the size of the message that holds `count` values."""
    if format in _BLOCK_BYTES:
        return -(-count // BLOCK) * _BLOCK_BYTES[format]
    return count * jnp.dtype(format).itemsize


def encode(values: jax.Array, format: str) -> jax.Array:
    """Encodes (..., C) as a message for each row.

    XLA's CPU upcasts a bfloat16, so that goes as bits.
    """
    if format not in _BLOCK_BYTES:
        return values if format == "float32" else _bits(downcast(values, format), jnp.uint16)
    if format == "int4":
        blocks = _encode_int4(_in_blocks(values))
    else:
        blocks = _run(choose("encode", "auto"), _in_blocks(values))
    return blocks.reshape(*values.shape[:-1], -1)


def decode(
    message: jax.Array, format: str, width: int, addend: jax.Array | None = None
) -> jax.Array:
    """Decodes the `width` values of each row's message, and adds `addend` in float32."""
    if format not in _BLOCK_BYTES:
        values = message if format == "float32" else _bits(message, format).astype(jnp.float32)
        return values if addend is None else values + addend
    others = None if addend is None else _in_blocks(addend)
    coded = message.reshape(-1, _BLOCK_BYTES[format])
    if format == "int4":
        blocks = _decode_int4(coded, others)
    else:
        blocks = _run(choose("decode", "auto"), coded, others)
    return blocks.reshape(*message.shape[:-1], -1)[..., :width]


def padded(values: jax.Array, multiple: int) -> jax.Array:
    """Pads each row with zeros to a multiple of `multiple`."""
    extra = -values.shape[-1] % multiple
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, extra)]) if extra else values


def _in_blocks(values: jax.Array) -> jax.Array:
    return padded(values.astype(jnp.float32), BLOCK).reshape(-1, BLOCK)


def encode_reference(blocks: jax.Array, largest: int = 127) -> jax.Array:
    """Encodes float32 (blocks, BLOCK) in plain JAX, as uint8 rows of values and then a scale."""
    peak = (_bits(blocks, jnp.int32) & 0x7FFFFFFF).max(1, keepdims=True)
    finite = peak < 0x7F800000
    least = jnp.maximum(_bits(peak, jnp.float32) * (1 / largest), 2.0**-126)
    scale = jnp.where(finite, (_bits(least, jnp.int32) + 0xFFFF) >> 16, 0x7FC0)
    integers = jnp.where(finite, jnp.round(blocks * (1 / _bits(scale << 16, jnp.float32))), 0)
    parts = integers.astype(jnp.int32), scale, scale >> 8
    return jnp.concatenate([(x & 0xFF).astype(jnp.uint8) for x in parts], axis=1)


def decode_reference(message: jax.Array, addend: jax.Array | None) -> jax.Array:
    """Decodes the rows of `encode_reference` to float32 in plain JAX, and adds `addend`."""
    low, high = (message[:, at, None].astype(jnp.uint32) for at in (BLOCK, BLOCK + 1))
    scale = _bits(low << 16 | high << 24, jnp.float32)
    values = _bits(message[:, :BLOCK], jnp.int8).astype(jnp.float32) * scale
    return values if addend is None else values + addend


def _encode_int4(blocks: jax.Array) -> jax.Array:
    """Encodes as int8 up to 7, and packs each block's two halves into one."""
    first, second, scale = jnp.split(encode_reference(blocks, 7), [BLOCK // 2, BLOCK], axis=1)
    return jnp.concatenate([first << 4 | second & 15, scale], axis=1)


def _decode_int4(message: jax.Array, addend: jax.Array | None) -> jax.Array:
    packed, scale = _bits(message[:, :-2], jnp.int8), message[:, -2:]
    halves = [_bits(x >> 4, jnp.uint8) for x in (packed, packed << 4)]
    return decode_reference(jnp.concatenate([*halves, scale], axis=1), addend)


def _on_native(symbol: str, width: int, dtype: str) -> Kernels:
    def forward(*operands: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct((len(operands[0]), width), dtype)
        return vary_like(native.call(symbol, operands, {"": result})[""], operands)

    return Kernels(forward)


XLA.register("encode", Kernels(encode_reference))
XLA.register("decode", Kernels(decode_reference))
NATIVE.register("encode", _on_native("SunformerEncode", _BLOCK_BYTES["int8"], "uint8"))
NATIVE.register("decode", _on_native("SunformerDecode", BLOCK, "float32"))


@functools.partial(jax.jit, static_argnums=0)
def _run(choice: Choice, *arrays: jax.Array) -> jax.Array:
    return choice.forward(*vary_like(arrays, arrays))
