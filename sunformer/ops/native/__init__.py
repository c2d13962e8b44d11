"""Loads the C++ kernels, and chooses their instruction set."""

import ctypes
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from sunformer.errors import UserError
from sunformer.ops import ffi
from sunformer.ops.sharding import Arrays
from sunformer.perf.machine import core_count
from sunformer.perf.timing import best_seconds

# Best first.
INSTRUCTION_SETS = (
    *("amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2_vnni", "avx2"),
    *("arm_dot", "baseline"),
)
NOT_BUILT = (
    "sunformer was installed without its native kernels; "
    "reinstall it with a C++20 compiler (GCC 10 or newer, or Clang) to get them"
)
registered: set[str] = set()  # a compiled program that is loaded needs its handlers again


@functools.cache
def library() -> ctypes.CDLL | None:
    """Returns the shared library, or None if it was not built."""
    return ffi.load("libsunformer_kernels.so")


def unavailable() -> str | None:
    return None if library() else NOT_BUILT


def is_in_use() -> bool:
    """Returns whether the kernels are built and JAX computes on the CPU."""
    return jax.default_backend() == "cpu" and bool(library())


def report_if_missing() -> None:
    """Logs one warning if "auto" would have used the kernels and they are not built."""
    if not library() and jax.default_backend() == "cpu":
        _report_fallback()


@functools.cache
def _report_fallback() -> None:
    logging.getLogger("sunformer").warning("%s. Everything runs on XLA.", NOT_BUILT)


def _required_library() -> ctypes.CDLL:
    if (loaded := library()) is None:
        raise RuntimeError(NOT_BUILT)
    return loaded


@functools.cache
def target(symbol: str) -> str:
    """Registers one of the library's handlers with XLA and returns its name for `ffi_call`."""
    ffi.register(_required_library(), symbol, "cpu")
    registered.add(symbol)
    return symbol


def call(
    symbol: str,
    operands: Sequence[jax.Array | None],
    results: Mapping[str, ffi.Shaped | None],
    aliases: dict[int, int] | None = None,
    **attributes: ffi.Attribute,
) -> Arrays:
    """Calls one of this folder's handlers through `ffi.call`, on the chosen instruction set."""
    return ffi.call(target(symbol), operands, results, aliases, isa=instruction_set(), **attributes)


def supported_instruction_sets() -> list[str]:
    """Returns the instruction sets that both this build and this processor have, best first."""
    if (loaded := library()) is None:
        return []
    loaded.SunformerSupports.restype = ctypes.c_bool
    return [name for name in INSTRUCTION_SETS if loaded.SunformerSupports(name.encode())]


def instruction_set() -> str:
    """Returns the best instruction set, or the one that SUNFORMER_ISA names."""
    _required_library()
    supported = supported_instruction_sets()
    chosen = os.environ.get("SUNFORMER_ISA") or supported[0]
    if chosen not in supported:
        raise UserError(f"SUNFORMER_ISA is {chosen!r}, but this processor has only {supported}")
    return chosen


def int8_panel_layout() -> tuple[int, bool]:
    """Returns the columns in a packed int8 micro-panel, and whether its bytes have 128 added."""
    signed = _required_library().SunformerRibbon(instruction_set().encode())
    return abs(signed), signed < 0


def is_paired(isa: str | None, dtype: str) -> bool:
    """Returns whether the instruction set multiplies the dtype in pairs, without an upcast."""
    return dtype == "bfloat16" and isa in ("amx", "avx512_bf16")


def multiply_add_peak(format: str = "float32", repeats: int = 5) -> float:
    """Measures peak FLOP/s with a register-only loop on all cores: the best of a few 20 ms runs."""
    loop = _required_library().SunformerMultiplyAdd
    loop.argtypes = [ctypes.c_char_p, ctypes.c_int, ctypes.c_int64]
    loop.restype = ctypes.c_double
    isa = instruction_set().encode()
    cores = core_count()
    bits = 8 if format.startswith("int8") else {"bfloat16": 16}.get(format, 32)
    with ThreadPoolExecutor(cores) as pool:

        def run() -> float:
            return sum(pool.map(lambda _: loop(isa, bits, 4_000_000), range(cores)))

        return run() / best_seconds(run, repeats)
