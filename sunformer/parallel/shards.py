"""How a leaf is cut into a shard for each device.

A leaf is flattened, padded with zeros and cut into equal rows. A shard is one row, with leading
axes of size 1 that keep the leaf's rank. A scalar cannot be cut, so every device has all of it.
"""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.trees import Params

Shape = tuple[int, ...]
Array = TypeVar("Array", np.ndarray, jax.Array)


def shard_shape(shape: Shape, count: int) -> Shape:
    return (*[1] * (len(shape) - 1), -(-math.prod(shape) // count)) if shape else ()


def shard_shapes(params: Params, count: int) -> Params:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shard_shape(x.shape, count), "f"), params)


def to_rows(x: Array, count: int) -> Array:
    """Flattens and pads x to (count, C), a row for each device, in NumPy or JAX as x is."""
    xp = jnp if isinstance(x, jax.Array) else np
    if not x.ndim:
        return xp.broadcast_to(x, (count, 1))
    flat = xp.pad(x.ravel(), (0, -x.size % count)) if x.size % count else x.ravel()
    return flat.reshape(count, flat.size // count)


def shard_of(x: Array, device: int | jax.Array, count: int) -> Array:
    return to_rows(x, count)[device].reshape(shard_shape(x.shape, count))


def from_rows(rows: Array, shape: Shape) -> Array:
    return rows.ravel()[: math.prod(shape)].reshape(shape)
