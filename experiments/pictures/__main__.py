"""Measures the vision transformer's accuracy and speed, and one image on several devices.

python -m experiments.pictures [--parts=accuracy,speed,large] [--data=FOLDER]
"""

from pathlib import Path

from absl import app, flags

from experiments.findings import Finding
from experiments.lab import run_parts
from experiments.pictures import fashion, splitting
from experiments.processes import workers
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.perf.startup import set_up_process

PARTS = flags.DEFINE_list("parts", "accuracy,speed,large", "which tables to make")
DATA = flags.DEFINE_string("data", "/usr/share/datasets/fashion-mnist", "with its four IDX files")
EPOCHS = flags.DEFINE_float("epochs", None, "in place of the preset's")
ROUNDS = flags.DEFINE_integer("rounds", 5, "turns per contender", lower_bound=1)
SIDE = flags.DEFINE_integer("side", 4096, "of the large picture", lower_bound=splitting.PATCH)
OUT = flags.DEFINE_string("out", "results/pictures", "stem of the report's files")


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    set_up_process()
    data, work = Path(DATA.value).expanduser(), Path(OUT.value).with_suffix(".runs")

    def accuracy() -> Finding:
        return fashion.accuracy(fashion.as_folders(data, work), work, EPOCHS.value)

    def speed() -> Finding:
        return fashion.speed(fashion.as_folders(data, work), ROUNDS.value)

    def large() -> Finding:
        with workers() as pool:
            return pool.submit(splitting.compare, SIDE.value).result()

    run_parts(PARTS.value, OUT.value, accuracy, speed, large)


if __name__ == "__main__":
    app.run(main)
