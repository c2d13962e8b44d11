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
from sunformer.ops.attention.problem import Operands, Options
from sunformer.ops.sharding import vary_like

_INT32 = np.iinfo(np.int32)
_FAR = 2**30  # more than any length, and a length can be added to it


class Span(NamedTuple):
    """Consecutive queries or keys."""

    start: jax.Array | int
    size: int

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        """That part of `x`, unless `x` is broadcast along the axis."""
        if x.shape[axis] in (1, self.size):
            return x
        return jax.lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

    def indices(self) -> jax.Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)


def _positions(operands: Operands, rows: Span, columns: Span) -> tuple[jax.Array, jax.Array]:
    """Global positions, shaped (B, 1, t, 1) and (B, 1, 1, s)."""
    queries = operands.offsets[:, :1] + rows.indices()[None]
    keys = operands.offsets[:, 1:] + columns.indices()[None]
    return queries[:, None, :, None], keys[:, None, None, :]


def reach(operands: Operands, options: Options) -> tuple[jax.Array | None, jax.Array | None]:
    """Query i sees the keys from i + least to i + most. Each is (B,), or None for no limit."""
    level = operands.offsets[:, 0] - operands.offsets[:, 1]

    def plus(distance: int) -> jax.Array | None:
        """Cut to ±_FAR before the sum, which may then wrap on its way to the right value."""
        low, high = max(-_FAR - distance, _INT32.min), min(_FAR - distance, _INT32.max)
        return None if low > high else level.clip(low, high) + np.int64(distance).astype(np.int32)

    return plus(-options.behind), plus(options.ahead)


def _conditions(operands: Operands, options: Options, rows: Span, columns: Span) -> list[jax.Array]:
    apart = (columns.indices()[None] - rows.indices()[:, None])[None, None]
    (least, most), conditions = reach(operands, options), []
    if most is not None:
        conditions.append(apart <= most[:, None, None, None])
    if least is not None:
        conditions.append(apart >= least[:, None, None, None])
    if operands.q_segments is not None and operands.k_segments is not None:
        of_rows, of_columns = rows.of(operands.q_segments, 1), columns.of(operands.k_segments, 1)
        conditions.append(of_rows[:, None, :, None] == of_columns[:, None, None, :])
    if operands.mask is not None:
        conditions.append(rows.of(columns.of(operands.mask, 3), 2))
    return conditions


def distances(diagonal: int, rows: Span, columns: Span) -> Span:
    """The part of a bias by distance that a rectangle reads."""
    first = diagonal + columns.start - rows.start - (rows.size - 1)
    return Span(first, rows.size + columns.size - 1)


def diagonals(bias: jax.Array, rows: int) -> jax.Array:
    """From (b, h, 1, t + s - 1) to (b, h, t, s), with each entry along one diagonal."""
    outer, length = bias.shape[:2], bias.shape[3]
    if jax.export.is_symbolic_dim(length):
        return bias[:, :, 0, jnp.arange(rows - 1, length)[None] - jnp.arange(rows)[:, None]]
    # Rows that are read one short slip by a place each. A gather's gradient would be a scatter.
    longer = jnp.broadcast_to(jnp.pad(bias, [(0, 0)] * 3 + [(0, 1)]), (*outer, rows, length + 1))
    slipped = longer.reshape(*outer, -1)[..., : rows * length].reshape(*outer, rows, length)
    return slipped[..., rows - 1 :]


def along_diagonals(tile: jax.Array) -> jax.Array:
    """The transpose of `diagonals`: from (b, h, t, s) to each diagonal's sum."""
    *outer, rows, columns = tile.shape
    like = jnp.zeros((*outer, 1, rows + columns - 1))
    return jax.vjp(lambda x: diagonals(x, rows), vary_like(like, tile))[1](tile)[0]


def with_dense_bias(operands: Operands, options: Options) -> tuple[Operands, Options]:
    """With a bias by query and key, for a back end that reads none by distance."""
    if operands.bias is None or options.diagonal is None:
        return operands, options
    bias = diagonals(operands.bias, operands.q.shape[1])
    return operands._replace(bias=bias), dataclasses.replace(options, diagonal=None)


def scores(
    qk: jax.Array, operands: Operands, options: Options, rows: Span, columns: Span
) -> tuple[jax.Array, jax.Array | float]:
    """From float32 q·k, shaped (B, H, t, s), to scores with -inf for hidden keys.

    Also returns the softcap's slope.
    """
    x = qk * options.scale
    slope: jax.Array | float = 1.0
    if options.softcap is not None:
        squashed = jnp.tanh(x / options.softcap)
        x, slope = squashed * options.softcap, 1 - squashed**2
    if operands.bias is not None and options.diagonal is not None:
        x += diagonals(distances(options.diagonal, rows, columns).of(operands.bias, 3), rows.size)
    elif operands.bias is not None:
        x += rows.of(columns.of(operands.bias, 3), 2)
    if conditions := _conditions(operands, options, rows, columns):
        x = jnp.where(functools.reduce(jnp.logical_and, conditions), x, -jnp.inf)
    return x, slope


def dropout_factors(
    operands: Operands, options: Options, rows: Span, columns: Span
) -> jax.Array | float:
    """What dropout multiplies each weight by: 0, or 1 / (1 - rate)."""
    if operands.seeds is None:
        return 1.0
    queries, keys = _positions(operands, rows, columns)
    streams = dropout.random_bits(operands.seeds[:, :, None, None], queries)
    keep = dropout.keeps(dropout.random_bits(streams, keys), options.dropout_rate)
    return jnp.where(keep, jnp.float32(1 / (1 - options.dropout_rate)), 0)


def exp_below(x: jax.Array, peak: jax.Array) -> jax.Array:
    """exp(x - peak) for x <= peak, and 0 where both are -inf.

    XLA may compute x once for its maximum and again here, fused and rounded differently. For a
    huge score that could leave the exponent far from 0, so the largest is recognised first.
    """
    shift = jnp.where(peak == -jnp.inf, 0, peak)
    return jnp.exp(jnp.where(x >= shift, x - jax.lax.stop_gradient(x), x - shift))
