"""Facts about the host's processor and memory, within the limits of a container."""

import contextlib
import functools
import math
import os
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path

_DEFAULT_L2_BYTES = 1 << 20
THREADS = "PJRT_NPROC"  # XLA sizes its thread pools by this, and otherwise by the affinity
_CPUS = Path("/sys/devices/system/cpu")
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@functools.cache
def fast_memory_bytes() -> int:
    """Returns the size of one core's L2 cache, or 1 MiB where the system does not say."""
    for cache in sorted((_CPUS / "cpu0" / "cache").glob("index*")):
        try:
            if (cache / "level").read_text().strip() == "2":
                return int((cache / "size").read_text().strip().removesuffix("K")) * 1024
        except (OSError, ValueError):
            continue
    return _DEFAULT_L2_BYTES


def core_count() -> int:
    """Returns how many threads this process can keep busy, by its affinity and its CPU quota."""
    limits = [_affinity_count()]
    asked = os.environ.get(THREADS, "")
    if asked.isdecimal():
        limits.append(int(asked))
    for group in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit, and nor is -1
                quota, period = map(int, " ".join((group / x).read_text() for x in names).split())
                limits.append(math.ceil(quota / period))
    return min(limit for limit in limits if limit > 0)


def follow_cpu_quota() -> None:
    """Limits XLA's threads to the cgroup's CPU quota. Call it before JAX computes.

    Threads beyond a quota use it up early, and then all are throttled.
    """
    if (count := core_count()) < _affinity_count():
        os.environ.setdefault(THREADS, str(count))


def _affinity_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_cores(cpus: Iterable[int]) -> list[list[int]]:
    """Groups the hardware threads that share a core."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(cpus):
        siblings = _CPUS / f"cpu{cpu}" / "topology" / "thread_siblings_list"
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(cores.values())


def available_memory_bytes() -> int:
    """Returns this process's memory limit: the host's memory, or its container's limit.

    What others use at the moment is not taken off, so whatever needs more can never fit.
    """
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # of versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                limits.append(int((group / name).read_text()))
    return min(limits)


def free_memory_bytes() -> int:
    """Returns what new processes can take now without swapping, within a container's limit."""
    limits = [available_memory_bytes()]
    with contextlib.suppress(OSError, IndexError):  # off Linux
        kilobytes = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        limits.append(1024 * int(kilobytes))
    return min(limits)


def _control_groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroups and of their ancestors, whose limits apply too.

    Some may not exist: a container can have its own group mounted as the root.
    """
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _GROUPS / controller if controllers else _GROUPS  # versions 1 and 2
            leaf = Path(name.lstrip("/"))
            yield from (root / group for group in (leaf, *leaf.parents))


def _cpu_info() -> dict[str, str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}


def processor_name() -> str:
    """Returns the processor's name, family and model, since virtual machines blur the name."""
    info = _cpu_info()
    if "model name" in info and "cpu family" in info:
        return f"{info['model name']} (family {info['cpu family']}, model {info['model']})"
    return platform.processor() or platform.machine()


def processor_features() -> str:
    info = _cpu_info()
    return info.get("flags") or info.get("Features", "")
