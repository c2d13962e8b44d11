"""Ragged groups of rows, such as an MoE's tokens by expert, cut into tiles of one static size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer

from sunformer.trees import Tree

_TILES_PER_GROUP = 4  # on average. Each group's last tile is padded, which adds a quarter at most.


def take_rows(x: Array, indices: Array) -> Array:
    """Returns `x[indices]`, with zeros for an index past the end."""
    return jnp.take(x, indices, axis=0, mode="fill", fill_value=0)


class Tiling(NamedTuple):
    """An assignment of grouped rows to equal tiles, in which no tile has rows of two groups."""

    groups: Integer[Array, " tiles"]
    rows: Integer[Array, "tiles height"]  # past the end for an empty place
    positions: Integer[Array, " rows"]  # past the end for a row in no group

    @classmethod
    def of(cls, sizes: Array, count: int, unit: int = 1) -> "Tiling":
        """Tiles `count` rows in groups of `sizes`. A long group is cut at multiples of `unit`."""
        most = _TILES_PER_GROUP * len(sizes) * unit
        height = jax.core.min_dim((count + most - 1) // most * unit, count)
        tiles = jax.core.min_dim(count // height + len(sizes), count)
        spans = -(-sizes // height) * height
        shifts = (spans.cumsum() - spans) - (sizes.cumsum() - sizes)

        def group_at(positions: Array, lengths: Array) -> Array:
            return (positions[:, None] >= lengths.cumsum()[None, :-1]).sum(1)

        each = jnp.arange(count)
        shifted = each + shifts[group_at(each, sizes)]
        positions = jnp.where(each < sizes.sum(), shifted, tiles * height)
        rows = jnp.full(tiles * height, count).at[positions].set(each, mode="drop")
        groups = group_at(jnp.arange(tiles) * height, spans)
        return cls(groups, rows.reshape(tiles, height), positions)

    def cut(self, x: Array) -> Array:
        """Gathers rows (count, D) into tiles (tiles, height, D), padded with zeros."""
        return take_rows(x, self.rows)

    def join(self, tiles: Array) -> Array:
        """Gathers tiles back into rows (count, D). A row in no group is 0."""
        return take_rows(tiles.reshape(-1, tiles.shape[-1]), self.positions)

    def for_each_tile(self, stacked: Tree) -> Tree:
        """Gathers each tile's entry from arrays with a leading axis of groups."""
        return jax.tree.map(lambda x: x[self.groups], stacked)
