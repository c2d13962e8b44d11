"""Gradient bucketing: which parameters travel together, in what format and in what order."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sunformer.ops import wire
from sunformer.ops.columns import copy_columns
from sunformer.parallel.shards import Shape, shard_shape
from sunformer.trees import Tree, by_name

Transport = str | Callable[[str], str]  # one of `wire.FORMATS`, or that by a parameter's path
_MOST_COPIED = 1 << 17  # values, which stay in the cache
_END_FRACTION = 8  # of a full bucket, in a pipeline's first and last


class Bucket(NamedTuple):
    """Several parameters' shards, concatenated into one message.

    Each starts a new quantization block, so its neighbours change none of its bits.
    """

    format: str
    widths: dict[str, int]  # of a shard, by its parameter's path

    @property
    def spans(self) -> list[int]:
        return [x + -x % wire.granule(self.format) for x in self.widths.values()]

    def join(self, parts: Mapping[str, jax.Array]) -> jax.Array:
        granule = wire.granule(self.format)
        return jnp.concatenate([wire.padded(parts[x], granule) for x in self.widths], axis=-1)

    def split(self, joined: jax.Array) -> dict[str, jax.Array]:
        """Cuts a message into its shards. Small ones are copied, and the rest sliced."""
        offsets = itertools.accumulate(self.spans[:-1], initial=0)
        ranges = dict(
            zip(self.widths, zip(offsets, self.widths.values(), strict=True), strict=True)
        )
        rows = math.prod(joined.shape[:-1])
        small = {k: x for k, x in ranges.items() if 0 < rows * x[1] <= _MOST_COPIED}
        copies = {}
        if len(small) > 1 and joined.dtype == jnp.float32:
            copies = dict(zip(small, copy_columns(joined, list(small.values())), strict=True))
        return {
            name: copies[name] if name in copies else joined[..., offset : offset + width]
            for name, (offset, width) in ranges.items()
        }


def format_of(transport: Transport, name: str, shape: Shape) -> str:
    """Returns a parameter's wire format. Gains and biases are too few to be worth int8."""
    format = transport if isinstance(transport, str) else transport(name)
    if format not in wire.FORMATS:
        raise ValueError(f"a transport must be one of {', '.join(wire.FORMATS)}; got {format!r}")
    return "float32" if format == "int8" and len(shape) < 2 else format


def widest_format(transport: Transport, like: Tree) -> str:
    """Returns the widest wire format that any matrix of a tree has."""
    formats = (format_of(transport, k, x.shape) for k, x in by_name(like).items() if x.ndim > 1)
    return min(formats, key=wire.FORMATS.index, default="float32")


def plan_buckets(
    shapes: Mapping[str, Shape], transport: Transport, count: int, max_bytes: int
) -> list[Bucket]:
    """Groups parameters of one format into buckets of up to `max_bytes`, counted in float32.

    One that would fill half of a bucket goes alone, which spares it a copy.
    """
    most = max_bytes // (4 * count)
    buckets: list[Bucket] = []
    filling: dict[str, Bucket] = {}  # the last bucket of each format
    room: dict[str, int] = {}
    for name, shape in shapes.items():
        format = format_of(transport, name, shape)
        width = math.prod(shard_shape(shape, count))
        if 2 * width > most:
            buckets.append(Bucket(format, {name: width}))
            continue
        if width > room.get(format, -1):
            filling[format] = Bucket(format, {})
            room[format] = most
            buckets.append(filling[format])
        filling[format].widths[name] = width
        room[format] -= width
    return buckets


def plan_pipeline(
    shapes: Mapping[str, Shape], transport: Transport, count: int, max_bytes: int
) -> list[Bucket]:
    """Plans buckets to send beside the compute, for parameters in the forward pass's order.

    Those at both ends are small. The compute waits for the first layers' bucket, and the link for
    the last layers' two passes. All gains and biases go with the first, and need no others.
    """
    vectors = [name for name, shape in shapes.items() if len(shape) < 2]
    names = [name for name, shape in shapes.items() if len(shape) >= 2]
    sizes = [4 * math.prod(shapes[name]) for name in names]
    end_bytes = max_bytes / _END_FRACTION
    first = 1 + bisect.bisect_left(list(itertools.accumulate(sizes)), end_bytes)
    last = 1 + bisect.bisect_left(list(itertools.accumulate(reversed(sizes))), end_bytes)
    parts = vectors + names[:first], names[first:-last], names[first:][-last:]
    return [
        bucket
        for part in parts
        for bucket in plan_buckets({x: shapes[x] for x in part}, transport, count, max_bytes)
    ]
