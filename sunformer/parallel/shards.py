"""How a leaf is cut into a shard for each device, and how shards are packed for transport.

A leaf is flattened, padded with zeros and cut into equal rows. A shard is one row, with leading
axes of size 1 that keep the leaf's rank. A scalar cannot be cut, so every device has all of it.
"""

import math
from collections.abc import Callable, Sequence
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
    """(count, C), in NumPy or in JAX as `x` is."""
    xp = jnp if isinstance(x, jax.Array) else np
    if not x.ndim:
        return xp.broadcast_to(x, (count, 1))
    flat = xp.pad(x.ravel(), (0, -x.size % count)) if x.size % count else x.ravel()
    return flat.reshape(count, flat.size // count)


def shard_of(x: Array, device: int | jax.Array, count: int) -> Array:
    return to_rows(x, count)[device].reshape(shard_shape(x.shape, count))


def from_rows(rows: Array, shape: Shape) -> Array:
    return rows.ravel()[: math.prod(shape)].reshape(shape)


def bucket_sizes(widths: Sequence[int], most_columns: int) -> list[int]:
    """How many neighbouring parts each bucket holds."""
    sizes, room = list[int](), -1
    for width in widths:
        if width > room:
            sizes.append(0)
            room = most_columns
        sizes[-1] += 1
        room -= width
    return sizes


def in_buckets(
    exchange: Callable[[jax.Array], jax.Array], parts: Sequence[jax.Array], most_columns: int
) -> list[jax.Array]:
    """`exchange` of each part, with neighbours joined along the last axis up to `most_columns`.

    No bucket depends on another, so a scheduler may start each as soon as its parts exist.
    """
    results: list[jax.Array] = []
    for size in bucket_sizes([part.shape[-1] for part in parts], most_columns):
        bucket = parts[len(results) : len(results) + size]
        exchanged = exchange(jnp.concatenate(bucket, axis=-1))
        results += jax.lax.split(exchanged, [x.shape[-1] for x in bucket], exchanged.ndim - 1)
    return results
