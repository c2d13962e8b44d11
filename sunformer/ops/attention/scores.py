"""Scores, masks and dropout in jax.numpy, for any rectangle of queries and keys.

The standard method takes the whole rectangle, and the XLA back end one tile at a time.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.ops import dropout
from sunformer.ops.attention.problem import Operands, Options, Softmax
from sunformer.ops.sharding import vary_like

_INT32 = np.iinfo(np.int32)
_FAR = 2**30  # more than any length, and a length can be added to it


class Span(NamedTuple):
    """A range of consecutive queries or keys, with a static size."""

    start: jax.Array | int
    size: int

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        """Returns this range of `x` along `axis`, or all of `x` if it is broadcast there."""
        if x.shape[axis] in (1, self.size):
            return x
        return jax.lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

    def indices(self) -> jax.Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)


def tile_positions(
    operands: Operands, options: Options, rows: Span, columns: Span
) -> tuple[jax.Array, jax.Array]:
    """Returns the positions of queries (B, t) and keys (B, s), or one row if all share them."""
    offsets = operands.offsets[:1] if options.default_offsets else operands.offsets
    return offsets[:, :1] + rows.indices()[None], offsets[:, 1:] + columns.indices()[None]


def reach(operands: Operands, options: Options) -> tuple[jax.Array | None, jax.Array | None]:
    """Returns `(least, most)`, such that query i sees the keys from i + least to i + most.

    Each is (B,), or None for no limit.
    """
    level = operands.offsets[:, 0] - operands.offsets[:, 1]

    def plus(distance: int) -> jax.Array | None:
        """Returns `level + distance`, clipped to ±_FAR, or None if that is no limit.

        It is clipped before the sum, which may then wrap on its way to the right value.
        """
        low, high = max(-_FAR - distance, _INT32.min), min(_FAR - distance, _INT32.max)
        return None if low > high else level.clip(low, high) + np.int64(distance).astype(np.int32)

    return plus(-options.behind), plus(options.ahead)


def visible_keys(
    operands: Operands, options: Options, rows: Span, keys: int
) -> tuple[jax.Array | int, jax.Array | int]:
    """Returns the first and the end of the keys that any example's `rows` can see by position."""
    least, most = reach(operands, options)
    first = 0 if least is None else jnp.clip(rows.start + least.min(), 0, keys)
    end = keys if most is None else jnp.clip(rows.start + rows.size + most.max(), 0, keys)
    return first, end


def _conditions(operands: Operands, options: Options, rows: Span, columns: Span) -> list[jax.Array]:
    """Returns a tile's boolean masks: causal or sliding window, segments, and the caller's."""
    apart = (columns.indices()[None] - rows.indices()[:, None])[None, None]
    least, most = reach(operands, options)
    conditions = []
    if most is not None:
        conditions.append(apart <= most[:, None, None, None])
    if least is not None:
        conditions.append(apart >= least[:, None, None, None])
    if operands.q_segments is not None and operands.k_segments is not None:
        of_rows, of_columns = rows.of(operands.q_segments, 1), columns.of(operands.k_segments, 1)
        conditions.append(of_rows[:, None, :, None] == of_columns[:, None, None, :])
    if operands.mask is not None:
        conditions.append(rows.of(columns.of(operands.mask, 3), 2))
    if operands.mask_mod:
        positions = tile_positions(operands, options, rows, columns)
        conditions.append(operands.mask_mod.over_tile(operands.q, *positions))
    return conditions


def distances(diagonal: int, rows: Span, columns: Span) -> Span:
    """Returns the range of a bias by distance that a tile reads."""
    first = diagonal + columns.start - rows.start - (rows.size - 1)
    return Span(first, rows.size + columns.size - 1)


def diagonals(bias: jax.Array, rows: int) -> jax.Array:
    """Expands a bias by distance, (b, h, 1, t + s - 1), to the Toeplitz matrix (b, h, t, s)."""
    outer, length = bias.shape[:2], bias.shape[3]
    if jax.export.is_symbolic_dim(length):
        return bias[:, :, 0, jnp.arange(rows - 1, length)[None] - jnp.arange(rows)[:, None]]
    # Rows that are read one short slip by a place each. A gather's gradient would be a scatter.
    longer = jnp.broadcast_to(jnp.pad(bias, [(0, 0)] * 3 + [(0, 1)]), (*outer, rows, length + 1))
    slipped = longer.reshape(*outer, -1)[..., : rows * length].reshape(*outer, rows, length)
    return slipped[..., rows - 1 :]


def along_diagonals(tile: jax.Array) -> jax.Array:
    """Sums each diagonal of (b, h, t, s), which is the transpose of `diagonals`."""
    *outer, rows, columns = tile.shape
    like = jnp.zeros((*outer, 1, rows + columns - 1))
    return jax.vjp(lambda x: diagonals(x, rows), vary_like(like, tile))[1](tile)[0]


def with_dense_bias(operands: Operands, options: Options) -> tuple[Operands, Options]:
    """Expands a bias by distance to one by query and key, for a back end that needs that."""
    if operands.bias is None or options.diagonal is None:
        return operands, options
    bias = diagonals(operands.bias, operands.q.shape[1])
    return operands._replace(bias=bias), dataclasses.replace(options, diagonal=None)


def scores(
    qk: jax.Array, operands: Operands, options: Options, rows: Span, columns: Span
) -> tuple[jax.Array, jax.Array | float]:
    """Scales, softcaps, biases, modifies and masks float32 q·k, (B, H, t, s). Hidden keys get -inf.

    Also returns the softcap's slope.
    """
    x, slope = biased_scores(qk, operands, options, rows, columns)
    return masked_scores(x, operands, options, rows, columns), slope


def biased_scores(
    qk: jax.Array, operands: Operands, options: Options, rows: Span, columns: Span
) -> tuple[jax.Array, jax.Array | float]:
    """Returns the scores that `score_mod` gets, and the softcap's slope."""
    x = qk * options.scale
    slope: jax.Array | float = 1.0
    if options.softcap is not None:
        squashed = jnp.tanh(x / options.softcap)
        x, slope = squashed * options.softcap, 1 - squashed**2
    if operands.bias is not None and options.diagonal is not None:
        x += diagonals(distances(options.diagonal, rows, columns).of(operands.bias, 3), rows.size)
    elif operands.bias is not None:
        x += rows.of(columns.of(operands.bias, 3), 2)
    return x, slope


def masked_scores(
    x: jax.Array, operands: Operands, options: Options, rows: Span, columns: Span
) -> jax.Array:
    """Applies any `score_mod` to a tile's scores, and gives hidden keys -inf."""
    if operands.score_mod:
        positions = tile_positions(operands, options, rows, columns)
        x = operands.score_mod.over_tile(operands.q, *positions, scores=x)
    if conditions := _conditions(operands, options, rows, columns):
        x = jnp.where(functools.reduce(jnp.logical_and, conditions), x, -jnp.inf)
    return x


def dropout_factors(
    operands: Operands, options: Options, rows: Span, columns: Span
) -> jax.Array | float:
    """Returns what dropout multiplies each attention weight by: 0, or 1 / (1 - rate)."""
    if operands.seeds is None:
        return 1.0
    queries, keys = tile_positions(operands, options, rows, columns)
    streams = dropout.random_bits(operands.seeds[:, :, None, None], queries[:, None, :, None])
    keep = dropout.keeps(dropout.random_bits(streams, keys[:, None, None, :]), options.dropout_rate)
    return jnp.where(keep, jnp.float32(1 / (1 - options.dropout_rate)), 0)


def exp_below(x: jax.Array, peak: jax.Array) -> jax.Array:
    """Returns exp(x - peak) for x <= peak, and 0 where both are -inf.

    XLA may compute x once for its maximum and again here, fused and rounded differently. For a
    huge score that could leave the exponent far from 0, so the largest is recognised first.
    """
    shift = jnp.where(peak == -jnp.inf, 0, peak)
    return jnp.exp(jnp.where(x >= shift, x - jax.lax.stop_gradient(x), x - shift))


def merge_softmax(a: Softmax, b: Softmax) -> Softmax:
    """Merges the same queries' attention over two sets of keys, by the online softmax."""
    peak = jnp.maximum(a.peak, b.peak)
    weights = [jnp.where(x.peak == -jnp.inf, 0, jnp.exp(x.peak - peak + x.logsum)) for x in (a, b)]
    total = jnp.where(peak == -jnp.inf, 1, weights[0] + weights[1])
    first, second = ((x / total).swapaxes(1, 2)[..., None] for x in weights)
    return Softmax(first * a.out + second * b.out, peak, jnp.log(total))


def add_at(total: jax.Array, part: jax.Array, spans: dict[int, Span]) -> jax.Array:
    """Adds `part` to `total` at the span of each axis, summing where `total` is broadcast."""
    shared = [axis for axis in range(4) if total.shape[axis] == 1]
    part = part.astype(total.dtype).sum(shared, keepdims=True)
    starts = [
        jnp.int32(spans[a].start if a in spans and total.shape[a] > 1 else 0) for a in range(4)
    ]
    updated = jax.lax.dynamic_slice(total, starts, part.shape) + part
    return jax.lax.dynamic_update_slice(total, updated, starts)
