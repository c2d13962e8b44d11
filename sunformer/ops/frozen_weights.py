"""Frozen weights in 16 or 8 bits, which are dequantized only while a matmul reads them.

This int8 is weight-only storage, for training adapters. Its small blocks are not rotated and lie
the same on every machine, so a weight can be dequantized for a float matmul in either pass.
ops/quantized.py's int8 is the operand of an integer matmul, and has no gradient.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sunformer.ops.dispatch import Backend
from sunformer.ops.recompute import after
from sunformer.ops.sharding import as_rows
from sunformer.trees import Function, Tree

_BLOCK = 64  # inputs that share a scale, which adds a sixteenth to their bytes


class Int8Blocks(NamedTuple):
    """An int8 kernel (inputs, outputs), with a scale for each output and block of inputs."""

    values: jax.Array  # int8 (blocks, block, outputs)
    scales: jax.Array  # float32 (blocks, 1, outputs)


FrozenWeight = jax.Array | Int8Blocks


@jax.jit
def quantize_blocks(kernel: jax.Array) -> Int8Blocks:
    """Quantizes a kernel (inputs, outputs) to int8, scaling each block's amax to 127."""
    blocks = kernel.reshape(-1, math.gcd(len(kernel), _BLOCK), kernel.shape[1])
    scales = abs(blocks).max(1, keepdims=True) / 127
    return Int8Blocks(jnp.round(blocks / jnp.where(scales > 0, scales, 1)).astype("int8"), scales)


def dequantize(frozen: FrozenWeight, one: jax.Array | float = 1.0) -> jax.Array:
    """Returns the weight in float32, times `one`: a 1 that the compiler may have to wait for."""
    if isinstance(frozen, Int8Blocks):
        return as_rows(frozen.values * (frozen.scales * one))
    return frozen.astype(jnp.float32) * jnp.float32(one)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def with_dequantized(
    function: Function,
    dtype: str,
    backend: Backend,
    x: jax.Array,
    frozen: FrozenWeight,
    *rest: Tree,
) -> jax.Array:
    """Returns `function(x, weight, *rest)`, dequantizing the weight to `dtype` in each pass."""
    return function(x, _just_in_time(frozen, x, dtype, backend), *rest)


def _just_in_time(
    frozen: FrozenWeight, earlier: jax.Array, dtype: str, backend: Backend
) -> jax.Array:
    """Dequantizes the weight to `dtype`, no sooner than `earlier` is computed.

    Left to itself, the compiler would dequantize each weight once, and keep it for both passes.
    """
    one = after(jnp.ones((1, 1)), as_rows(earlier), backend)[0, 0]
    return dequantize(frozen, one).astype(dtype)


def _backward(function: Function, dtype: str, backend: Backend, saved: Tree, g: jax.Array) -> Tree:
    x, frozen, *rest = saved
    weight = _just_in_time(frozen, g, dtype, backend)
    dx, *others = jax.vjp(lambda x, *rest: function(x, weight, *rest), x, *rest)[1](g)
    return dx, None, *others


with_dequantized.defvjp(lambda *arguments: (with_dequantized(*arguments), arguments[3:]), _backward)
