"""Runs the ablations, and adds them to report.html and results.json. Run it again to continue.

python -m experiments.reproduce [--size=quick|full|toy] [--only=fusion,precision] [--seeds=N]
                                [--executor=local|ray|slurm] [--quota=N] [--cpus=N] [--address=A]
"""

import contextlib
import importlib
import pkgutil

from absl import app, flags

from experiments import ablations
from experiments.lab import SIZES, Lab, as_command, in_turn
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.sweeps.executor import EXECUTORS

SIZE = flags.DEFINE_enum("size", "quick", SIZES, "how long to run")
ONLY = flags.DEFINE_list("only", [], "the ablations to run; by default, all")
SEEDS = flags.DEFINE_integer("seeds", None, "runs of each trial; by default 2, or 3 in full", 1)
OUT = flags.DEFINE_string("out", "results/reproduce", "the folder to write")
EXECUTOR = flags.DEFINE_enum(
    "executor", "local", EXECUTORS, "what runs the cases that are not timed"
)
QUOTA = flags.DEFINE_integer("quota", None, "the most cases at once", 1)
CPUS = flags.DEFINE_integer("cpus", None, "cores of each case", 1)
ADDRESS = flags.DEFINE_string("address", None, "of a Ray cluster")

_NOT_QUICK = {"pretrained"}  # it downloads 900 MB of weights
_ONLY_BY_NAME = {"recipe_large"}  # it takes hours


def main(arguments: list[str]) -> None:
    restart_with_huge_pages()
    if arguments[1:]:
        raise app.UsageError(f"unexpected argument {arguments[1]!r}; name ablations with --only=")
    modules = (x.name for x in pkgutil.iter_modules(ablations.__path__))
    known = dict.fromkeys((*ablations.THESIS, *modules))
    left_out = _ONLY_BY_NAME | (_NOT_QUICK if SIZE.value == "quick" else set())
    usual = [x for x in known if x not in left_out]
    resources = {flag.name: flag.value for flag in (EXECUTOR, QUOTA, CPUS, ADDRESS)}
    with (
        as_command(),
        contextlib.closing(Lab(OUT.value, SIZE.value, SEEDS.value, **resources)) as lab,
    ):
        for name in in_turn(ONLY.value or usual, known, "--only"):
            finding = importlib.import_module(f"{ablations.__name__}.{name}").run(lab)
            lab.publish(name, finding, thesis=name in ablations.THESIS)
        print(f"{lab.report.claims()}Wrote {lab.report.page} and results.json")


if __name__ == "__main__":
    app.run(main)
