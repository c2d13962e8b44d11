"""A checkpoint's arrays in shards: each process writes its own part, and reads only what it needs.

  shards/RANK/            an Orbax checkpoint of that process's shards, flat and numbered
  shards/RANK/index.json  each one's array, `Region` and CRC-32. It is written last

Orbax's own handlers write an array only on rank 0, or if it spans all processes. Ours are neither,
so a handler hands them to TensorStore, in Orbax's layout. That also reads them one at a time.
"""

import collections
import dataclasses
import functools
import json
import math
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from sunformer.checkpoints.arrays import Arrays, Shards, checksum, json_checksum
from sunformer.errors import UserError
from sunformer.files import replacing
from sunformer.parallel.regions import LazyArray, Region, Shard

INDEX = "index.json"
_CHUNK = 1 << 20  # elements that are compressed together
_BYTES_IN_FLIGHT = 32 << 20  # before a commit, unless one shard is larger


class StoredShard(NamedTuple):
    name: str  # of its array
    dtype: np.dtype
    region: Region
    checksum: int
    folder: Path  # of an Orbax checkpoint
    key: str  # in that

    def read(self, context: ts.Context) -> Shard:
        data = _open(self.folder, self.key, context).result().read().result()
        if checksum(data) != self.checksum:
            raise ValueError(f"{self.name} does not match its checksum")
        return Shard(self.region, data.reshape(-1))


def _spec(folder: Path, key: str) -> dict[str, Any]:
    base = {"driver": "file", "path": f"{folder}/"}
    return {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": key}}


def _open(folder: Path, key: str, context: ts.Context) -> ts.Future:
    return ts.open(_spec(folder, key), read=True, context=context)


class _ShardHandler(ocp.type_handlers.NumpyHandler):
    """Writes flat NumPy arrays on any process, a few at a time, so that no copy of all is made."""

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        context = ts.Context()
        transaction = ts.Transaction(atomic=True)
        in_flight = 0
        for x, info in zip(values, infos, strict=True):
            metadata = {"chunks": [min(x.size, _CHUNK)], "compressor": {"id": "zstd", "level": 1}}
            spec = _spec(Path(info.parent_dir), info.name) | {"metadata": metadata}
            store = await ts.open(
                spec | {"store_data_equal_to_fill_value": True},
                create=True,
                dtype=x.dtype,
                shape=x.shape,
                context=context,
                transaction=transaction,
            )
            await store.write(x, can_reference_source_data_indefinitely=True)
            in_flight += x.nbytes
            if in_flight >= _BYTES_IN_FLIGHT:
                await transaction.commit_async()
                transaction = ts.Transaction(atomic=True)
                in_flight = 0
        await transaction.commit_async()
        return []


def write_part(folder: Path, shards: Shards) -> None:
    """Writes this process's shards into a new folder, and last their index."""
    listed = [(name, shard) for name, each in shards.items() for shard in each]
    folder.mkdir(parents=True)
    if listed:  # a process may have only copies of what others write
        me = jax.process_index()
        handler = ocp.PyTreeCheckpointHandler(
            multiprocessing_options=ocp.options.MultiprocessingOptions(me, {me}, f"process{me}"),
            type_handler_registry=ocp.type_handlers.create_type_handler_registry(
                (np.ndarray, _ShardHandler()),
                (jax.Array, ocp.type_handlers.ArrayHandler()),  # unused, but it warns without one
            ),
        )
        numbered = {str(number): shard.data for number, (_, shard) in enumerate(listed)}
        handler.save(folder, args=ocp.args.PyTreeSave(numbered))
    entries = [
        {"name": name, "dtype": x.data.dtype.name, "checksum": checksum(x.data)}
        | dataclasses.asdict(x.region)
        for name, x in listed
    ]
    write_durably(folder / INDEX, {"shards": entries, "checksum": json_checksum(entries)})


def write_durably(path: Path, value: object) -> None:
    """Writes JSON that is on the disk before it has its name."""
    with replacing(path) as file:
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())


def _read_index(folder: Path) -> Iterator[StoredShard]:
    index = json.loads((folder / INDEX).read_bytes())
    if index["checksum"] != json_checksum(index["shards"]):
        raise ValueError(f"the index of process {folder.name} does not match its checksum")
    for number, x in enumerate(index["shards"]):
        runs = tuple(tuple(map(tuple, each)) for each in x["runs"])
        region = Region(tuple(x["shape"]), runs, x["start"], x["stop"], x["size"])
        dtype = np.dtype(x["dtype"])
        yield StoredShard(x["name"], dtype, region, x["checksum"], folder, str(number))


class ShardReader:
    """Reads regions of a checkpoint's arrays from its shards, and verifies each that it reads."""

    def __init__(self, shards: Sequence[StoredShard]) -> None:
        self._shards = shards
        self._by_name = collections.defaultdict[str, list[StoredShard]](list)
        for shard in shards:
            self._by_name[shard.name].append(shard)
        self._context = ts.Context()
        self._latest: dict[StoredShard, Shard] = {}  # which the next local device may need too
        self._lock = threading.Lock()

    @classmethod
    def of_parts(cls, folder: Path, processes: int) -> "ShardReader":
        """Opens what so many processes wrote by `write_part`, and refuses if any is missing."""
        reader = cls([x for rank in range(processes) for x in _read_index(folder / str(rank))])
        for name, shards in reader._by_name.items():
            boxes = (box for x in shards for box in x.region.boxes)
            stored = sum(math.prod(x.stop - x.start for x in box) for box in boxes)
            if stored != math.prod(shards[0].region.shape):
                raise ValueError(f"the shards of {name} do not add up to it")
        return reader

    @classmethod
    def of_whole_arrays(cls, folder: Path, checksums: dict[str, int]) -> "ShardReader":
        """Opens what one process wrote, in which each array is its own only shard."""
        context = ts.Context()
        opening = {name: _open(folder, name, context) for name in checksums}
        shards = []
        for name, crc in checksums.items():
            store = opening[name].result()
            region = Region.whole(store.shape)
            shards.append(StoredShard(name, store.dtype.numpy_dtype, region, crc, folder, name))
        return cls(shards)

    def verify(self, rank: int, processes: int) -> None:
        """Checks one process's share of the shards, and keeps none."""
        count = len(self._shards)
        for shard in self._shards[rank * count // processes : (rank + 1) * count // processes]:
            shard.read(self._context)

    def whole_arrays(self, prefixes: tuple[str, ...] = ("",)) -> Arrays:
        """Reads the arrays whose names have one of the prefixes."""
        arrays = Arrays()
        for name, stored in self._by_name.items():
            if name.startswith(prefixes):
                whole = Region.whole(stored[0].region.shape)
                shards = (x.read(self._context) for x in stored)
                arrays[name] = whole.assemble(stored[0].dtype, shards).reshape(whole.shape)
        return arrays

    def lazy_arrays(self) -> dict[str, LazyArray]:
        return {
            name: LazyArray(x[0].region.shape, x[0].dtype, functools.partial(self._read, name))
            for name, x in self._by_name.items()
        }

    def _read(self, name: str, region: Region) -> np.ndarray:
        stored = self._by_name[name]
        needed = [x for x in stored if x.region.overlaps(region)]
        with self._lock:
            if any(x.name != name for x in self._latest):
                self._latest = {}
            try:
                self._latest |= {x: x.read(self._context) for x in needed if x not in self._latest}
            except ValueError as error:  # which TensorStore raises too
                cause = str(error).partition("\n")[0][:200]
                raise UserError(f"cannot read {name} in {needed[0].folder}: {cause}") from None
            return region.assemble(stored[0].dtype, [self._latest[x] for x in needed])
