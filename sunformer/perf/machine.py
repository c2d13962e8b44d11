"""Facts about the host processor."""

import functools
import os
import platform
from pathlib import Path

_USUAL_CACHE_BYTES = 1 << 20


@functools.cache
def fast_memory_bytes() -> int:
    """The size of one core's second-level cache, or 1 MiB where the system does not say."""
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            if (cache / "level").read_text().strip() == "2":
                return int((cache / "size").read_text().strip().removesuffix("K")) * 1024
        except (OSError, ValueError):
            continue
    return _USUAL_CACHE_BYTES


def core_count() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cpu_info() -> dict[str, str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}


def processor_name() -> str:
    """The processor's name, with its family and model, since virtual machines blur the name."""
    info = _cpu_info()
    if "model name" in info and "cpu family" in info:
        return f"{info['model name']} (family {info['cpu family']}, model {info['model']})"
    return platform.processor() or platform.machine()


def processor_features() -> str:
    info = _cpu_info()
    return info.get("flags") or info.get("Features", "")
