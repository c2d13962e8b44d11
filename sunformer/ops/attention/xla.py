"""Flash attention in pure JAX, for any device. Matmuls accumulate in float32.

Each tile of queries visits the keys that its positions allow. Fine fusion visits them a tile at a
time. Coarse fusion visits them once, as one span, which makes the online softmax a plain one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from sunformer.ops.attention.problem import (
    UNLIMITED,
    Backward,
    Gradients,
    Operands,
    Options,
    Softmax,
    Wanted,
)
from sunformer.ops.attention.scores import (
    Span,
    add_at,
    along_diagonals,
    biased_scores,
    distances,
    dropout_factors,
    exp_below,
    masked_scores,
    visible_keys,
)
from sunformer.ops.attention.tiling import AttentionPlan, Tiling, choose_tiling, with_tiles
from sunformer.ops.dispatch import XLA, Kernels
from sunformer.ops.sharding import vary_like
from sunformer.ops.tiles import Tiles
from sunformer.trees import Tree

Carry = TypeVar("Carry")
Padded = TypeVar("Padded", jax.Array, jax.Array | None)

# Shapes are static, so coarse fusion compiles this many widths of span and takes the narrowest
# that covers the visible keys.
_COARSE_WIDTHS = 4
# XLA holds a tile's scores whole, for every head at once, and pays for each trip round a loop. Its
# best tiles therefore do not follow a core's cache. These sizes give 512 x 512 at head size 64.
_FAST_MEMORY = 1 << 20
_COARSE_QUERIES = 256


class _Scores(NamedTuple):
    """A tile's scores, and what their gradient needs."""

    x: jax.Array
    softcap_slope: jax.Array | float
    dropout: jax.Array | float
    # From the gradient of x to those of what `score_mod` got, and of its floats.
    through_mod: Callable[[jax.Array], tuple[jax.Array, Tree]] = lambda g: (g, None)


class _Tiled:
    """The operands of a call with heads before positions, padded to whole tiles."""

    def __init__(self, operands: Operands, options: Options, tiling: Tiling) -> None:
        self.options, self.coarse = options, tiling.fusion == "coarse"
        self.T, self.S = operands.q.shape[1], operands.k.shape[1]
        self.rows, self.row_tiles = _even_tiles(self.T, tiling.query_tile)
        self.columns, self.column_tiles = _even_tiles(self.S, tiling.key_tile)
        # float16 has too little range for weights and their gradients.
        self.dtype = jnp.bfloat16 if operands.q.dtype == jnp.bfloat16 else jnp.float32

        mask = operands.mask
        if self.columns * self.column_tiles > self.S:
            padding_mask = jnp.ones((1, 1, 1, self.S), bool)
            mask = padding_mask if mask is None else mask & padding_mask
        bias = operands.bias
        if bias is not None and options.diagonal is not None:
            more = self.rows * self.row_tiles - self.T, self.columns * self.column_tiles - self.S
            bias = jnp.pad(bias, [(0, 0)] * 3 + [more])
            self.options = dataclasses.replace(options, diagonal=options.diagonal + more[0])
        else:
            bias = self.pad_queries(self.pad_keys(bias, 3), 2)
        self.operands = operands._replace(
            q=self.pad_queries(operands.q.swapaxes(1, 2).astype(self.dtype), 2),
            k=self.pad_keys(operands.k.swapaxes(1, 2).astype(self.dtype), 2),
            v=self.pad_keys(operands.v.swapaxes(1, 2).astype(self.dtype), 2),
            bias=bias,
            mask=self.pad_queries(self.pad_keys(mask, 3), 2),
            q_segments=self.pad_queries(operands.q_segments, 1),
            k_segments=self.pad_keys(operands.k_segments, 1),
        )

    def pad_queries(self, x: Padded, axis: int, value: float = 0) -> Padded:
        return _pad(x, axis, self.T, self.rows * self.row_tiles, value)

    def pad_keys(self, x: Padded, axis: int) -> Padded:
        return _pad(x, axis, self.S, self.columns * self.column_tiles, 0)

    def add_to_bias(
        self, total: jax.Array, tile: jax.Array, rows: Span, columns: Span
    ) -> jax.Array:
        if (diagonal := self.options.diagonal) is None:
            return add_at(total, tile, {2: rows, 3: columns})
        return add_at(total, along_diagonals(tile), {3: distances(diagonal, rows, columns)})

    def unpadded_bias(self, bias: jax.Array) -> jax.Array:
        if (diagonal := self.options.diagonal) is None:
            return bias[:, :, : self.T, : self.S]
        return bias[..., diagonal + 1 - self.T : diagonal + self.S]

    def matmul(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """Multiplies (B, K, m, n) by (B, K, n, p), the only layout on XLA's fast CPU path."""
        return jnp.matmul(
            left.astype(self.dtype),
            right.astype(self.dtype),
            precision=self.options.precision,
            preferred_element_type=jnp.float32,
        )

    def by_key_head(self, x: jax.Array) -> jax.Array:
        """Reshapes (B, H, t, n) to (B, K, t · H / K, n): GQA's query heads become more rows."""
        return x.reshape(*self.operands.k.shape[:2], -1, x.shape[-1])

    def per_query(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """Multiplies (B, H, t, n) by (B, K, n, p), giving (B, H, t, p)."""
        return self.matmul(self.by_key_head(left), right).reshape(*left.shape[:3], -1)

    def scores(self, q: jax.Array, rows: Span, columns: Span) -> _Scores:
        qk = self.per_query(q, columns.of(self.operands.k, 2).mT)
        where = self.options, rows, columns
        x, slope = biased_scores(qk, self.operands, *where)
        dropout, mod = dropout_factors(self.operands, *where), self.operands.score_mod
        if mod is None:
            return _Scores(masked_scores(x, self.operands, *where), slope, dropout)

        def modified(x: jax.Array, floats: Tree) -> jax.Array:
            operands = self.operands._replace(q=q.swapaxes(1, 2), score_mod=mod.with_floats(floats))
            return masked_scores(x, operands, *where)

        x, pull_back = jax.vjp(modified, x, mod.floats)
        return _Scores(x, slope, dropout, pull_back)

    def visit_keys(self, rows: Span, visit: Callable[[Span, Carry], Carry], carry: Carry) -> Carry:
        """Folds `visit` over spans that cover the keys which any example's `rows` can see."""
        carry = vary_like(carry, self.operands)
        first, end = visible_keys(self.operands, self.options, rows, self.S)
        if not self.coarse:
            return jax.lax.fori_loop(
                first // self.columns,
                -(-end // self.columns),
                lambda tile, carry: visit(Span(tile * self.columns, self.columns), carry),
                carry,
            )

        def visit_once(width: int, carry: Carry) -> Carry:
            return visit(Span(jnp.minimum(first, self.S - width), width), carry)

        widths = self._coarse_widths()
        narrowest = sum(end - first > width for width in widths[:-1])
        return jax.lax.switch(narrowest, [functools.partial(visit_once, w) for w in widths], carry)

    def _coarse_widths(self) -> list[int]:
        """Returns the static widths of key span that coarse fusion compiles, narrowest first."""
        span = self.options.behind + self.options.ahead
        if span == 2 * UNLIMITED:
            return [self.S]
        steps = min(_COARSE_WIDTHS, -(-self.S // self.rows))
        widths = {-(-self.S * step // steps) for step in range(1, steps + 1)}
        return sorted(widths | {min(self.S, self.rows + span)})

    def scan_rows(
        self, step: Callable[[Carry, Span], tuple[Carry, Tree]], carry: Carry
    ) -> tuple[Carry, Tree]:
        """Scans over tiles of queries, and joins their (B, H, rows, n) results along the rows."""
        starts = jnp.arange(self.row_tiles, dtype=jnp.int32) * self.rows
        carry, stacked = jax.lax.scan(
            lambda carry, start: step(carry, Span(start, self.rows)),
            vary_like(carry, self.operands),
            starts,
        )

        def join(x: jax.Array) -> jax.Array:
            _, B, H, _, n = x.shape
            return jnp.moveaxis(x, 0, 2).reshape(B, H, -1, n)[:, :, : self.T]

        return carry, jax.tree.map(join, stacked)


def _even_tiles(length: int, limit: int) -> tuple[int, int]:
    """Returns the size and number of equal tiles that cover `length` with little padding."""
    count = -(-length // limit)
    return (length if count == 1 else -(-length // (8 * count)) * 8), count


def _pad(x: Padded, axis: int, size: int, padded: int, value: float) -> Padded:
    if x is None or x.shape[axis] != size or size == padded:
        return x
    widths = [(0, padded - size if a == axis else 0) for a in range(x.ndim)]
    return jnp.pad(x, widths, constant_values=value)


def plan(operands: Operands, fusion: str, tiles: Tiles | None) -> AttentionPlan:
    if fusion == "none":
        return AttentionPlan("xla", "none")
    (_, T, _, E), S = operands.q.shape, operands.k.shape[1]
    tiling = choose_tiling(T, S, E, _FAST_MEMORY, fusion=fusion)
    rows = _COARSE_QUERIES if tiling.fusion == "coarse" else tiling.key_tile
    tiling = tiling._replace(query_tile=min(rows, tiling.query_tile))
    return AttentionPlan("xla", *with_tiles(tiling, tiles))


def forward(operands: Operands, options: Options, plan: AttentionPlan) -> Softmax:
    """Computes attention a tile at a time, with an online softmax."""
    tiled = _Tiled(operands, options, plan.tiling)
    B, _, H, E = operands.q.shape

    def row_tile(_: None, rows: Span) -> tuple[None, tuple[jax.Array, ...]]:
        q = rows.of(tiled.operands.q, 2)

        def visit(columns: Span, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            out, old_peak, total = carry
            x, _, dropout, _ = tiled.scores(q, rows, columns)
            peak = jnp.maximum(old_peak, x.max(-1, keepdims=True))
            weights, decay = exp_below(x, peak), exp_below(old_peak, peak)
            v = columns.of(tiled.operands.v, 2)
            out = out * decay + tiled.per_query(weights * dropout, v)
            return out, peak, total * decay + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros((B, H, rows.size, 1), jnp.float32)
        start: Tree = (jnp.zeros((B, H, rows.size, E), jnp.float32), zeros - jnp.inf, zeros)
        out, peak, total = tiled.visit_keys(rows, visit, start)
        total = jnp.where(total == 0, 1, total)
        return None, ((out / total).astype(operands.q.dtype), peak, jnp.log(total))

    _, (out, peak, logsum) = tiled.scan_rows(row_tile, None)
    return Softmax(out.swapaxes(1, 2), peak[..., 0], logsum[..., 0])


def backward(given: Backward, options: Options, plan: AttentionPlan, wanted: Wanted) -> Gradients:
    """Computes dq, dk, dv and perhaps d_bias, recomputing each tile's attention weights."""
    operands, saved, d_out, d_lse = given
    tiled = _Tiled(operands, options, plan.tiling)
    q, k, v, bias = tiled.operands[:4]
    # The softmax's gradient subtracts the weighted mean of d_weights, which equals d_out · out.
    mean = (d_out.astype(jnp.float32) * saved.out.astype(jnp.float32)).sum(-1).swapaxes(1, 2)
    mean = mean if d_lse is None else mean - d_lse
    per_row = (
        tiled.pad_queries(d_out.swapaxes(1, 2), 2),
        tiled.pad_queries(saved.peak[..., None], 2, jnp.inf),  # so that padding weighs 0
        tiled.pad_queries(saved.logsum[..., None], 2),
        tiled.pad_queries(mean[..., None], 2),
    )

    def row_tile(sums: Tree, rows: Span) -> tuple[Tree, jax.Array]:
        q_tile, d_out, peak, logsum, mean = (rows.of(x, 2) for x in (q, *per_row))
        # dk and dv are summed as (B, K, E, S), so that these are transposed and not the scores.
        q_across, d_out_across = tiled.by_key_head(q_tile).mT, tiled.by_key_head(d_out).mT

        def visit(columns: Span, carry: Tree) -> Tree:
            dq, (dk, dv, d_bias, d_floats) = carry
            x, slope, dropout, through_mod = tiled.scores(q_tile, rows, columns)
            weights = exp_below(x, peak) * jnp.exp(-logsum)
            d_weights = tiled.per_query(d_out, columns.of(v, 2).mT) * dropout
            d_scores, of_floats = through_mod(weights * (d_weights - mean))
            if operands.score_mod:  # whose slope need not be finite at a hidden key
                d_scores = jnp.where(weights > 0, d_scores, 0)
            if d_floats is not None:
                d_floats = jax.tree.map(jnp.add, d_floats, of_floats)
            if d_bias is not None:
                d_bias = tiled.add_to_bias(d_bias, d_scores, rows, columns)
            d_scores *= slope
            dq += tiled.per_query(d_scores, columns.of(k, 2))
            dk = add_at(dk, tiled.matmul(q_across, tiled.by_key_head(d_scores)), {3: columns})
            dv = add_at(
                dv, tiled.matmul(d_out_across, tiled.by_key_head(weights * dropout)), {3: columns}
            )
            return dq, (dk, dv, d_bias, d_floats)

        dq, sums = tiled.visit_keys(rows, visit, (jnp.zeros(q_tile.shape, jnp.float32), sums))
        return sums, dq

    floats = operands.score_mod.floats if operands.score_mod and wanted.score_mod else None
    like = k.mT, v.mT, bias if wanted.bias else None, floats
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), like)
    (dk, dv, d_bias, d_floats), dq = tiled.scan_rows(row_tile, zeros)
    dq = dq * options.scale
    dk = dk.mT[:, :, : tiled.S] * options.scale
    dv = dv.mT[:, :, : tiled.S]
    dq, dk, dv = (x.swapaxes(1, 2).astype(operands.q.dtype) for x in (dq, dk, dv))
    return Gradients(dq, dk, dv, None if d_bias is None else tiled.unpadded_bias(d_bias), d_floats)


XLA.register("attention", Kernels(forward, backward, plan))
