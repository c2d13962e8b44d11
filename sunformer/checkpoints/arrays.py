"""A checkpoint's arrays by name, their checksums, and whether they fit a model."""

import json
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np

from sunformer.errors import UserError
from sunformer.parallel import processes
from sunformer.parallel.regions import AnyArray, LazyArray, Shard
from sunformer.parallel.shards import Shape
from sunformer.perf.machine import core_count

Arrays = dict[str, np.ndarray]
StoredArrays = Mapping[str, AnyArray]  # whole, or yet to be read
Shards = dict[str, list[Shard]]  # one process's
WEIGHT_PREFIXES = ("weights/", "average/weights/")
T = TypeVar("T")


def weights_in(arrays: Mapping[str, T]) -> dict[str, T]:
    """Returns the model's weights by parameter name: their average, where the run kept one."""
    weights: dict[str, T] = {}
    for prefix in WEIGHT_PREFIXES:
        weights |= {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
    return weights


def checksum(x: AnyArray) -> int:
    """Returns a CRC-32 of an array's dtype, shape and bytes."""
    x = np.asarray(x)
    kind = zlib.crc32(f"{x.dtype.name}{x.shape}".encode())
    return zlib.crc32(x.ravel().view(np.uint8).data, kind)


def checksums(arrays: StoredArrays) -> dict[str, int]:
    """Returns each array's checksum. Lazy ones are read one at a time."""
    is_lazy = any(isinstance(x, LazyArray) for x in arrays.values())
    with ThreadPoolExecutor(1 if is_lazy else core_count()) as pool:  # zlib releases the GIL
        return dict(zip(arrays, pool.map(checksum, arrays.values()), strict=True))


def shared_checksums(arrays: StoredArrays) -> dict[str, int]:
    """Returns the same, for which each process reads only its share. All must call this."""
    if not arrays:
        return {}
    found = processes.all_gather(checksums(own_share(arrays)))
    merged = {name: crc for each in found for name, crc in each.items()}
    return {name: merged[name] for name in arrays}


def own_share(arrays: StoredArrays) -> StoredArrays:
    """Deals the arrays out to the processes, largest first, and returns this one's."""
    names = sorted(arrays, key=lambda name: (-arrays[name].size, name))
    return {name: arrays[name] for name in names[jax.process_index() :: jax.process_count()]}


def json_checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value).encode())


def require_weights(weights: StoredArrays, shapes: Mapping[str, Shape]) -> None:
    if difference := shape_difference(weights, {k: x for k, x in shapes.items() if all(x)}):
        raise UserError(f"the checkpoint holds another model's weights: {difference}")


def shape_difference(saved: StoredArrays, wanted: Mapping[str, Shape]) -> str | None:
    """Describes the first array that is absent or has another shape, if there is one."""
    shapes = {name: x.shape for name, x in saved.items()}
    different = shapes.items() ^ wanted.items()
    if not different:
        return None
    name = min(different)[0]
    there, here = (f"has shape {x[name]}" if name in x else "is absent" for x in (shapes, wanted))
    return f"{name} {there} in it, and {here} in this one's"
