"""The part of an array that one device holds, and arrays that are read a part at a time.

Every sharding here cuts a block out of an array, flattens it, and gives a device one range of that.
A `Region` says which elements those are in the whole array's own terms, so that a shard from one
mesh can fill the shards of another, and nobody needs the whole.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from sunformer.parallel.shards import Shape

Box = tuple[slice, ...]  # with a start and a stop for each dimension
Runs = tuple[tuple[int, int], ...]  # ranges of indices along one dimension


class Sliceable(Protocol):
    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, box: Box, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Region:
    """The elements `start` to `stop` of a flattened block of an array, then zeros up to `size`."""

    shape: Shape  # of the whole array
    runs: tuple[Runs, ...]  # that the block joins, by dimension. Past the shape they are zeros
    start: int
    stop: int
    size: int

    @classmethod
    def block(cls, shape: Shape, runs: tuple[Runs, ...]) -> "Region":
        size = math.prod(_lengths(runs))
        return cls(shape, runs, 0, size, size)

    @classmethod
    def whole(cls, shape: Shape) -> "Region":
        return cls.block(shape, tuple(((0, size),) for size in shape))

    def part(self, index: int, count: int) -> "Region":
        """Returns one of `count` equal ranges, as `shard_of` cuts them. A scalar stays whole."""
        if not self.shape:
            return self
        size = -(-self.size // count)
        start = min(self.start + index * size, self.stop)
        return Region(self.shape, self.runs, start, min(start + size, self.stop), size)

    @property
    def is_whole(self) -> bool:
        return self == Region.whole(self.shape)

    @functools.cached_property
    def boxes(self) -> list[Box]:
        """Returns disjoint boxes of the whole array, which together are the region."""
        return [
            box
            for in_block in _boxes_of_range(_lengths(self.runs), self.start, self.stop)
            for box, _ in self._in_whole(in_block)
        ]

    def views(self, flat: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
        """Yields each of `boxes` with its view of `flat`, the region's `size` elements."""
        offset = 0
        for in_block in _boxes_of_range(_lengths(self.runs), self.start, self.stop):
            shape = [x.stop - x.start for x in in_block]
            view = flat[offset : offset + math.prod(shape)].reshape(shape)
            offset += view.size
            for box, in_view in self._in_whole(in_block):
                yield box, view[(*in_view, ...)]  # type: ignore[arg-type]

    def _in_whole(self, in_block: Box) -> Iterator[tuple[Box, Box]]:
        """Splits a box of the block by the runs. Yields each piece in the whole, and in the box."""
        by_dimension = map(_split_by_runs, in_block, self.runs, self.shape)
        for pairs in itertools.product(*by_dimension):
            yield tuple(x for x, _ in pairs), tuple(x for _, x in pairs)

    def overlaps(self, other: "Region") -> bool:
        return any(_overlap(a, b) is not None for a in self.boxes for b in other.boxes)

    def cut(self, whole: Sliceable) -> np.ndarray:
        """Reads the region, flat, by slicing the whole array."""
        flat = np.zeros(self.size, whole.dtype)
        for box, view in self.views(flat):
            view[...] = whole[box]
        return flat

    def assemble(self, dtype: DTypeLike, shards: Iterable["Shard"]) -> np.ndarray:
        """Reads the region, flat, from shards of the same array. It may return one's own data."""
        flat = None
        for shard in shards:
            if shard.region == self:
                return shard.data
            if flat is None:
                flat = np.zeros(self.size, dtype)
            for (a, target), (b, source) in itertools.product(
                self.views(flat), shard.region.views(shard.data)
            ):
                if (both := _overlap(a, b)) is not None:
                    target[_within(both, a)] = source[_within(both, b)]
        return np.zeros(self.size, dtype) if flat is None else flat


class Shard(NamedTuple):
    region: Region
    data: np.ndarray  # flat, of the region's size

    @classmethod
    def whole(cls, x: np.ndarray) -> "Shard":
        return cls(Region.whole(x.shape), x.reshape(-1))


@dataclasses.dataclass(frozen=True)
class LazyArray:
    """An array that is read only as far as it is needed. `np.asarray` reads all of it."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[Region], np.ndarray]  # flat

    @classmethod
    def of(cls, x: "AnyArray") -> "LazyArray":
        if isinstance(x, LazyArray):
            return x
        whole = np.asarray(x)

        def read(region: Region) -> np.ndarray:
            return whole.reshape(-1) if region.is_whole else region.cut(whole)

        return cls(whole.shape, whole.dtype, read)

    @classmethod
    def computed(
        cls, shape: Shape, dtype: DTypeLike, compute: Callable[[], np.ndarray]
    ) -> "LazyArray":
        """Returns an array that is computed whole at each read, and not kept."""
        return cls(shape, np.dtype(dtype), lambda region: cls.of(compute()).read(region))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def map(self, function: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike) -> "LazyArray":
        """Applies an element-wise function, which keeps 0 at 0, to whatever is read."""
        return LazyArray(self.shape, np.dtype(dtype), lambda x: np.asarray(function(self.read(x))))

    def astype(self, dtype: DTypeLike) -> "LazyArray":
        return self.map(lambda x: x.astype(dtype), dtype)

    def shard(self, region: Region, shape: Shape) -> "LazyArray":
        """Returns a region as an array of its own, in the shape that a device gives it."""
        return LazyArray.computed(shape, self.dtype, lambda: self.read(region).reshape(shape))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(Region.whole(self.shape)).reshape(self.shape), dtype, copy=copy)


AnyArray = np.ndarray | LazyArray


def loaded(arrays: Mapping[str, AnyArray]) -> dict[str, np.ndarray]:
    """Reads all of each lazy array."""
    return {k: np.asarray(x) if isinstance(x, LazyArray) else x for k, x in arrays.items()}


def runs_of(indices: np.ndarray) -> Runs:
    """Returns indices as ranges of consecutive ones."""
    pieces = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return tuple((int(x[0]), int(x[-1]) + 1) for x in pieces if x.size)


def _lengths(runs: tuple[Runs, ...]) -> Shape:
    return tuple(sum(stop - start for start, stop in each) for each in runs)


def _boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yields the boxes that a range of a flattened array is, in order: row ends and whole rows."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        rows = 0 if column else (stop - start) // width
        if rows:
            yield slice(row, row + rows), *(slice(0, size) for size in shape[1:])
            start += rows * width
        else:
            end = min(stop - row * width, width)
            for box in _boxes_of_range(shape[1:], column, end):
                yield slice(row, row + 1), *box
            start = row * width + end


def _split_by_runs(wanted: slice, runs: Runs, size: int) -> list[tuple[slice, slice]]:
    """Splits a slice of a block's dimension. Returns each piece in the whole, and in `wanted`."""
    pieces = []
    offset = 0
    for start, stop in runs:
        first = max(wanted.start, offset)
        last = min(wanted.stop, offset + min(stop, size) - start)
        if first < last:
            in_whole = slice(first + start - offset, last + start - offset)
            pieces.append((in_whole, slice(first - wanted.start, last - wanted.start)))
        offset += stop - start
    return pieces


def _overlap(a: Box, b: Box) -> Box | None:
    both = [slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)]
    return tuple(both) if all(x.start < x.stop for x in both) else None


def _within(box: Box, outer: Box) -> Box:
    pairs = zip(box, outer, strict=True)
    return tuple(slice(x.start - y.start, x.stop - y.start) for x, y in pairs)
