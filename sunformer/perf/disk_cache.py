"""The disk cache: how its entries are named, written, checked for damage and evicted.

Tokens, weights, compiled programs and tuning results each have a subfolder of `files.cache_folder`.
An entry is private, and appears atomically, so two processes may write the same one. Writing raises
OSError if the folder is full or read-only, which must cost its caller only time.

This module imports no JAX.
"""

import contextlib
import mmap
import os
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sunformer.files import others_can_write, replacing
from sunformer.perf.cache_keys import code_version, digest
from sunformer.perf.machine import core_count

_CHECKSUM_BYTES = 4
_CHUNK_BYTES = 16 << 20
_SPARE_BYTES = 16 << 20


def entry_name(key: object) -> str:
    """Returns the name of the entry for a JSON `key`. It changes with this package's source too."""
    return digest([key, code_version()])


def load(path: Path) -> memoryview | None:
    """Memory-maps what `store` wrote, and verifies its checksum.

    Returns None if the entry is missing or damaged, or if another user can write to it.
    """
    try:
        with path.open("rb") as file:
            if others_can_write(os.fstat(file.fileno())):
                return None
            whole = _map(file.fileno())
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
    content = whole[:-_CHECKSUM_BYTES]
    if _checksum(content) != whole[-_CHECKSUM_BYTES:]:
        return None
    mark_used(path)
    return content


def store(path: Path, chunks: Iterable[bytes]) -> None:
    """Writes an entry that is one file: the chunks, and then their checksum."""
    with replacing(path, binary=True, private=True) as file:
        file.writelines(chunks)
        file.flush()
        with Path(file.name).open("rb") as written:
            file.write(_checksum(_map(written.fileno())))


def store_folder(path: Path, write: Callable[[Path], None]) -> None:
    """Writes an entry that is a folder, which `write` fills. Its reader must check it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        partial = Path(scratch, "partial")
        partial.mkdir(0o700)
        write(partial)
        with contextlib.suppress(OSError):  # another process was quicker
            partial.rename(path)


def mark_used(path: Path) -> None:
    """Moves an entry to the back of the queue for eviction."""
    with contextlib.suppress(OSError):
        os.utime(path)


def evict(folder: Path, max_bytes: int, in_use_seconds: float = float("-inf")) -> None:
    """Removes the least recently used entries until the rest fit, and any that are empty files.

    An entry that was used in the last `in_use_seconds` stays, since its reader may open it again.
    """
    with contextlib.suppress(OSError):  # another process may be evicting too
        entries = []
        for path in folder.iterdir():
            files = [path.lstat()]
            if stat.S_ISDIR(files[0].st_mode):
                files += [x.lstat() for x in path.rglob("*")]
            entries.append((max(x.st_mtime for x in files), sum(x.st_size for x in files), path))
        total = 0
        for used, size, path in sorted(entries, reverse=True):
            total += size
            is_evicted = total > max_bytes and time.time() - used > in_use_seconds
            if is_evicted and path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif (is_evicted or not size) and not path.is_dir():
                path.unlink()


def has_room(folder: Path, size: int = 0) -> bool:
    """Returns whether `size` bytes can be written there, with space left for the user's files."""
    return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= size + _SPARE_BYTES


def _map(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))


def _checksum(content: memoryview) -> bytes:
    """Returns the CRC-32 of the chunks' CRC-32s, which are computed on all cores."""
    chunks = (content[at : at + _CHUNK_BYTES] for at in range(0, len(content), _CHUNK_BYTES))
    with ThreadPoolExecutor(core_count()) as pool:  # zlib releases the GIL
        sums = b"".join(x.to_bytes(_CHECKSUM_BYTES) for x in pool.map(zlib.crc32, chunks))
    return zlib.crc32(sums).to_bytes(_CHECKSUM_BYTES)
