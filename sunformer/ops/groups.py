"""Groups of consecutive rows, cut into tiles of one size, for code that needs fixed shapes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer

from sunformer.trees import Tree

_TILES_PER_GROUP = 4  # on average. Each group's last tile is padded, which adds a quarter at most.


def take_rows(x: Array, indices: Array) -> Array:
    """`x[indices]`, and zeros for an index past the end."""
    return jnp.take(x, indices, axis=0, mode="fill", fill_value=0)


class Tiling(NamedTuple):
    """No tile has rows of two groups."""

    groups: Integer[Array, " tiles"]
    rows: Integer[Array, "tiles height"]  # past the end for an empty place
    positions: Integer[Array, " rows"]  # past the end for a row in no group

    @classmethod
    def of(cls, sizes: Array, count: int, unit: int = 1) -> "Tiling":
        """For `count` rows. A group that needs several tiles is cut at multiples of `unit`."""
        most = _TILES_PER_GROUP * len(sizes) * unit
        height = jax.core.min_dim((count + most - 1) // most * unit, count)
        tiles = jax.core.min_dim(count // height + len(sizes), count)
        spans = -(-sizes // height) * height
        shifts = (spans.cumsum() - spans) - (sizes.cumsum() - sizes)

        def group_at(positions: Array, lengths: Array) -> Array:
            return (positions[:, None] >= lengths.cumsum()[None, :-1]).sum(1)

        each = jnp.arange(count)
        positions = jnp.where(
            each < sizes.sum(), each + shifts[group_at(each, sizes)], tiles * height
        )
        rows = jnp.full(tiles * height, count).at[positions].set(each, mode="drop")
        return cls(
            group_at(jnp.arange(tiles) * height, spans), rows.reshape(tiles, height), positions
        )

    def cut(self, x: Array) -> Array:
        return take_rows(x, self.rows)

    def join(self, tiles: Array) -> Array:
        return take_rows(tiles.reshape(-1, tiles.shape[-1]), self.positions)

    def for_each_tile(self, stacked: Tree) -> Tree:
        """From arrays with a leading axis of groups."""
        return jax.tree.map(lambda x: x[self.groups], stacked)
