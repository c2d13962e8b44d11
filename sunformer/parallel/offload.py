"""Optimizer offload: cuts the state's large arrays into pieces that stay in host memory."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax

from sunformer.parallel.partitions import Slices
from sunformer.parallel.shards import Shape
from sunformer.trees import OptState, Tree, by_name, map_named, path_name

PIECES = 16
Piece = dict[str, jax.Array]  # by path in the optimizer's state


class OnHost(NamedTuple):
    """A placeholder for a leaf that is offloaded."""


@dataclasses.dataclass(frozen=True)
class InPieces:
    """An offloaded leaf that is cut: each piece has an equal range of every device's entry."""

    entry_shape: Shape
    pieces: Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Offload:
    """A plan of which leaves of an optimizer's state are offloaded, and how they are cut.

    A piece has a slice of each large leaf. If they cannot be cut, one piece has them whole.
    """

    paths: Collection[str]
    shapes: Mapping[str, Shape]  # on one device, of those that are cut

    @property
    def count(self) -> int:
        return PIECES if self.shapes else 1

    def apart(self, state: OptState) -> tuple[OptState, Piece]:
        """Splits a state into what stays on the device and the offloaded leaves, by path."""
        large = {path: x for path, x in by_name(state).items() if path in self.paths}
        return map_named(lambda path, x: OnHost() if path in large else x, state), large

    def cut(self, state: OptState) -> tuple[OptState, tuple[Piece, ...]]:
        """Splits one device's state into what stays there and the offloaded pieces."""
        small, large = self.apart(state)
        return small, self.pieces(large)

    def pieces(self, large: Mapping[str, Tree]) -> tuple[Piece, ...]:
        slices = Slices(self.shapes, self.count)
        return tuple(slices.shard(large, number) for number in range(self.count))

    def by_leaf(self, pieces: Sequence[Piece]) -> dict[str, jax.Array | InPieces]:
        """Returns the offloaded leaves by path, from pieces that have a leading device axis."""
        cut = {k: InPieces(shape, [x[k] for x in pieces]) for k, shape in self.shapes.items()}
        return pieces[0] | cut


def merge_state(small: OptState, large: Mapping[str, Tree]) -> OptState:
    """Puts the offloaded leaves back into a state: the inverse of `Offload.apart`."""
    return jax.tree.map_with_path(
        lambda path, x: large.get(path_name(path), x),
        small,
        is_leaf=lambda x: isinstance(x, OnHost),
    )


def to_device(tree: Tree) -> Tree:
    """Copies a tree from host to device memory. On a CPU, JAX 0.12 can do so only under `jit`."""
    return jax.device_put(tree, jax.memory.Space.Device)
