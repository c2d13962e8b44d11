"""Compares a mixture of eight experts (top-1) with the dense model of as many active parameters.

python -m experiments.experts [--parts=steps,loss] [--data=FILE]
"""

import gzip
import math
import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags

from experiments.findings import Finding, spread, table
from experiments.lab import run_parts
from experiments.trials import step_times, train, values
from experiments.workloads import Settings
from sunformer.errors import UserError
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.perf.startup import set_up_process

PARTS = flags.DEFINE_list("parts", "steps,loss", "which tables to make")
DATA = flags.DEFINE_string("data", "/usr/share/dictd/gcide.dict.dz", "from Debian's dict-gcide")
STEPS = flags.DEFINE_integer("steps", 1500, "of the experts", lower_bound=1)
SEEDS = flags.DEFINE_integer("seeds", 2, "runs of each model at each rate", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 9, "turns per contender", lower_bound=1)
OUT = flags.DEFINE_string("out", "results/experts", "stem of the report's files")

_MODEL: Settings = {"model.layers": 2, "model.width": 64, "train.batch_size": 64}
_MODEL |= {"data.path": "corpus:stdlib", "data.tokenizer": "byte"}
_EXPERTS: Settings = {"model.experts": 8}
_RATES = 5e-3, 1e-2


def _times(settings: Settings, rounds: int) -> tuple[np.ndarray, np.ndarray]:
    found = step_times({"dense": settings, "experts": settings | _EXPERTS}, rounds)
    return np.array(found["dense"]), np.array(found["experts"])


def steps() -> Finding:
    def row(width: int, rows: int, policy: str) -> dict[str, object]:
        sizes = {"model.width": width, "train.batch_size": rows, "precision.policy": policy}
        dense, experts = _times(_MODEL | sizes, ROUNDS.value)
        times = {
            "dense, ms": spread(1e3 * dense, ".1f"),
            "experts, ms": spread(1e3 * experts, ".1f"),
        }
        ratio = {"ratio": f"{np.median(experts / dense):.2f}"}
        return {"width": width, "tokens": f"{64 * rows:,}", "policy": policy} | times | ratio

    cases = [(64, 64, "float32"), (128, 16, "float32"), (128, 64, "float32")]
    rows = [row(*case) for case in (*cases, (384, 64, "float32"), (384, 64, "int8"))]
    return table("A step of two blocks", rows, rows)


def loss() -> Finding:
    """The dense model takes as many more steps as its step is faster, on a schedule that long."""
    if not (packed := Path(DATA.value).expanduser()).is_file():
        raise UserError(f"there is no {packed}; install dict-gcide, or name its file with --data")
    dense, experts = _times(_MODEL, 3 * ROUNDS.value)
    more = math.ceil(STEPS.value * np.median(experts / dense))
    unscaled = _EXPERTS | {"model.gate_scale": 1.0}
    cases: list[tuple[str, Settings, int, float]] = [("dense", {}, more, rate) for rate in _RATES]
    cases += [("experts", _EXPERTS, STEPS.value, rate) for rate in _RATES]
    cases += [("experts, gate_scale=1", unscaled, STEPS.value, _RATES[0])]
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "gcide.txt")
        text.write_text(gzip.decompress(packed.read_bytes()).decode("cp1252"), "utf-8")
        data = _MODEL | {"data.path": str(text), "data.validation_fraction": 0.01}
        runs = [
            train(data | x | {"train.steps": n, "optimizer.learning_rate": rate}, SEEDS.value)
            for _, x, n, rate in cases
        ]
    rows = [
        {"model": name, "steps": f"{n:,}", "rate": rate, "validation loss": spread(values(found))}
        for (name, _, n, rate), found in zip(cases, runs, strict=True)
    ]
    return table("In the same time", rows, runs)


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    set_up_process()
    run_parts(PARTS.value, OUT.value, steps, loss)


if __name__ == "__main__":
    app.run(main)
