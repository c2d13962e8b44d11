"""Attention with a `mask_mod` or a `score_mod`, as a loop that hands a back end one tile at a time.

A kernel cannot call a user's function. So XLA evaluates it on a tile: the mask function to a dense
mask, and a score function that only adds to a dense bias. A tile that the mask hides is skipped,
and the others' results are merged by the online softmax. Nothing larger than a tile is held.

Lengths are not padded. A last tile that would run past the end starts earlier, and what the tile
before it has covered is masked.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from sunformer.ops.attention.mods import Mod
from sunformer.ops.attention.problem import Backward, Gradients, Operands, Options, Softmax, Wanted
from sunformer.ops.attention.scores import Span, add_at, merge_softmax, tile_positions, visible_keys
from sunformer.ops.attention.tiling import STRIP, AttentionPlan
from sunformer.ops.dispatch import NATIVE
from sunformer.ops.sharding import vary_like
from sunformer.ops.tiles import Tiles, with_defaults
from sunformer.trees import Tree

Carry = TypeVar("Carry")
TileForward = Callable[[Operands, Options], Softmax]
TileBackward = Callable[[Backward, Options, Wanted], Gradients]
_TILE = 256  # of queries and of keys
# The native kernels skip what a mask hides by themselves, and it takes only a byte a score.
_MASKED_QUERIES, _MASKED_KEYS = 1024, 8192


def plan(
    of_back_end: AttentionPlan,
    operands: Operands,
    options: Options,
    fusion: str,
    tiles: Tiles | None,
) -> AttentionPlan:
    """Returns the back end's plan with this loop's tiles."""
    T, S = operands.q.shape[1], operands.k.shape[1]
    default = _TILE, _TILE
    if _kernel_skips(of_back_end, operands):
        default = _MASKED_QUERIES, min(_MASKED_KEYS, max(options.behind, _MASKED_QUERIES))
    queries, keys = with_defaults(tiles, default)
    keys = S if fusion == "coarse" else _even(S, keys)
    if fusion == "auto":
        fusion = "coarse" if keys == S else "fine"
    return dataclasses.replace(
        of_back_end, fusion=fusion, query_tile=_even(T, queries), key_tile=keys
    )


def _kernel_skips(plan: AttentionPlan, operands: Operands) -> bool:
    """Returns whether a hidden tile costs less to run than to recognise."""
    return plan.backend == NATIVE.name and operands.score_mod is None


def _even(length: int, limit: int) -> int:
    """Returns the size of equal tiles that cover `length` with little overlap."""
    count = max(-(-length // limit), 1)
    return min(-(-length // (count * STRIP)) * STRIP, limit, length)


class _Tile(NamedTuple):
    rows: Span
    columns: Span
    mask: jax.Array | None  # (b, h, t, s): the caller's, the mask function's and the overlap's


@dataclasses.dataclass(frozen=True)
class _Loop:
    operands: Operands
    options: Options
    plan: AttentionPlan
    in_lockstep: bool = False  # all devices visit the same tiles, as a collective in a tile needs

    def over_rows(self, visit: Callable[[Span, jax.Array, Carry], Carry], carry: Carry) -> Carry:
        """Folds `visit(rows, first new row, carry)` over the tiles of queries."""
        T, size = self.operands.q.shape[1], self.plan.tiling.query_tile

        def turn(index: jax.Array, carry: Carry) -> Carry:
            return visit(Span(jnp.minimum(index * size, T - size), size), index * size, carry)

        return jax.lax.fori_loop(0, jnp.int32(-(-T // size)), turn, carry)

    def over_keys(
        self,
        rows: Span,
        visit: Callable[[_Tile, Carry], Carry],
        carry: Carry,
        first_row: jax.Array | None = None,
    ) -> Carry:
        """Folds `visit` over the tiles of keys that any of the rows from `first_row` on can see."""
        S, size = self.operands.k.shape[1], self.plan.tiling.key_tile

        def turn(index: jax.Array, carry: Carry) -> Carry:
            columns = Span(jnp.minimum(index * size, S - size), size)
            tile = _Tile(rows, columns, self._mask(rows, columns, first_row, index * size))
            if tile.mask is None or _kernel_skips(self.plan, self.operands):
                return visit(tile, carry)
            # A loop of one turn or none updates its carry in place, and a `cond` would copy it.
            turns = self._agreed(tile.mask.any().astype(jnp.int32))
            return jax.lax.fori_loop(0, turns, lambda _, carry: visit(tile, carry), carry)

        first, end = map(jnp.int32, visible_keys(self.operands, self.options, rows, S))
        first, end = -self._agreed(-first), self._agreed(end)
        return jax.lax.fori_loop(first // size, -(-end // size), turn, carry)

    def _agreed(self, count: jax.Array) -> jax.Array:
        axes = tuple(jax.typeof(count).manual_axis_type.varying)
        return jax.lax.pmax(count, axes) if self.in_lockstep and axes else count

    def _mask(
        self, rows: Span, columns: Span, first_row: jax.Array | None, first_column: jax.Array
    ) -> jax.Array | None:
        operands, masks = self.operands, []
        if operands.mask_mod:
            positions = tile_positions(operands, self.options, rows, columns)
            masks.append(operands.mask_mod.over_tile(operands.q, *positions))
        if operands.mask is not None:
            masks.append(rows.of(columns.of(operands.mask, 3), 2))
        if operands.k.shape[1] % columns.size:
            masks.append((columns.indices() >= first_column)[None, None, None])
        if first_row is not None and operands.q.shape[1] % rows.size:
            masks.append((rows.indices() >= first_row)[None, None, :, None])
        return functools.reduce(jnp.logical_and, masks) if masks else None

    def problem(self, tile: _Tile) -> tuple[Operands, Options]:
        """Returns a tile as a call of its own, still with the score function and the bias apart."""
        whole, (rows, columns, mask) = self.operands, tile

        def part(x: Tree, span: Span, axis: int) -> Tree:
            return None if x is None else span.of(x, axis)

        operands = whole._replace(
            q=rows.of(whole.q, 1),
            k=columns.of(whole.k, 1),
            v=columns.of(whole.v, 1),
            bias=part(part(whole.bias, columns, 3), rows, 2),
            offsets=whole.offsets + jnp.stack([rows.start, columns.start])[None],
            q_segments=part(whole.q_segments, rows, 1),
            k_segments=part(whole.k_segments, columns, 1),
            mask=vary_like(mask, whole.q),
            mask_mod=None,
        )
        return operands, dataclasses.replace(self.options, default_offsets=False)

    def with_term(self, operands: Operands, tile: _Tile, mod: Mod) -> Operands:
        """Returns a tile's operands with an additive score function's term in the bias."""
        positions = tile_positions(self.operands, self.options, tile.rows, tile.columns)
        term = mod.over_tile(operands.q, *positions)
        bias = term if operands.bias is None else operands.bias + term
        return operands._replace(bias=bias, score_mod=None)


def _place(whole: jax.Array, part: jax.Array, rows: Span, axis: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), rows.start, axis)


def _add_summed(total: jax.Array, part: jax.Array) -> jax.Array:
    """Adds a gradient that is already summed over the devices, but may be typed as varying."""
    varying = (jax.typeof(x).manual_axis_type.varying for x in (part, total))
    axes = tuple(frozenset.difference(*varying))
    return total + (jax.lax.pmax(part, axes) if axes else part)


def _empty_softmax(q: jax.Array, rows: int, dtype: Tree) -> Softmax:
    B, _, H, E = q.shape
    zeros = jnp.zeros((B, H, rows), jnp.float32)
    return vary_like(Softmax(jnp.zeros((B, rows, H, E), dtype), zeros - jnp.inf, zeros), q)


def forward(run: TileForward, operands: Operands, options: Options, plan: AttentionPlan) -> Softmax:
    """Computes attention by running a back end's forward pass on each visible tile."""
    loop, mod = _Loop(operands, options, plan), operands.score_mod

    def add_tile(tile: _Tile, so_far: Softmax) -> Softmax:
        own, own_options = loop.problem(tile)
        own = loop.with_term(own, tile, mod) if mod and mod.is_additive else own
        return merge_softmax(so_far, run(own, own_options))

    def add_rows(rows: Span, _: jax.Array, whole: Softmax) -> Softmax:
        part = loop.over_keys(rows, add_tile, _empty_softmax(operands.q, rows.size, jnp.float32))
        return Softmax(*map(_place, whole, part, [rows] * 3, (1, 2, 2)))

    return loop.over_rows(
        add_rows, _empty_softmax(operands.q, operands.q.shape[1], operands.q.dtype)
    )


def backward(
    run: TileBackward, given: Backward, options: Options, plan: AttentionPlan, wanted: Wanted
) -> Gradients:
    """Sums a back end's gradients over the visible tiles.

    Given the whole row's log-sum-exp, each tile's gradient is independent of the others.
    """
    operands, saved, d_out, d_lse = given
    loop, mod = _Loop(operands, options, plan, wanted.score_mod), operands.score_mod

    def of_tile(tile: _Tile) -> Gradients:
        own, own_options = loop.problem(tile)
        rows = tile.rows
        softmax = Softmax(rows.of(saved.out, 1), rows.of(saved.peak, 2), rows.of(saved.logsum, 2))
        rest = softmax, rows.of(d_out, 1), None if d_lse is None else rows.of(d_lse, 2)
        if not (mod and mod.is_additive):
            return run((own, *rest), own_options, wanted)
        if not any(wanted):
            return run((loop.with_term(own, tile, mod), *rest), own_options, wanted)

        def bias(given: jax.Array | None, floats: Tree) -> Tree:
            return loop.with_term(own._replace(bias=given), tile, mod.with_floats(floats)).bias

        dense, pull_back = jax.vjp(bias, own.bias, mod.floats)
        own = own._replace(bias=dense, score_mod=None)
        gradients = run((own, *rest), own_options, Wanted(bias=True))
        d_bias, d_floats = pull_back(gradients.d_bias)
        return gradients._replace(d_bias=d_bias, d_floats=d_floats)

    def add_tile(tile: _Tile, sums: Gradients) -> Gradients:
        part, (rows, columns, _) = of_tile(tile), tile
        add_to_bias = functools.partial(add_at, spans={2: rows, 3: columns})
        return Gradients(
            add_at(sums.dq, part.dq, {1: rows}),
            add_at(sums.dk, part.dk, {1: columns}),
            add_at(sums.dv, part.dv, {1: columns}),
            jax.tree.map(add_to_bias, sums.d_bias, part.d_bias) if wanted.bias else None,
            jax.tree.map(_add_summed, sums.d_floats, part.d_floats) if wanted.score_mod else None,
        )

    def add_rows(rows: Span, first_row: jax.Array, sums: Gradients) -> Gradients:
        return loop.over_keys(rows, add_tile, sums, first_row)

    floats = mod.floats if mod and wanted.score_mod else None
    like = Gradients(*operands[:3], operands.bias if wanted.bias else None, floats)
    sums = loop.over_rows(add_rows, jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), like))
    return jax.tree.map(lambda total, x: total.astype(x.dtype), sums, like)
