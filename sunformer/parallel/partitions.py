"""Two ways to divide a tree among devices: a slice of each leaf, or whole leaves.

Both work in NumPy or in JAX, as the leaves are. `shard` gives one device's part, and `unshard`
takes all of them, stacked along a leading axis.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.parallel.shards import Shape, from_rows, shard_of
from sunformer.trees import Tree, map_named


@dataclasses.dataclass(frozen=True)
class Slices:
    """A partition that gives each device an equal slice of each leaf."""

    shapes: Mapping[str, Shape]  # by path; every device has all of any other leaf
    count: int

    def shard(self, tree: Tree, device: int) -> Tree:
        return map_named(
            lambda k, x: shard_of(x, device, self.count) if k in self.shapes else x, tree
        )

    def unshard(self, stacked: Tree) -> Tree:
        shapes = self.shapes
        return map_named(lambda k, x: from_rows(x, shapes[k]) if k in shapes else x[0], stacked)


class InVectors(NamedTuple):
    """A placeholder for a leaf that is in `Packed.vectors`."""


class Packed(NamedTuple):
    shared: Tree  # the leaves that every device has
    vectors: dict[str, jax.Array]  # this device's other leaves, joined by dtype


def balance(sizes: Sequence[int], count: int) -> list[int]:
    """Assigns each size to a device: largest first, each to the least loaded one."""
    loads, devices = [0] * count, [0] * len(sizes)
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        devices[i] = loads.index(min(loads))
        loads[devices[i]] += sizes[i]
    return devices


class Packing:
    """A partition that gives each device whole leaves, packed into a vector for each dtype.

    Vectors are padded to the longest, so that one program serves all devices. `devices` says which
    has each leaf of `like`, and None is all of them.
    """

    def __init__(self, like: Tree, devices: Sequence[int | None], count: int) -> None:
        self._leaves, structure = jax.tree.flatten(like)
        self._structure: Tree = structure  # a PyTreeDef, which has no usable stub
        self._devices, self.count = devices, count
        self._contents: dict[str, list[list[int]]] = {}  # leaves' indices, by dtype and device
        for i, (x, device) in enumerate(zip(self._leaves, devices, strict=True)):
            if device is not None:
                by_device = self._contents.setdefault(x.dtype.name, [[] for _ in range(count)])
                by_device[device].append(i)

    @property
    def dtypes(self) -> list[str]:
        return list(self._contents)

    def shard(self, tree: Tree, device: int) -> Packed:
        leaves, vectors = self._structure.flatten_up_to(tree), {}
        xp = jnp if any(isinstance(x, jax.core.Tracer) for x in leaves) else np
        for dtype, contents in self._contents.items():
            sizes = [sum(self._leaves[i].size for i in each) for each in contents]
            parts = [xp.asarray(leaves[i], dtype).ravel() for i in contents[device]]
            vectors[dtype] = xp.concatenate([*parts, xp.zeros(max(sizes) - sizes[device], dtype)])
        shared = (
            x if at is None else InVectors() for x, at in zip(leaves, self._devices, strict=True)
        )
        return Packed(jax.tree.unflatten(self._structure, shared), vectors)

    def unpack(self, packed: Packed, device: int, others: Tree) -> Tree:
        """Returns `others`, with the leaves that `device` has replaced by those in `packed`."""
        shared, rest = map(self._structure.flatten_up_to, (packed.shared, others))
        leaves = [
            x if at is None else y for x, y, at in zip(shared, rest, self._devices, strict=True)
        ]
        for i, dtype, span in self._spans(device):
            leaves[i] = packed.vectors[dtype][span].reshape(self._leaves[i].shape)
        return jax.tree.unflatten(self._structure, leaves)

    def locate(self, shared: Tree, found: Callable[[Shape, int, str, slice], Tree]) -> Tree:
        """Returns `shared`, with `found(shape, device, dtype, span)` for each packed leaf."""
        leaves = self._structure.flatten_up_to(shared)
        for device in range(self.count):
            for i, dtype, span in self._spans(device):
                leaves[i] = found(self._leaves[i].shape, device, dtype, span)
        return jax.tree.unflatten(self._structure, leaves)

    def _spans(self, device: int) -> Iterator[tuple[int, str, slice]]:
        """Yields the index of each of a device's leaves, and its place in the vectors."""
        for dtype, contents in self._contents.items():
            start = 0
            for i in contents[device]:
                yield i, dtype, slice(start, start + self._leaves[i].size)
                start += self._leaves[i].size

    def unshard(self, stacked: Packed) -> Tree:
        tree = stacked.shared
        for device in range(self.count):
            tree = self.unpack(jax.tree.map(lambda x, at=device: x[at], stacked), device, tree)
        return tree


Partition = Slices | Packing
