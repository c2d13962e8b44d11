"""Fresh processes to measure in, whether the caller is a module, a plain script or a notebook."""

import hashlib
import io
import math
import os
import pickle
import sys
import types
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import SpawnContext, SpawnProcess
from pathlib import Path

from sunformer.perf.allocator import keep_freed_memory

# For an instruction set of ours, its name in oneDNN, MKL, ATen and XLA.
HELD_TO = {
    "avx2": ("AVX2", "AVX2", "avx2", "AVX2"),
    "avx2_vnni": ("AVX2_VNNI", "AVX2_E1", "avx2", "AVX2"),
    "avx512": ("AVX512_CORE", "AVX512", "avx512", "AVX512"),
    "avx512_vnni": ("AVX512_CORE_VNNI", "AVX512_E1", "avx512", "AVX512_VNNI"),
}


def hold_to(isa: str) -> None:
    """Keeps our kernels, XLA and PyTorch to an instruction set, in the processes started later."""
    *names, xla = HELD_TO[isa]
    variables = "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "ATEN_CPU_CAPABILITY"
    os.environ.update(zip(variables, names, strict=True), SUNFORMER_ISA=isa)
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa={xla}"


class _Process(SpawnProcess):
    def start(self) -> None:
        """Hides the main module, which Python would run again in the new process."""
        main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main


class _Context(SpawnContext):
    Process = _Process


def workers(
    count: int = 1, set_up: Callable[[], object] | None = keep_freed_memory
) -> ProcessPoolExecutor:
    """Processes with heaps and threads of their own. They can run what they can import."""
    return ProcessPoolExecutor(count, _Context(), set_up)


def pack(function: Callable[..., object]) -> tuple[bytes, str]:
    """A pickle that a worker can load, and a digest that changes when the function does.

    A module's function goes by name, and the digest is of that module. One from a notebook or a
    script goes by value, with the functions and variables that it uses there.
    """
    if not isinstance(function, types.FunctionType):
        raise TypeError(f"function must be made by def or lambda, got {function!r}; wrap it in one")
    module = sys.modules.get(function.__module__)
    file = getattr(module, "__file__", None) if function.__module__ != "__main__" else None
    source = function.__qualname__.encode() + (Path(file).read_bytes() if file else b"")
    if file and getattr(module, function.__name__, None) is function:
        return pickle.dumps(function), hashlib.sha256(source).hexdigest()

    import cloudpickle

    class Anywhere(cloudpickle.Pickler):
        def persistent_id(self, x: object) -> object:
            """Leaves out file names, which a notebook changes at each start."""
            if isinstance(x, types.CodeType):
                return x.co_code, x.co_consts, x.co_names, x.co_varnames
            if isinstance(x, dict) and "__package__" in x:  # a function's module
                return "module"
            return None

    Anywhere(value := io.BytesIO()).dump(function)
    return cloudpickle.dumps(function), hashlib.sha256(source + value.getvalue()).hexdigest()


def status_bytes(field: str, process: int | str = "self") -> float:
    """Reads resident memory (VmRSS) or its peak (VmHWM). NaN off Linux, or after an exit."""
    try:
        status = Path(f"/proc/{process}/status").read_text()
        return 1024 * int(status.split(f"{field}:")[1].split()[0])
    except (OSError, IndexError):
        return math.nan
