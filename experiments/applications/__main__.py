"""Trains and scores three applications beyond text.

python -m experiments.applications [--parts=surrogate,force_field,image_text] [--toy]
"""

from pathlib import Path

import jax
from absl import app, flags

from experiments.applications import force_field, image_text, surrogate
from experiments.lab import run_parts

PARTS = flags.DEFINE_list("parts", "surrogate,force_field,image_text", "which to run")
DATA = flags.DEFINE_string("data", "/usr/share/datasets/fashion-mnist", "with its four IDX files")
TOY = flags.DEFINE_bool("toy", False, "a hundredth of the data and the steps")
OUT = flags.DEFINE_string("out", "results/applications", "stem of the report's files")


def main(_: list[str]) -> None:
    jax.config.update("jax_num_cpu_devices", image_text.DEVICES)
    work, share = Path(OUT.value).with_suffix(".runs"), 0.01 if TOY.value else 1
    run_parts(
        PARTS.value,
        OUT.value,
        surrogate=lambda: surrogate.run(work / "surrogate", share),
        force_field=lambda: force_field.run(work / "force_field", share),
        image_text=lambda: image_text.run(work / "image_text", share, Path(DATA.value)),
    )


if __name__ == "__main__":
    app.run(main)
