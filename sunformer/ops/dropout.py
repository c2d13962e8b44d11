"""Dropout bits that depend on an example's key and on global positions, and on nothing else.

They come from a hash of counters, so any tile, thread or device can compute its own share.
ops/native/vector_math.h holds the same hash.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Integer, UInt32


def random_bits(
    seed: UInt32[Array, "..."], position: Integer[Array, "..."]
) -> UInt32[Array, "..."]:
    """Returns element `position` of stream `seed`: a Weyl sequence, finalised by MurmurHash3."""
    x = position.astype(jnp.uint32) * np.uint32(0x9E3779B9) + seed
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def drop_below(rate: float) -> np.uint32:
    """Returns the threshold below which random bits drop their element."""
    return np.uint32(min(round(rate * 2**32), 2**32 - 1))


def keeps(bits: UInt32[Array, "*shape"], rate: float) -> Bool[Array, "*shape"]:
    return bits >= drop_below(rate)


def example_seeds(key: Array, batch: int) -> UInt32[Array, " B"]:
    """Returns a seed per example, from one key or a key per example. Raw uint32 keys work too."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"dropout_key must be made by jax.random.key, got {dtype or type(key)}")
    if key.shape == ():
        return jax.random.bits(key, (batch,), jnp.uint32)
    if key.shape == (batch,):
        return jax.vmap(lambda one: jax.random.bits(one, (), jnp.uint32))(key)
    raise ValueError(
        f"dropout_key must be one key or one for each of {batch} examples, got shape {key.shape}"
    )


def dropout(x: Array, rate: float, key: Array | None, positions: Array | None = None) -> Array:
    """Drops elements of (B, T, D) at `rate` and scales up the rest. No key means evaluation.

    `positions` (1, T) says where the columns lie in their whole rows.
    """
    if key is None or rate == 0:
        return x
    batch, length, width = x.shape
    positions = jnp.arange(length)[None] if positions is None else positions
    rows = random_bits(example_seeds(key, batch)[:, None], positions)
    bits = random_bits(rows[..., None], jnp.arange(width)[None, None])
    return jnp.where(keeps(bits, rate), x.astype(jnp.float32) / (1 - rate), 0)
