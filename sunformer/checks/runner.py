"""Runs the checks, and says what they ran on."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import jax

from sunformer.checks import attention, layers, training
from sunformer.checks.oracle import MismatchError
from sunformer.errors import UserError
from sunformer.perf.machine import core_count
from sunformer.store.provenance import machine, versions

log = logging.getLogger("sunformer")

_MOST_THREADS = 8  # nearly all the time is XLA's compiler, which holds no lock of Python's


class Report(TypedDict):
    passed: int
    failed: int
    failures: dict[str, str]  # what was wrong, by the check's name
    device: str
    kernels: str
    versions: dict[str, str]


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
    host = machine()
    return {
        "passed": len(chosen) - len(failures),
        "failed": len(failures),
        "failures": failures,
        "device": host["device"],
        "kernels": host["kernels"],
        "versions": versions(),
    }
