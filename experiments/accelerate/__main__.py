"""Times stock models under `accelerate`, checks their losses, and times attention with mods.

python -m experiments.accelerate [--parts=steps,losses,mods] [--size=full]

It needs the extra `stock`. Finished cases are kept beside the report, so the same command goes on
after an interruption.
"""

import contextlib
from pathlib import Path

from absl import app, flags

from experiments.accelerate import mods, training
from experiments.lab import SIZES, Lab, run_parts
from sunformer.data import corpora
from sunformer.perf.allocator import restart_with_huge_pages

PARTS = flags.DEFINE_list("parts", "steps,losses,mods", "which tables to make")
SIZE = flags.DEFINE_enum("size", "full", SIZES, "which sets the rounds and the seeds")
STEPS = flags.DEFINE_integer("steps", 150, "of each run whose loss is compared", lower_bound=10)
PICTURES = flags.DEFINE_string("pictures", "/usr/share/datasets/fashion-mnist", "its IDX files")
OUT = flags.DEFINE_string("out", "results/accelerate", "stem of the report's files")


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    with contextlib.closing(Lab(Path(OUT.value).with_suffix(".runs"), SIZE.value)) as lab:
        run_parts(
            PARTS.value,
            OUT.value,
            steps=lambda: training.steps(lab),
            losses=lambda: training.losses(
                lab, corpora.corpus_files("tinyshakespeare")[0], Path(PICTURES.value), STEPS.value
            ),
            mods=lambda: mods.run(lab),
        )


if __name__ == "__main__":
    app.run(main)
