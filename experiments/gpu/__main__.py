"""Times attention and training steps on an NVIDIA GPU, beside PyTorch.

python -m experiments.gpu [--parts=whole_rows,gpt2,...] [--toy]; `make gpu` runs each in turn.
"""

import functools
import importlib
import os
import sys

from absl import app, flags

from experiments.findings import Finding
from experiments.gpu.run import NEEDS_TORCH
from experiments.lab import HAS_TORCH, run_parts
from sunformer.ops import cuda
from sunformer.perf.caches import enable_compilation_cache

_MODULES = {  # by part
    **dict.fromkeys(("candidates", "epilogues"), "candidates"),
    **{"float8_layers": "layers", "finetuning": "finetuning", "offload": "memory"},
    **dict.fromkeys(("whole_rows", "packed_records"), "attention"),
    **dict.fromkeys(("gpt2", "breakdown", "float8", "int8"), "steps"),
}

PARTS = flags.DEFINE_list("parts", ",".join(_MODULES), "which tables to make")
TOY = flags.DEFINE_bool("toy", False, "shrinks everything, to rehearse it on any device")
OUT = flags.DEFINE_string("out", "results/gpu/all", "stem of the report's files")


def _run(name: str, found: list[Finding]) -> Finding:
    part = getattr(importlib.import_module(f"experiments.gpu.{_MODULES[name]}"), name)
    found.append(part(TOY.value))
    return found[-1]


def _has_peer() -> bool:
    return HAS_TORCH and (not cuda.gpu() or importlib.import_module("torch").cuda.is_available())


def main(_: list[str]) -> None:
    # PyTorch shares the card, so JAX takes memory as it needs it, and may take nearly all.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    enable_compilation_cache()
    if not cuda.gpu() and not TOY.value:
        sys.exit("JAX sees no NVIDIA GPU. To rehearse at small sizes, add --toy, or TOY=1 to make.")
    if set(PARTS.value) & set(NEEDS_TORCH) and not _has_peer():
        sys.exit(f"Each of {', '.join(NEEDS_TORCH)} needs PyTorch for the same device.")
    found: list[Finding] = []
    run_parts(PARTS.value, OUT.value, **{x: functools.partial(_run, x, found) for x in _MODULES})
    if any("FAILED" in finding.text for finding in found):
        sys.exit("Some of it FAILED, as the report says.")


if __name__ == "__main__":
    app.run(main)
