"""An array whose regions lie on a mesh's devices, as the host reads it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from sunformer.parallel.mesh import to_host
from sunformer.parallel.offload import to_device
from sunformer.parallel.regions import LazyArray, Region, Shard
from sunformer.parallel.shards import Shape


class Stack(NamedTuple):
    """A leaf of a run's state, whose entry for each device holds a region of some array."""

    entries: jax.Array | np.ndarray
    region: Callable[[int], Region]  # by the device's position in the flattened mesh
    span: slice = slice(None)  # of a flattened entry, if other arrays are packed beside it
    is_replicated: bool = False  # then it has no axis of devices

    def local(self) -> dict[int, jax.Array | np.ndarray]:
        """Returns the entries that this process has, by position."""
        if self.is_replicated:
            return {0: self.entries}
        if isinstance(self.entries, np.ndarray):
            return dict(enumerate(self.entries))
        return {x.index[0].start or 0: x.data for x in self.entries.addressable_shards}

    def gathered(self) -> "Stack":
        """Returns the stack with every device's entry on this host. All processes call this."""
        entries = self.entries
        if self.is_replicated or isinstance(entries, np.ndarray) or entries.is_fully_addressable:
            return self
        if entries.sharding.memory_kind == "pinned_host":  # processes exchange through devices
            on_device = entries.sharding.with_memory_kind("device")
            entries = jax.jit(to_device, out_shardings=on_device)(entries)
        if self.span != slice(None):
            entries = entries[:, self.span]
        return Stack(to_host(entries, copy=None), self.region)


@dataclasses.dataclass(frozen=True)
class MeshArray:
    """An array in its shape on one device, and where its regions are. On a CPU, reads are views."""

    shape: Shape
    dtype: np.dtype
    stacks: Sequence[Stack]
    holders: frozenset[int]  # the positions that have each element once. Others have copies

    @classmethod
    def replicated(cls, x: jax.Array) -> "MeshArray":
        """Returns an array that every device has whole, with no axis of devices."""
        stack = Stack(x, lambda _: Region.whole(x.shape), is_replicated=True)
        return cls(x.shape, x.dtype, [stack], frozenset([0]))

    def shards_at(self, positions: Iterable[int]) -> list[Shard]:
        """Returns the shards of those local devices. All devices' have each element once."""
        wanted = self.holders.intersection(positions)
        return [x for x in _shards(self.stacks, wanted.__contains__) if x.region.boxes]

    def whole(self) -> np.ndarray:
        """Gathers the whole array. Every process must call this."""
        shards = _shards((x.gathered() for x in self.stacks), self.holders.__contains__)
        return Region.whole(self.shape).assemble(self.dtype, shards).reshape(self.shape)

    def local(self) -> LazyArray:
        """Returns the array as far as this process's devices have it, and zeros elsewhere."""

        def read(region: Region) -> np.ndarray:
            shards = _shards(self.stacks, lambda _: True)
            return region.assemble(self.dtype, (x for x in shards if x.region.overlaps(region)))

        return LazyArray(self.shape, self.dtype, read)


def _shards(stacks: Iterable[Stack], is_wanted: Callable[[int], bool]) -> Iterator[Shard]:
    for stack in stacks:
        for position, entry in stack.local().items():
            if is_wanted(position):
                yield Shard(stack.region(position), np.asarray(entry).reshape(-1)[stack.span])
