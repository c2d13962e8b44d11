"""A sweep's folder: sweep.json, which lists its runs and how they ended, and a workdir for each."""

import dataclasses
import json
import math
import statistics
from pathlib import Path
from typing import Literal

from sunformer.checkpoints.ranking import cost_sign
from sunformer.checkpoints.workdir import write_json
from sunformer.errors import UserError
from sunformer.files import JsonObject, take_version

FORMAT_VERSION = 1
SWEEP_FILE = "sweep.json"
# A "pending" run has not begun, is running, or was stopped and will resume.
State = Literal["pending", "finished", "pruned", "failed"]


@dataclasses.dataclass
class SweepRun:
    name: str  # of its workdir, in the sweep's folder
    seed: int
    state: State = "pending"
    result: float | None = None  # the metric at its best validation
    error: str | None = None


@dataclasses.dataclass
class Trial:
    """One choice of the varied fields, with a run for each seed."""

    settings: JsonObject  # by dotted name
    runs: list[SweepRun]

    @property
    def mean(self) -> float | None:
        """Returns the mean result, or None unless every seed has finished with one."""
        results = [x.result for x in self.runs if x.state == "finished" and x.result is not None]
        return statistics.fmean(results) if len(results) == len(self.runs) else None


@dataclasses.dataclass
class Sweep:
    base: JsonObject  # every field's value by dotted name, before a trial changes any
    varied: list[str]
    metric: str  # as `train.best_metric` names it
    trials: list[Trial]
    plan: JsonObject  # what chooses a search's trials, and prunes runs
    executor: str = "local"  # that last ran it
    cpus: int | None = None  # each run's threads there, on which the order of its sums depends

    def best(self) -> Trial | None:
        """Returns the trial with the best mean, or None if no trial is whole."""
        sign = cost_sign(self.metric)
        costs = [math.inf if x.mean is None else sign * x.mean for x in self.trials]
        lowest = min(costs, default=math.inf)
        return self.trials[costs.index(lowest)] if math.isfinite(lowest) else None

    def has_begun(self, folder: Path) -> bool:
        """Returns whether any run has a checkpoint, or has ended and still has its folder."""
        runs = (run for trial in self.trials for run in trial.runs)
        ended = (folder / run.name for run in runs if run.state in ("finished", "pruned"))
        return any(path.is_dir() for path in ended) or any(folder.glob("*/checkpoints/[0-9]*"))


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP_FILE).is_file()


def write_sweep(folder: Path, sweep: Sweep) -> None:
    write_json(folder / SWEEP_FILE, {"format_version": FORMAT_VERSION, **dataclasses.asdict(sweep)})


def read_sweep(folder: Path) -> Sweep:
    path = folder / SWEEP_FILE
    try:
        stored = json.loads(path.read_bytes())
        take_version(stored, FORMAT_VERSION)
        trials = [
            Trial(trial["settings"], [SweepRun(**run) for run in trial["runs"]])
            for trial in stored["trials"]
        ]
        sweep = Sweep(**stored | {"trials": trials})
        names = [run.name for trial in trials for run in trial.runs]
        if any(name != Path(name).name or name in ("", "..") for name in names):
            raise UserError("a run's name must be that of a folder beside it")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{path} is damaged, or is not sunformer's; use another folder") from None
    return sweep
