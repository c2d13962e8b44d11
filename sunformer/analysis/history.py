"""Reads a run's history from its workdir: metrics, step times, faults and goodput."""

import collections
import dataclasses
import itertools
import math
from pathlib import Path

import numpy as np

from sunformer.checkpoints.provenance import Start, read_starts
from sunformer.checkpoints.workdir import Record, is_run, read_metrics, read_settings, read_summary
from sunformer.cluster.planning import Plan
from sunformer.cluster.records import Attempt, Event, Status, Step, attempts, read_events
from sunformer.errors import UserError

PARTS = Step._fields[1:]
USEFUL, REPEATED = "steps that were kept", "steps that were lost and taken again"
REST = "starting, hanging and restarting"


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The statuses and mean step times of the ranks, in the last attempt that took a step."""

    attempt: int
    statuses: dict[int, Status]
    seconds: np.ndarray  # a step's mean, by rank and by PARTS

    def part(self, name: str) -> np.ndarray:
        """Returns each rank's mean seconds in one of PARTS."""
        return self.seconds[:, PARTS.index(name)]

    def share(self, *names: str) -> float:
        """Returns the share of all ranks' time that went on these PARTS."""
        return float(sum(self.part(name).sum() for name in names) / self.seconds.sum())

    @property
    def timed(self) -> bool:
        return all(status.timed for status in self.statuses.values())


@dataclasses.dataclass(frozen=True)
class History:
    """What happened in a workdir, over all the attempts at its run."""

    workdir: Path
    settings: Record  # by dotted name
    starts: list[Start]
    summary: Record  # empty until the run has finished
    metrics: list[Record]
    events: list[Event]
    ranks: Ranks | None
    plan: Plan | None
    seconds: dict[str, float]  # of the wall clock, by what they went on
    clock: dict[float, float]  # the seconds of training up to each logged step, if they are known

    @property
    def state(self) -> str:
        last = self.metrics[-1] if self.metrics else {}
        loss = self.summary.get("val_loss") or last.get("loss", 0)
        if loss is None or not math.isfinite(loss):
            return "diverged"
        return "finished" if self.summary else "unfinished"

    @property
    def steps(self) -> int | None:
        return self.summary.get("steps", self.metrics[-1]["step"] if self.metrics else None)

    @property
    def last_validation(self) -> Record:
        return next((record for record in reversed(self.metrics) if "val_loss" in record), {})

    @property
    def training_seconds(self) -> float | None:
        return max(self.clock.values(), default=None)

    @property
    def goodput(self) -> float | None:
        """Returns the share of the wall clock that went on steps that no restart undid."""
        return self.share(USEFUL) if self.seconds else None

    @property
    def communication_share(self) -> float | None:
        return self.ranks.share("waiting", "transfer") if self.ranks and self.ranks.timed else None

    @property
    def faults(self) -> list[Event]:
        return [event for event in self.events if event["event"] == "fault"]

    def share(self, use: str) -> float:
        return self.seconds.get(use, 0) / (sum(self.seconds.values()) or 1)


def read_history(workdir: Path) -> History:
    if not (is_run(workdir) or attempts(workdir) or (workdir / "metrics.jsonl").is_file()):
        raise UserError(f"{workdir} holds no run; give the workdir of `sunformer train`")
    events = read_events(workdir)
    newest_first = attempts(workdir)[::-1]
    settings = read_settings(workdir)
    summary = read_summary(workdir) or {}
    metrics = read_metrics(workdir)
    return History(
        workdir,
        settings,
        read_starts(workdir),
        summary,
        metrics,
        events,
        next(filter(None, map(_ranks, newest_first)), None),
        next(filter(None, (Plan.load(x.links) for x in newest_first)), None),
        _wall_clock(newest_first, events),
        _clock(metrics, newest_first, settings, summary),
    )


def _clock(
    metrics: list[Record], newest_first: list[Attempt], settings: Record, summary: Record
) -> dict[float, float]:
    """Returns the seconds of training up to each logged step.

    Earlier releases logged no seconds, but stored each step's time, or else the mean speed.
    """
    logged = {x["step"]: x.get("seconds") if x["step"] else 0 for x in metrics}
    known = {step: x for step, x in logged.items() if x is not None}
    if len(known) == len(logged):
        return known
    each = {x.step: x.seconds for attempt in newest_first[::-1] for x in attempt.steps(0)[0]}
    taken = itertools.takewhile(each.__contains__, itertools.count(1))
    sums = list(itertools.accumulate((each[step] for step in taken), initial=0.0))
    if reached := {step: sums[step] for step in logged if 0 < step < len(sums)}:
        return reached
    # A release with no tasks had only full rows.
    speed = summary.get("tokens_per_second")
    if settings and speed and "task" not in summary:
        tokens = settings["train.batch_size"] * settings["model.seq_len"]
        return {step: step * tokens / speed for step in logged}
    return {}


def _ranks(attempt: Attempt) -> Ranks | None:
    statuses, means = {}, []
    for rank, status in attempt.statuses().items():
        if steps := attempt.steps(rank)[0]:
            statuses[rank] = status
            means.append(np.mean(steps, axis=0)[1:])
    return Ranks(attempt.number, statuses, np.array(means)) if means else None


def _wall_clock(newest_first: list[Attempt], events: list[Event]) -> dict[str, float]:
    """Splits rank 0's wall-clock seconds by use, without the gaps between `sunformer` commands."""
    seconds: dict[str, float] = collections.defaultdict(float, {USEFUL: 0})
    resumed_at, whole = math.inf, 0.0
    for attempt in newest_first:
        statuses = attempt.statuses()
        steps, _ = attempt.steps(0)
        started = attempt.started()
        ends = [event["time"] for event in events if event["attempt"] == attempt.number]
        if started is None or not (steps or ends):
            continue
        whole += max([started, *ends, *(status.time for status in statuses.values())]) - started
        for step in steps:
            seconds[USEFUL if step.step < resumed_at else REPEATED] += step.seconds
        resumed_at = min(resumed_at, steps[0].step) if steps else resumed_at
        for use, spent in statuses.get(0, Status()).paused.items():
            seconds[REST if use == "starting" else use] += spent
    seconds[REST] += max(whole - sum(seconds.values()), 0)
    return dict(seconds) if whole else {}
