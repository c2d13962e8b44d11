"""Positions in packed rows, and position encodings: RoPE, ALiBi and T5's relative buckets."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

from sunformer.ops.dispatch import Backend
from sunformer.ops.recompute import after

ROPE_BASE = 10_000.0


def packed_positions(segments: Integer[Array, "B T"]) -> Integer[Array, "B T"]:
    """Returns each token's position within its example, a run of equal segment ids."""
    columns = jnp.arange(segments.shape[1])[None]
    starts = segments != jnp.roll(segments, 1, axis=1)
    return columns - jax.lax.cummax(jnp.where(starts, columns, 0), axis=1)


def example_edges(
    segments: Integer[Array, "B T"], columns: Integer[Array, "B P"], *, last: bool
) -> Integer[Array, "B P"]:
    """Returns the first or the last column of the example that has each of the `columns`."""
    moves = packed_positions(segments[:, ::-1])[:, ::-1] if last else -packed_positions(segments)
    return columns + jnp.take_along_axis(moves, columns, axis=1)


def positions_skipping(
    positions: Integer[Array, "#B T"], skipped: Bool[Array, "B T"]
) -> Integer[Array, "B T"]:
    """Renumbers each example's positions without the skipped tokens, which get -1."""
    before = jnp.cumsum(skipped, axis=1) - skipped
    at_start = jax.lax.cummax(jnp.where(positions == 0, before, 0), axis=1)
    return jnp.where(skipped, -1, positions - (before - at_start))


def last_unskipped(
    positions: Integer[Array, "#B T"], skipped: Bool[Array, "B T"]
) -> Integer[Array, "B T"]:
    """Returns the last unskipped column at or before each column, or else its example's first."""
    columns = jnp.arange(skipped.shape[1])[None]
    return jax.lax.cummax(jnp.where(skipped & (positions > 0), 0, columns), axis=1)


def rope_inverse_frequencies(size: int, base: float = ROPE_BASE) -> np.ndarray:
    """Returns RoPE's radians per position for each pair of `size` features.

    It is float32 throughout, as published models were trained with such values.
    """
    return 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))  # so that like layers share one trace
def apply_rope(
    x: Float[Array, "B T H E"],
    positions: Integer[Array, "#B T"],
    frequencies: tuple[float, ...],
    interleaved: bool,
    backend: Backend,
) -> Float[Array, "B T H E"]:
    """Applies rotary position embeddings (RoPE) to the first features of each head, in float32.

    Pair i turns by `positions * frequencies[i]`. The features after the last pair are unchanged.
    """
    pairs = len(frequencies)
    x = x.astype(jnp.float32)
    angles = positions[:, :, None, None] * jnp.array(frequencies, jnp.float32)[None, None, None]
    # In a buffer of their own, or XLA computes them again for each head and each layer.
    cos, sin = after(jnp.stack([jnp.cos(angles), jnp.sin(angles)]), positions, backend)
    first, rest = jnp.split(x, [2 * pairs], axis=-1)
    a, b = (first[..., ::2], first[..., 1::2]) if interleaved else jnp.split(first, 2, axis=-1)
    rotated = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2)
    return jnp.concatenate([rotated.reshape(*x.shape[:3], 2 * pairs), rest], axis=-1)


def alibi(heads: int, key_positions: Integer[Array, "B S"]) -> Float[Array, "B H 1 S"]:
    """Returns the ALiBi attention bias: a slope per head times the key's position.

    The query's position is left out, since it would cancel in the softmax.
    """
    power_of_two = 1 << int(math.log2(heads))
    steps = np.concatenate([np.arange(1, power_of_two + 1), np.arange(heads - power_of_two) + 0.5])
    slopes = jnp.array(2 ** (-8 * steps / power_of_two), jnp.float32)
    return slopes[None, :, None, None] * key_positions[:, None, None, :]


def relative_position_buckets(ahead: Array, causal: bool, buckets: int, limit: int) -> Array:
    """Returns T5's relative position bucket for a key that lies `ahead` of its query.

    Near distances have a bucket each, and far ones share buckets on a logarithmic scale.
    """
    each_way = buckets if causal else buckets // 2
    exact = each_way // 2
    distances = np.arange(limit + 1, dtype=np.float32)
    far = np.log(np.maximum(distances / exact, 1)) / math.log(limit / exact) * (each_way - exact)
    table = np.where(distances < exact, distances, np.minimum(exact + far, each_way - 1))
    distance = jnp.maximum(-ahead, 0) if causal else abs(ahead)
    bucket = jnp.array(table.astype(np.int32))[jnp.minimum(distance, limit)]
    return bucket if causal else bucket + each_way * (ahead > 0)
