"""Measures int8's gradient error by way of rounding, and its loss and speed in fine-tuning.

python -m experiments.int8 [--parts=rounding,attention,finetune] [--isa=avx512_vnni]
"""

from absl import app, flags

from experiments.int8 import attention, finetune, rounding
from experiments.lab import require_kernels, run_parts
from experiments.processes import HELD_TO, hold_to
from sunformer.perf.allocator import keep_freed_memory, restart_with_huge_pages

PARTS = flags.DEFINE_list("parts", "rounding,attention,finetune", "which tables to make")
MODELS = flags.DEFINE_list(
    "models", "distilbert/distilgpt2,HuggingFaceTB/SmolLM2-135M", "causal language models"
)
STEPS = flags.DEFINE_integer("steps", 40, "of fine-tuning", lower_bound=2)
LENGTH = flags.DEFINE_integer("length", 256, "of a row, in tokens", lower_bound=2)
ISA = flags.DEFINE_enum("isa", None, list(HELD_TO), "holds the kernels to this instruction set")
OUT = flags.DEFINE_string("out", "results/int8", "stem of the report's files")


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    keep_freed_memory()
    if ISA.value:
        hold_to(ISA.value)
    require_kernels()
    run_parts(
        PARTS.value,
        OUT.value,
        rounding=lambda: rounding.compare(MODELS.value, LENGTH.value),
        attention=lambda: attention.compare(MODELS.value, LENGTH.value),
        finetune=lambda: finetune.compare(MODELS.value, LENGTH.value, STEPS.value),
    )


if __name__ == "__main__":
    app.run(main)
