"""Keeps freed memory in the process, so that a step's temporaries cause no page faults."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_freed_memory() -> bool:
    """Sets up glibc's allocator, and returns whether it could. Call it before JAX computes.

    By default glibc maps each large block afresh and unmaps it when freed. One arena is needed
    too, because the other threads' arenas cannot hold large blocks.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    settings = ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1))
    return all(mallopt(name, value) for name, value in settings)
