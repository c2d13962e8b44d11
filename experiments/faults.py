"""Real faults in real processes: how they are found, what they cost, and how rings avoid them.

python -m experiments.faults [--parts=detection,healthy,restarts,hangs,planning,overhead]

Slow links are made with tc, between network namespaces that this creates and removes. That takes
root, and is left out without it.
"""

import signal
import sys

from absl import app, flags

from experiments.cluster.detection import injected, unharmed
from experiments.cluster.overhead import measured
from experiments.cluster.recovery import hung, restarted
from experiments.cluster.routes import planned
from experiments.lab import require_kernels, run_parts
from sunformer.perf.allocator import restart_with_huge_pages

PARTS = flags.DEFINE_list("parts", "detection,healthy,restarts,hangs,planning,overhead", "to run")
JOBS = flags.DEFINE_integer("jobs", 6, "each of which gets every kind of fault", 1)
STEPS = flags.DEFINE_integer("steps", 2000, "of the healthy run", 10)
HANGS = flags.DEFINE_integer("hangs", 2, "for each way of noticing them", 1)
ROUNDS = flags.DEFINE_integer("rounds", 7, "turns for planning; overhead takes 20 times as many", 1)
SEED = flags.DEFINE_integer("seed", 0, "of the ranks and steps")
OUT = flags.DEFINE_string("out", "results/faults", "stem of the report's files")


def main(_: list[str]) -> None:
    restart_with_huge_pages()  # as `sunformer launch` does, for its processes to inherit
    require_kernels()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to clean up
    run_parts(
        PARTS.value,
        OUT.value,
        detection=lambda: injected(JOBS.value, SEED.value),
        healthy=lambda: unharmed(STEPS.value),
        restarts=lambda: restarted(SEED.value),
        hangs=lambda: hung(HANGS.value, SEED.value),
        planning=lambda: planned(ROUNDS.value),
        overhead=lambda: measured(20 * ROUNDS.value),
    )


if __name__ == "__main__":
    app.run(main)
