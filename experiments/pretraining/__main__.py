"""Times pretraining to a loss beside PyTorch, Muon's cost, and a start on large shards.

python -m experiments.pretraining [--parts=shakespeare,ten_million,muon,shards] [--seeds=3]

Finished jobs are kept beside the report, so the same command goes on after an interruption.
"""

import compileall
from pathlib import Path

from absl import app, flags

from experiments.lab import ROOT, Lab, run_parts
from experiments.pretraining import muon, races, shards
from experiments.pretraining.jobs import Jobs
from sunformer.perf.allocator import restart_with_huge_pages

PARTS = flags.DEFINE_list("parts", "shakespeare,ten_million,muon,shards", "which tables to make")
SEEDS = flags.DEFINE_integer("seeds", 3, "of each contender", lower_bound=1)
GIGABYTES = flags.DEFINE_float("gigabytes", 20, "of the shards, which it writes", lower_bound=1e-3)
TOY = flags.DEFINE_bool("toy", False, "measures Muon on a toy model")
OUT = flags.DEFINE_string("out", "results/pretraining", "stem of the report's files")


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    compileall.compile_dir(ROOT / "sunformer", quiet=1)  # as pip has, for an installed package
    jobs, seeds = Jobs(Path(OUT.value).with_suffix(".runs")), SEEDS.value
    run_parts(
        PARTS.value,
        OUT.value,
        shakespeare=lambda: races.shakespeare(jobs, seeds),
        ten_million=lambda: races.ten_million(jobs, seeds),
        muon=lambda: muon.run(Lab(jobs.folder, "toy" if TOY.value else "quick", seeds)),
        shards=lambda: shards.run(jobs.folder, GIGABYTES.value, seeds),
    )


if __name__ == "__main__":
    app.run(main)
