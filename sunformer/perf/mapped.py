"""Arrays that are made from some files once, and from then on are mapped from the cache.

An entry is a line of JSON with each array's dtype, shape and place, and then their bytes. Each
starts at a multiple of 64, which lets XLA on a CPU use it where it lies.
"""

import contextlib
import json
import math
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from sunformer.files import cache_folder, replacing
from sunformer.perf.caches import prune
from sunformer.perf.keys import code_version, digest

Arrays = dict[str, np.ndarray]
MOST_BYTES, _ALIGNMENT = 8 << 30, 64


def kept(sources: Sequence[Path], key: object, make: Callable[[], Arrays]) -> Arrays:
    """What `make` gave for this key, unless a source or this package has changed since."""
    states = [
        (str(x.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns)
        for x in sources
        for s in [x.stat()]
    ]
    path = cache_folder() / "weights" / digest([states, key, code_version()])
    with contextlib.suppress(OSError, ValueError):  # absent, or cut short
        return _map(path)
    arrays = make()
    if (size := sum(x.nbytes for x in arrays.values())) <= MOST_BYTES:
        with contextlib.suppress(OSError):  # a full or read-only cache costs only time
            path.parent.mkdir(parents=True, exist_ok=True)
            prune(path.parent, MOST_BYTES - size)
            _write(path, arrays)
            return _map(path)
    return arrays


def _write(path: Path, arrays: Arrays) -> None:
    index, end = {}, 0
    for name, x in arrays.items():
        index[name], end = (x.dtype.name, x.shape, end), end + x.nbytes + -x.nbytes % _ALIGNMENT
    line = json.dumps(index).encode()
    with replacing(path, binary=True) as file:
        file.write(line + b" " * (-(len(line) + 1) % _ALIGNMENT) + b"\n")
        for x in arrays.values():
            file.write(x.tobytes() + bytes(-x.nbytes % _ALIGNMENT))
        file.flush()
        os.fsync(file.fileno())


def _map(path: Path) -> Arrays:
    with path.open("rb") as file:
        index, start = json.loads(file.readline()), file.tell()
        whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(OSError):
        path.touch()  # the least recently used go first
    return {
        name: np.frombuffer(whole, jnp.dtype(dtype), math.prod(shape), start + at).reshape(shape)
        for name, (dtype, shape, at) in index.items()
    }
