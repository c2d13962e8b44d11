"""Injects faults at random ranks and steps, and scores the detector's first word on each."""

import contextlib
import json
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from experiments.cluster.jobs import MEGABITS, RANKS, Watched, scratch, training, watched
from experiments.cluster.networks import NO_RIGHTS, Network, built
from experiments.findings import Finding, Row, table
from sunformer.checkpoints.workdir import Record
from sunformer.cluster.detector import BASELINE, WINDOW, Kind
from sunformer.cluster.launcher import Local
from sunformer.files import write_atomically

# The right kinds for each fault. Nobody knows where a signal from outside finds the process.
FAULTS = {
    "SIGKILL": [Kind.DEAD],
    "SIGSTOP": [Kind.HANG_OUTSIDE, Kind.HANG_INSIDE],
    "SIGSTOP in compute": [Kind.HANG_OUTSIDE],
    "SIGSTOP in the ring": [Kind.HANG_INSIDE],
    "stuck in input": [Kind.HANG_OUTSIDE],
    "stuck in the ring": [Kind.HANG_INSIDE],
    "delayed": [Kind.SLOW_COMPUTE],
    "slow input": [Kind.SLOW_INPUT],
    "slow link": [Kind.SLOW_LINK],
}
_MISSED_AFTER = 30  # seconds


def injected(jobs: int, seed: int) -> Finding:
    """Each job has each fault once, in a random order that ends with the kill."""
    rng, trials, alarms = random.Random(seed), [], []
    with built(Network(RANKS)) as hosts:
        passing = [x for x in FAULTS if x != "SIGKILL" and (hosts or x != "slow link")]
        for _ in range(jobs):
            with scratch() as folder:
                victim = (sys.executable, "-m", "experiments.cluster.victim", str(folder))
                command = [*training(folder / "run", program=victim), "--noprobe"]
                with watched(hosts or Local(RANKS), command, folder / "run") as job:
                    alarms += job.for_steps(BASELINE)
                    for name in [*rng.sample(passing, len(passing)), "SIGKILL"]:
                        alarms += job.for_steps(rng.randint(1, 20))
                        trials.append(_trial(job, name, rng, folder, hosts))
                        print(trials[-1], file=sys.stderr)
    rows = [_row(name, [x for x in trials if x["fault"] == name]) for name in [*passing, "SIGKILL"]]
    rows.append(_row("all", trials))
    text = f"Alarms between faults: {len(alarms)}."
    text += "" if hosts else f" The slow link was left out: it {NO_RIGHTS}."
    results = {"trials": trials, "alarms": list(map(str, alarms))}
    return table(f"Faults injected into {RANKS} processes", rows, results, text)


def _trial(
    job: Watched, name: str, rng: random.Random, folder: Path, hosts: Network | None
) -> Record:
    rank = rng.randrange(RANKS)
    culprit = (rank, (rank + 1) % RANKS) if name == "slow link" else (rank,)
    time.sleep(rng.random() * max(job.step_seconds(1)))
    began, step = time.time(), job.step
    with _injecting(job, name, rank, rng, folder, hosts):
        job.until(lambda: job.faults or time.time() > began + _MISSED_AFTER)
        found, named, steps = job.faults, time.time(), job.step
    if (onset := folder / "began").exists():
        began, step = json.loads(onset.read_text())
        onset.unlink()
    if name != "SIGKILL":
        job.for_steps(WINDOW + 2)  # until the fault has left the window
    verdicts = [(x.kind in FAULTS[name], x.link or x.ranks) for x in found]
    return {
        "fault": name,
        "culprit": culprit,
        "step": step,
        "found": list(map(str, found)),
        "right": verdicts == [(True, culprit)],
        "seconds": named - began,
        "steps": steps - step,
    }


@contextlib.contextmanager
def _injecting(
    job: Watched, name: str, rank: int, rng: random.Random, folder: Path, hosts: Network | None
) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if name.startswith("SIGSTOP"):
            undo.callback(os.kill, job.pid(rank), signal.SIGCONT)
        if name in ("SIGKILL", "SIGSTOP"):
            os.kill(job.pid(rank), signal.Signals[name])
        elif hosts and name == "slow link":
            undo.enter_context(hosts.limited(rank, (rank + 1) % RANKS, MEGABITS))
        else:
            # Twice the compute; input that takes two steps' time; or the hop after which to hang.
            numbers = {"delayed": 2, "slow input": 2 * statistics.median(job.step_seconds(WINDOW))}
            number = numbers.get(name, rng.randint(1, 2 * RANKS - 3))
            write_atomically(folder / "order", json.dumps([rank, name, number]))
            undo.callback((folder / "order").unlink)
        yield


def _row(name: str, trials: list[Record]) -> Row:
    return {
        "fault": name,
        "right kind and culprit": f"{sum(x['right'] for x in trials)} of {len(trials)}",
        "most seconds": f"{max(x['seconds'] for x in trials):.1f}",
        "most steps": max(x["steps"] for x in trials),
    }


def unharmed(steps: int) -> Finding:
    """The real command, which also compiles, evaluates and saves."""
    changes = {
        "train.steps": steps,
        "train.eval_every": steps // 4,
        "checkpoint.every": steps // 10,
    }
    with (
        scratch() as workdir,
        watched(Local(RANKS), training(workdir, changes), workdir) as job,
    ):
        alarms = job.until(lambda: set(job.job.exit_statuses()) == {0})
        row = {"processes": RANKS, "steps": job.step, "alarms": len(alarms)}
    return table("A healthy run", [row], row | {"alarms": list(map(str, alarms))})
