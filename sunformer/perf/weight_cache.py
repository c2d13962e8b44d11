"""Arrays that are made from some files once, and from then on are mapped from the cache.

An entry is a line of JSON with each array's dtype, shape and place, and then their bytes. Each
starts at a multiple of 64, which lets XLA on a CPU use it where it lies. The file ends with a
checksum of all that, which is verified whenever it is mapped.
"""

import contextlib
import json
import math
import mmap
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from sunformer.files import cache_folder, others_can_write, replacing
from sunformer.perf.cache_keys import code_version, digest
from sunformer.perf.caches import has_room, prune
from sunformer.perf.machine import core_count

Arrays = dict[str, np.ndarray]
MOST_BYTES = 8 << 30
_ALIGNMENT = 64
_CHUNK_BYTES = 16 << 20
_CHECKSUM_BYTES = 4


def cached_arrays(sources: Sequence[Path], key: object, make: Callable[[], Arrays]) -> Arrays:
    """Returns what `make` gave for this key, unless a source or this package has changed since."""
    states = _states(sources)
    path = cache_folder("weights") / digest([states, key, code_version()])
    with contextlib.suppress(OSError, ValueError):  # absent or damaged
        return _map(path)
    arrays = make()
    size = sum(x.nbytes for x in arrays.values())
    with contextlib.suppress(OSError, ValueError):  # a full or read-only cache costs only time
        if size <= MOST_BYTES and _states(sources) == states:
            prune(path.parent, MOST_BYTES - size)
            if has_room(path.parent, size):
                _write(path, arrays)
                return _map(path)
    return arrays


def _states(sources: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    found = {str(path.resolve()): path.stat() for path in sources}
    return [(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in found.items()]


def _checksum(content: memoryview) -> bytes:
    """Returns the CRC-32 of the chunks' CRC-32s, which are computed on all cores."""
    chunks = (content[at : at + _CHUNK_BYTES] for at in range(0, len(content), _CHUNK_BYTES))
    with ThreadPoolExecutor(core_count()) as pool:  # zlib releases the GIL
        sums = np.array(list(pool.map(zlib.crc32, chunks)), "<u4")
    return zlib.crc32(sums.tobytes()).to_bytes(_CHECKSUM_BYTES)


def _write(path: Path, arrays: Arrays) -> None:
    index, end = {}, 0
    for name, x in arrays.items():
        index[name], end = (x.dtype.name, x.shape, end), end + x.nbytes + -x.nbytes % _ALIGNMENT
    line = json.dumps(index).encode()
    with replacing(path, binary=True, private=True) as file:
        file.write(line + b" " * (-(len(line) + 1) % _ALIGNMENT) + b"\n")
        for x in arrays.values():
            file.write(x.tobytes() + bytes(-x.nbytes % _ALIGNMENT))
        file.flush()
        file.write(_checksum(memoryview(_mapped(Path(file.name)))))
        file.flush()
        os.fsync(file.fileno())


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        if others_can_write(os.fstat(file.fileno())):
            raise ValueError(f"other users can write to {path}")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _map(path: Path) -> Arrays:
    whole = _mapped(path)
    if _checksum(memoryview(whole)[:-_CHECKSUM_BYTES]) != whole[-_CHECKSUM_BYTES:]:
        raise ValueError(f"{path} is damaged")
    index = json.loads(whole.readline())
    start = whole.tell()
    with contextlib.suppress(OSError):
        path.touch()  # the least recently used go first
    return {
        name: np.frombuffer(whole, jnp.dtype(dtype), math.prod(shape), start + at).reshape(shape)
        for name, (dtype, shape, at) in index.items()
    }
