"""The weight cache: arrays that are made from some files once, and then memory-mapped.

An entry is a header's length, a JSON header with each array's dtype, shape and offset, and then the
arrays' bytes. Each array starts at a multiple of 64, which lets XLA on a CPU use it with no copy.

safetensors promises no such alignment, and its NumPy reader copies. With it, a warm `generate` of
DistilGPT2 in float32 (328 MB) took 5.1 s of processor time and 877 MB, against 3.2 s and 542 MB. In
int8 (85 MB) it took 3.5 s against 2.9 s. These are medians of three, on a busy AMD EPYC.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from sunformer.files import cache_folder
from sunformer.perf import disk_cache

Arrays = dict[str, np.ndarray]
MOST_BYTES = 8 << 30
_ALIGNMENT = 64
_LENGTH_BYTES = 8


def cached_arrays(sources: Sequence[Path], key: object, make: Callable[[], Arrays]) -> Arrays:
    """Returns what `make` gave for this key, unless a source or this package has changed since."""
    stats = _file_stats(sources)
    path = cache_folder("weights") / disk_cache.entry_name([stats, key])
    if content := disk_cache.load(path):
        return _decode(content)
    arrays = make()
    size = sum(x.nbytes for x in arrays.values())
    with contextlib.suppress(OSError):
        if size <= MOST_BYTES and _file_stats(sources) == stats:
            disk_cache.evict(path.parent, MOST_BYTES - size)
            if disk_cache.has_room(path.parent, size):
                disk_cache.store(path, _encode(arrays))
    content = disk_cache.load(path)
    return _decode(content) if content else arrays


def _file_stats(sources: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    """Returns each file's path, size and times, which stand for its contents in the key."""
    stats = {str(path.resolve()): path.stat() for path in sources}
    return [(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in stats.items()]


def _encode(arrays: Arrays) -> Iterator[bytes]:
    """Yields the bytes of an entry, an array at a time."""
    index = {}
    offset = 0
    for name, x in arrays.items():
        index[name] = x.dtype.name, x.shape, offset
        offset += x.nbytes + -x.nbytes % _ALIGNMENT
    header = json.dumps(index).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _ALIGNMENT)
    yield len(header).to_bytes(_LENGTH_BYTES) + header
    for x in arrays.values():
        yield x.tobytes() + bytes(-x.nbytes % _ALIGNMENT)


def _decode(content: memoryview) -> Arrays:
    """Returns read-only arrays that share an entry's memory."""
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES])
    index = json.loads(bytes(content[_LENGTH_BYTES:start]))
    return {
        name: np.frombuffer(content, jnp.dtype(dtype), math.prod(shape), start + at).reshape(shape)
        for name, (dtype, shape, at) in index.items()
    }
