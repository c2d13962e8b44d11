"""What a fault costs under the supervisor: in the weights, in the log and in time."""

import os
import random
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from experiments.cluster.jobs import RANKS, scratch, training
from experiments.findings import Finding, table
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.cluster.detector import Fault, Kind, Limits, Rank, detect
from sunformer.cluster.launcher import Local
from sunformer.cluster.records import Status, attempts, read_events
from sunformer.cluster.supervisor import Rules, Supervisor

Blow = tuple[int, int, signal.Signals]  # a step, a rank, and what it is sent then
_WITH_HEARTBEAT = """\
import functools, sys, jax
from sunformer.cli.main import main
initialize = jax.distributed.initialize
jax.distributed.initialize = functools.partial(initialize, heartbeat_timeout_seconds=10)
main(sys.argv[1:])"""


def _supervised(
    workdir: Path, command: list[str], count: int, blows: Sequence[Blow], **options: Any
) -> list[float]:
    """Strikes once in each attempt. Returns the seconds from each blow until the job had again
    got as far."""
    lost: list[float] = []

    def reached(attempt: int, step: int) -> dict[int, Status]:
        while True:
            found = attempts(workdir)[attempt:]
            statuses = found[0].statuses() if found else {}
            if statuses and min(x.step for x in statuses.values()) >= step:
                return statuses
            time.sleep(0.05)

    def strike() -> None:
        for attempt, (step, rank, number) in enumerate(blows):
            status = reached(attempt, step)[rank]
            os.kill(status.pid, number)
            start = time.monotonic()
            reached(attempt + 1, status.step)
            lost.append(time.monotonic() - start)

    threading.Thread(target=strike, daemon=True).start()
    if status := Supervisor(Local(count), lambda _: command, workdir, **options).run():
        raise RuntimeError(f"the job ended with status {status}")
    if len(lost) != len(blows):
        raise RuntimeError(f"the job ended after only {len(lost)} of {len(blows)} faults")
    return lost


def restarted(seed: int) -> Finding:
    rng, steps = random.Random(seed), 100
    changes = {"train.steps": steps, "train.log_every": 1, "checkpoint.every": 20}
    a, b, rank = rng.randint(25, 40), rng.randint(55, 75), rng.randrange(RANKS)
    cases: dict[str, list[Blow]] = {
        "unbroken": [],
        "a death and a hang": [(a, rank, signal.SIGKILL), (b, rank ^ 1, signal.SIGSTOP)],
        "one rank dies twice": [(a, rank, signal.SIGKILL), (b, rank, signal.SIGKILL)],
    }
    rows, weights = [], {}
    for name, blows in cases.items():
        with scratch() as workdir:
            command = training(workdir, changes, {"model.dropout": 0.1})
            _supervised(workdir, command, RANKS, blows, rules=Rules())
            arrays = Checkpoints(workdir).load(steps).arrays.items()
            weights[name] = np.concatenate([x.ravel() for k, x in arrays if "weights/" in k])
            logged = [record["step"] for record in read_metrics(workdir)]
            row = {
                "run": name,
                "restarts": sum(x["event"] == "restart" for x in read_events(workdir)),
                "processes at the end": len(attempts(workdir)[-1].statuses()),
                "weights bit for bit": weights[name].tobytes() == weights["unbroken"].tobytes(),
                "largest difference": f"{abs(weights[name] - weights['unbroken']).max():.1e}",
                "each step logged once": logged == list(range(1, steps + 1)),
            }
        rows.append(row)
    return table("Restarts", rows, rows)


def _only_exits(ranks: Sequence[Rank], limits: Limits) -> list[Fault]:
    return [fault for fault in detect(ranks, limits) if fault.kind == Kind.DEAD]


def hung(hangs: int, seed: int) -> Finding:
    """The baselines restart as fast as ours, and differ only in how they learn of the hang."""
    rng, every = random.Random(seed), 50
    blows = [
        (2 * every * (n + 1) - rng.randrange(every), (n + 1) % 2, signal.SIGSTOP)
        for n in range(hangs)
    ]
    changes = {"train.steps": 2 * every * hangs + every, "checkpoint.every": every}
    contenders: dict[str, tuple[Callable[..., list[Fault]], dict[str, Any]]] = {
        "sunformer launch": (detect, {}),
        "JAX's time-outs": (_only_exits, {}),
        "those, with a 10 s heartbeat": (
            _only_exits,
            {"program": [sys.executable, "-c", _WITH_HEARTBEAT]},
        ),
    }
    lost, rules = {}, Rules(max_restarts=hangs, strikes=hangs + 1)
    for name, (detector, options) in contenders.items():
        with scratch() as workdir:
            command = training(workdir, changes, **options)
            lost[name] = _supervised(workdir, command, 2, blows, rules=rules, detector=detector)
    ours = statistics.mean(lost["sunformer launch"])
    rows = [
        {
            "noticed by": name,
            "seconds lost, each hang": ", ".join(f"{x:.0f}" for x in seconds),
            "ours is less by": f"{1 - ours / statistics.mean(seconds):.0%}",
        }
        for name, seconds in lost.items()
    ]
    return table("Time lost to SIGSTOP, in 2 processes", rows, lost)
