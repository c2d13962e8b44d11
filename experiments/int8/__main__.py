"""python -m experiments.int8 [--parts=rounding,finetune] [--isa=avx512_vnni]"""

import sys

from absl import app, flags

from experiments.findings import Finding
from experiments.int8 import finetune, rounding
from experiments.lab import run_parts
from experiments.processes import HELD_TO, hold_to
from sunformer.ops import native
from sunformer.perf.allocator import keep_freed_memory, restart_with_huge_pages

PARTS = flags.DEFINE_list("parts", "rounding,finetune", "which tables to make")
MODELS = flags.DEFINE_list(
    "models", "distilbert/distilgpt2,HuggingFaceTB/SmolLM2-135M", "causal language models"
)
STEPS = flags.DEFINE_integer("steps", 40, "of fine-tuning", lower_bound=2)
LENGTH = flags.DEFINE_integer("length", 256, "of a row, in tokens", lower_bound=2)
ISA = flags.DEFINE_enum("isa", None, list(HELD_TO), "holds the kernels to this instruction set")
OUT = flags.DEFINE_string("out", "results/int8", "stem of the report's files")


def _rounding() -> Finding:
    return rounding.compare(MODELS.value, LENGTH.value)


def _finetune() -> Finding:
    return finetune.compare(MODELS.value, LENGTH.value, STEPS.value)


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    keep_freed_memory()
    if ISA.value:
        hold_to(ISA.value)
    if not native.library():
        sys.exit(native.NOT_BUILT)
    run_parts(PARTS.value, OUT.value, rounding=_rounding, finetune=_finetune)


if __name__ == "__main__":
    app.run(main)
