"""The job that every part runs, and a view of it from outside."""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from experiments.workloads import Settings
from sunformer.cli.launch import PROGRAM
from sunformer.cluster.detector import Fault, Rank, detect
from sunformer.cluster.launcher import Job, Launcher
from sunformer.cluster.records import Attempt
from sunformer.cluster.supervisor import LOOK_SECONDS, Rules, run_once
from sunformer.cluster.watcher import Watcher

RANKS = 4
MEGABITS = 100  # of a slow link
SETTINGS: Settings = {  # 0.4M parameters
    "model.width": 128,
    "model.heads": 4,
    "model.seq_len": 64,
    "train.batch_size": 24,
    "train.steps": 10**6,
    "train.eval_every": 0,
    "train.sample_tokens": 0,
    "checkpoint.every": 0,
    "optimizer.learning_rate": 1e-3,
}
_LONGEST_WAIT = 900


def training(workdir: Path, *changes: Settings, program: Sequence[str] = PROGRAM) -> list[str]:
    settings = SETTINGS | {name: x for each in changes for name, x in each.items()}
    flags = (f"--config.{name}={x}" for name, x in settings.items())
    return [*program, "train", "--config=tiny", f"--workdir={workdir}", *flags]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def run_for_results(launcher: Launcher, command: Sequence[str], folder: Path) -> Any:
    """Runs the processes once, and reads their results.json in `folder`. Exits if they fail."""
    if status := run_once(launcher, command):
        sys.exit(status)
    return json.loads((folder / "results.json").read_text())


class Watched:
    """Looks as the supervisor does, but ends nothing, so that one job can have many faults."""

    def __init__(self, job: Job, attempt: Attempt, count: int) -> None:
        self.job, self.attempt, self._watcher = job, attempt, Watcher(attempt, count)
        self.ranks: list[Rank] = self._watcher.look()
        self.faults: list[Fault] = []

    @property
    def step(self) -> int:
        return max(rank.status.step if rank.status else 0 for rank in self.ranks)

    def pid(self, rank: int) -> int:
        return self.attempt.statuses()[rank].pid

    def until(self, condition: Callable[[], object]) -> list[Fault]:
        """Returns the faults that were seen meanwhile, the first of each kind and culprit."""
        seen: dict[object, Fault] = {}
        deadline = time.monotonic() + _LONGEST_WAIT
        while not condition():
            if (seen and any(self.job.exit_statuses())) or time.monotonic() > deadline:
                raise RuntimeError(f"the job stopped at step {self.step}: {self.faults}")
            time.sleep(LOOK_SECONDS)
            self._watcher.note_exits(self.job.exit_statuses())
            self.ranks = self._watcher.look()
            self.faults = detect(self.ranks, Rules())
            seen = {(x.kind, x.ranks, x.link): x for x in self.faults} | seen
        return list(seen.values())

    def for_steps(self, count: int) -> list[Fault]:
        end = self.step + count
        return self.until(lambda: self.step >= end)

    def step_seconds(self, count: int) -> list[float]:
        """Returns the times of the last `count` steps, each averaged over the ranks."""
        last = min(rank.steps[-1].step for rank in self.ranks)
        steps = [{x.step: x.seconds for x in rank.steps} for rank in self.ranks]
        return [sum(x[n] for x in steps) / len(steps) for n in range(last - count + 1, last + 1)]


@contextlib.contextmanager
def watched(launcher: Launcher, command: Sequence[str], workdir: Path) -> Iterator[Watched]:
    attempt = Attempt.begin(workdir, time.time())
    with launcher.running(command, attempt) as job:
        yield Watched(job, attempt, launcher.count)
