"""How an optimizer's large arrays are cut into pieces, which wait in the host's memory."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from sunformer.parallel.partitions import Slices
from sunformer.parallel.shards import Shape
from sunformer.trees import OptState, Tree, by_name, map_named, path_name

PIECES = 16
Piece = dict[str, jax.Array]  # by path in the optimizer's state


class OnHost(NamedTuple):
    """Stands where a leaf was."""


@dataclasses.dataclass(frozen=True)
class Offload:
    """A piece has a slice of each large leaf. If they cannot be cut, one piece has them whole."""

    paths: Collection[str]
    shapes: Mapping[str, Shape]  # on one device, of those that are cut

    @property
    def count(self) -> int:
        return PIECES if self.shapes else 1

    def apart(self, state: OptState) -> tuple[OptState, Piece]:
        """What stays on the device, and the rest."""
        large = {path: x for path, x in by_name(state).items() if path in self.paths}
        return map_named(lambda path, x: OnHost() if path in large else x, state), large

    def cut(self, state: OptState) -> tuple[OptState, tuple[Piece, ...]]:
        """The same in pieces, for one device's state."""
        small, large = self.apart(state)
        slices = Slices(self.shapes, self.count)
        return small, tuple(slices.shard(large, number) for number in range(self.count))

    def joined(self, pieces: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """The large leaves, with the leading axis of devices that the pieces have."""

        def join(path: str) -> np.ndarray:
            if (shape := self.shapes.get(path)) is None:
                return pieces[0][path]
            x = np.concatenate([piece[path] for piece in pieces], -1)
            return x.reshape(len(x), -1)[:, : math.prod(shape)].reshape(len(x), *shape)

        return {path: join(path) for path in pieces[0]}


def together(small: OptState, large: Mapping[str, Tree]) -> OptState:
    """The reverse of `Offload.apart`."""
    return jax.tree.map_with_path(
        lambda path, x: large.get(path_name(path), x),
        small,
        is_leaf=lambda x: isinstance(x, OnHost),
    )


def fetched(tree: Tree) -> Tree:
    """From the host's memory. Outside `jit`, JAX 0.12 cannot do this on a CPU."""
    return jax.device_put(tree, jax.memory.Space.Device)
