"""Runs the checks, and says what they ran on."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import jax

from sunformer.checkpoints.provenance import machine, versions
from sunformer.checks import attention, decoding, layers, training
from sunformer.checks.oracle import Check, MismatchError
from sunformer.errors import UserError
from sunformer.ops.dispatch import AUTO, CUBLASLT, Backend, RefusedError
from sunformer.perf.machine import core_count

log = logging.getLogger("sunformer")

_MOST_THREADS = 8  # nearly all the time is XLA's compiler, which holds no lock of Python's


class Report(TypedDict):
    """The result of `check`: counts, reasons, and the machine that it ran on."""

    passed: int
    failed: int
    failures: dict[str, str]  # what was wrong, by the check's name
    refused: dict[str, str]  # why a named back end does not take a case
    device: str
    kernels: str
    versions: dict[str, str]


def _fault(name: str, check: Check) -> str | RefusedError | None:
    """Runs one check, and returns what went wrong, its refusal, or None if it passed."""
    try:
        with jax.default_matmul_precision("highest"):
            check()
    except RefusedError as refusal:
        log.info("refused %s: %s", name, refusal.reason)
        return refusal
    except Exception as error:  # whatever one check raises, the others still tell something
        kind = "" if isinstance(error, MismatchError) else f"{type(error).__name__}: "
        log.error("FAILED %s: %s%s", name, kind, error)
        return kind + str(error).partition("\n")[0][:300]
    log.info("passed %s", name)
    return None


def check(backend: str = "auto", *, only: str = "") -> Report:
    """Runs the ops against float64 references on this machine's device, forward and backward.

    Args:
      backend: a name or `module:name`, to check the ops that it has. "auto" checks what this
        machine would run, with decoding and training steps.
      only: runs the checks with this in their names.
    """
    named = Backend.named(backend)
    if reason := named.unavailable() or named.misplaced():
        raise UserError(f"backend={backend!r} cannot run here: {reason}")
    if named is not AUTO and not named.ops:
        raise UserError(f"backend={backend!r} has no op to check; give it one with `register`")
    every = dict([*layers.checks(backend), *attention.checks(backend)])
    if named is AUTO:  # the longest go first
        every = dict([*decoding.checks(), *training.checks()]) | every
    chosen = {name: check for name, check in every.items() if only in name}
    if not chosen:
        raise UserError(f"no check has {only!r} in its name; one is named {next(iter(every))!r}")
    # A fault in a kernel ends all work on a GPU, so those that "auto" does not take go last.
    usual = {name: check for name, check in chosen.items() if CUBLASLT.name not in name}
    with ThreadPoolExecutor(min(core_count(), _MOST_THREADS)) as pool:
        faults = dict(zip(usual, pool.map(_fault, usual, usual.values()), strict=True))
    faults |= {name: _fault(name, check) for name, check in chosen.items() if name not in usual}
    failures = {name: x for name, x in faults.items() if isinstance(x, str)}
    refused = {name: x.reason for name, x in faults.items() if isinstance(x, RefusedError)}
    if len(refused) == len(chosen):
        name, reason = next(iter(refused.items()))
        raise UserError(f"backend={backend!r} refuses every case, such as {name!r}: {reason}")
    host = machine()
    return {
        "passed": len(chosen) - len(failures) - len(refused),
        "failed": len(failures),
        "failures": failures,
        "refused": refused,
        "device": host["device"],
        "kernels": host["kernels"],
        "versions": versions(),
    }
