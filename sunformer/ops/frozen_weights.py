"""Frozen weights that are held narrow, and are wide only while a product reads them."""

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
    """A kernel (inputs, outputs), with a scale for each output and block of inputs."""

    values: jax.Array  # int8 (blocks, block, outputs)
    scales: jax.Array  # float32 (blocks, 1, outputs)


FrozenWeight = jax.Array | Int8Blocks


@jax.jit
def quantize_blocks(kernel: jax.Array) -> Int8Blocks:
    blocks = kernel.reshape(-1, math.gcd(len(kernel), _BLOCK), kernel.shape[1])
    scales = abs(blocks).max(1, keepdims=True) / 127
    return Int8Blocks(jnp.round(blocks / jnp.where(scales > 0, scales, 1)).astype("int8"), scales)


def dequantize(frozen: FrozenWeight, one: jax.Array | float = 1.0) -> jax.Array:
    """In float32."""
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
    """`function(x, weight, *rest)`. Each pass makes the weight in `dtype`, when its turn comes."""
    return function(x, _just_in_time(frozen, x, dtype, backend), *rest)


def _just_in_time(
    frozen: FrozenWeight, earlier: jax.Array, dtype: str, backend: Backend
) -> jax.Array:
    """Left to itself, the compiler would widen each weight once, and keep it for both passes."""
    return dequantize(frozen, after(jnp.ones((1, 1)), as_rows(earlier), backend)[0, 0]).astype(
        dtype
    )


def _backward(function: Function, dtype: str, backend: Backend, saved: Tree, g: jax.Array) -> Tree:
    x, frozen, *rest = saved
    weight = _just_in_time(frozen, g, dtype, backend)
    dx, *others = jax.vjp(lambda x, *rest: function(x, weight, *rest), x, *rest)[1](g)
    return dx, None, *others


with_dequantized.defvjp(lambda *arguments: (with_dequantized(*arguments), arguments[3:]), _backward)
