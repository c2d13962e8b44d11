"""Sets up glibc's allocator, so that a step's temporaries cause few page faults.

By default glibc maps each large block afresh, and every 4 KB of it then faults. Keeping blocks in
the heap avoids that. But XLA takes one block for all of a step's temporaries, and glibc often fails
to reuse it, so the heap ends up holding three or four. With huge pages a fresh mapping is cheap,
and so the largest blocks are not kept.
"""

import ctypes
import os
import platform
import sys
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_MMAP_THRESHOLD_BYTES = 64 << 20
_TUNABLES, _HUGE_PAGES = "GLIBC_TUNABLES", "glibc.malloc.hugetlb"
_is_set_up = False


def keep_freed_memory() -> bool:
    """Sets up glibc's allocator, and returns whether it could. Call it before JAX computes.

    Memory use is lowest if the process started with GLIBC_TUNABLES=glibc.malloc.hugetlb=1.
    """
    global _is_set_up
    _is_set_up = bool(_glibc_version())
    if not _is_set_up:
        return False
    mallopt = ctypes.CDLL(None).mallopt
    mode = _huge_page_mode()
    asked = f"{_HUGE_PAGES}=1" in os.environ.get(_TUNABLES, "")
    huge = mode == "always" or (mode == "madvise" and asked)
    if not (huge and mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)):
        mallopt(_M_MMAP_MAX, 0)
    # One arena, because the other threads' arenas cannot hold large blocks.
    return bool(mallopt(_M_TRIM_THRESHOLD, -1) and mallopt(_M_ARENA_MAX, 1))


def keep_larger_blocks() -> None:
    """Raises the mmap threshold that `keep_freed_memory` set, for runs with several processes.

    Their messages are among the step's temporaries, and fresh pages for those would take a tenth of
    a short step.
    """
    if _is_set_up:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 8 * _MMAP_THRESHOLD_BYTES)


def release_freed_memory() -> None:
    """Returns the heap's free memory to the system, after work that will not be repeated."""
    if _glibc_version():
        ctypes.CDLL(None).malloc_trim(0)


def restart_with_huge_pages() -> None:
    """Re-executes the process with huge pages on, if need be: glibc reads that only at start."""
    if environment := huge_page_environment():
        os.environ.update(environment)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def huge_page_environment() -> dict[str, str]:
    """Returns the variable that a new process needs for huge pages, if it needs one."""
    tunables = os.environ.get(_TUNABLES, "")
    if _glibc_version() < (2, 35) or _huge_page_mode() != "madvise" or _HUGE_PAGES in tunables:
        return {}
    return {_TUNABLES: f"{tunables}:{_HUGE_PAGES}=1".lstrip(":")}


def _glibc_version() -> tuple[int, ...]:
    name, version = platform.libc_ver()
    return tuple(map(int, version.split(".")[:2])) if name == "glibc" else ()


def _huge_page_mode() -> str:
    try:
        modes = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return "never"
    return modes.partition("[")[2].partition("]")[0]
