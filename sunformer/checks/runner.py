"""Runs the checks, and says what they ran on."""

import importlib.metadata
import logging
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import jax

from sunformer.checks import attention, layers, training
from sunformer.checks.oracle import MismatchError
from sunformer.errors import UserError
from sunformer.ops import cuda, native
from sunformer.perf.machine import core_count, processor_name

log = logging.getLogger("sunformer")

_PACKAGES = ("sunformer", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_MOST_THREADS = 8  # nearly all the time is XLA's compiler, which holds no lock of Python's


class Report(TypedDict):
    passed: int
    failed: int
    failures: dict[str, str]  # what was wrong, by the check's name
    device: str
    kernels: str
    versions: dict[str, str]


def versions() -> dict[str, str]:
    found = {
        x.name.lower().replace("_", "-"): x.version for x in importlib.metadata.distributions()
    }
    of_gpus = sorted(name for name in found if name.startswith(("jax-cuda", "nvidia-cudnn")))
    return {"python": platform.python_version()} | {
        name: found.get(name, "not installed") for name in (*_PACKAGES, *of_gpus)
    }


def _fault(name: str, check: Callable[[], object]) -> str | None:
    try:
        with jax.default_matmul_precision("highest"):
            check()
    except Exception as error:  # whatever one check raises, the others still tell something
        kind = "" if isinstance(error, MismatchError) else f"{type(error).__name__}: "
        log.error("FAILED %s: %s%s", name, kind, error)
        return kind + str(error).partition("\n")[0][:300]
    log.info("passed %s", name)
    return None


def run_checks(only: str = "") -> Report:
    """Those with `only` in their names."""
    every = [check for group in (layers, attention, training) for check in group.checks()]
    if not (chosen := {name: check for name, check in every if only in name}):
        raise UserError(f"no check has {only!r} in its name; try attention, linear or steps")
    with ThreadPoolExecutor(min(core_count(), _MOST_THREADS)) as pool:
        faults = dict(zip(chosen, pool.map(_fault, chosen, chosen.values()), strict=True))
    failures = {name: fault for name, fault in faults.items() if fault}
    if gpu := cuda.gpu():
        kernels = "cuda" if gpu.has_kernels else "none"
    else:
        kernels = native.instruction_set() if native.library() else "none"
    on_cpu = jax.default_backend() == "cpu"
    return {
        "passed": len(chosen) - len(failures),
        "failed": len(failures),
        "failures": failures,
        "device": processor_name() if on_cpu else jax.local_devices()[0].device_kind,
        "kernels": kernels,
        "versions": versions(),
    }
