"""Compares fine-tuning's speed, memory and metrics with Transformers' and PEFT's.

python -m experiments.finetuning [--parts=jobs,rates,...] [--data=FOLDER] [--isa=avx2]
"""

import os
from pathlib import Path

from absl import app, flags

from experiments.finetuning import defaults, distillation, preferences, races, tasks, whole
from experiments.lab import run_parts
from experiments.processes import HELD_TO, hold_to
from sunformer.perf.allocator import restart_with_huge_pages
from third_party import trl_dpo

PARTS = flags.DEFINE_list(
    "parts", "jobs,rates,formats,classifier,adapters,tasks", "which tables to make"
)
JOBS = flags.DEFINE_list("jobs", "minilm,distilbert,lora", "the whole jobs to time")
CHECKED = flags.DEFINE_list(
    "checked", "minilm,distilbert,lora,wnut,flan,scratch", "the jobs whose formats to check"
)
DATA = flags.DEFINE_string("data", os.environ.get("SUNFORMER_DATA", "."), "see docs/finetuning.md")
ROUNDS = flags.DEFINE_integer("rounds", 3, "of the whole jobs and the classifier", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 20, "of the adapters' race", lower_bound=2)
SEEDS = flags.DEFINE_integer("seeds", 3, "of each task", lower_bound=1)
LAYERS = flags.DEFINE_integer("layers", 2, "of MiniLM's 6, for the tasks", 1, 6)
PAIRS = flags.DEFINE_integer("pairs", 256, "that DPO trains on", lower_bound=24)
SETUPS = flags.DEFINE_list("setups", list(trl_dpo.SETUPS), "of TRL, whose fastest is timed")
ISA = flags.DEFINE_enum("isa", None, list(HELD_TO), "holds every contender to this instruction set")
OUT = flags.DEFINE_string("out", "results/finetuning", "stem of the report's files")


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    if ISA.value:
        hold_to(ISA.value)
    data = Path(DATA.value).expanduser().absolute()
    work = Path(OUT.value).with_suffix(".runs")
    run_parts(
        PARTS.value,
        OUT.value,
        jobs=lambda: whole.race(data, JOBS.value, ROUNDS.value),
        rates=lambda: defaults.rates(data, LAYERS.value),
        formats=lambda: defaults.formats(data, CHECKED.value, SEEDS.value),
        classifier=lambda: races.classifier(data, ROUNDS.value),
        adapters=lambda: races.adapters(STEPS.value),
        tasks=lambda: tasks.compare(data, work, SEEDS.value, LAYERS.value),
        distillation=lambda: distillation.compare(data, work / "distillation", SEEDS.value),
        dpo_parity=lambda: preferences.parity(data),
        dpo=lambda: preferences.race(data, work / "dpo", PAIRS.value, SETUPS.value),
    )


if __name__ == "__main__":
    app.run(main)
