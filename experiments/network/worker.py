"""One process of a race on a switched network. The first sets the limits, and writes the results.

python -m experiments.network.worker FOLDER, whose race.json has a `Race`.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from experiments import workloads
from experiments.cluster.networks import INTERFACE, Limits, Switched
from experiments.network.contenders import Step, torch_step
from experiments.workloads import Settings, timing_config
from sunformer.checkpoints.workdir import Record
from sunformer.cluster.records import Attempt
from sunformer.config.fields import Options
from sunformer.data.dataset import Dataset
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.jobs import precision, routing
from sunformer.jobs.prepare import Job, initial_state
from sunformer.models.families import from_scratch
from sunformer.parallel import processes, timestamps
from sunformer.parallel.route import Route
from sunformer.parallel.timestamps import Phase, Timestamp
from sunformer.perf.allocator import keep_freed_memory
from sunformer.perf.machine import core_count
from sunformer.training.loop import Loop

_LEAST_TURN_SECONDS = 0.5


class Race(NamedTuple):
    owner: int  # of the namespaces; 0 for loopback, which has no limits
    settings: Settings
    ours: dict[str, Settings]
    theirs: list[str]
    limits: list[Limits]
    rounds: int
    compiled: bool = False  # PyTorch


def gathered(value: float) -> np.ndarray:
    """All-gathers a number. It is also a barrier, for the processes and for their queues."""
    return np.asarray(multihost_utils.process_allgather(np.float32(value)), float)


def set_limits(owner: int, limits: Limits) -> None:
    gathered(0)
    if owner and processes.is_rank_zero():
        Switched(jax.process_count(), owner).limit(limits)
    gathered(0)


def default_loop(job: Job, route: Route | None = None) -> Loop:
    """Returns the loop that `sunformer train` would run, with any int8 that it would calibrate."""
    trainer = job.trainer(precision.automatic_policy(job), route, timestamps=True)
    loop = Loop(trainer, job.dataset, initial_state(job, trainer))
    if precision.is_guarded(trainer, None):
        precision.Int8Watch(trainer, guarded=True).calibrate(loop)
    return loop


def _sent_bytes() -> int:
    counter = Path("/sys/class/net", INTERFACE, "statistics/tx_bytes")
    return int(counter.read_text()) if counter.exists() else 0


def _waited_seconds(stamps: list[Timestamp]) -> float:
    spans = itertools.pairwise(stamps)
    return sum(end[0] - x[0] for x, end in spans if x[1] in (Phase.WAITING, Phase.TRANSFER))


class Runners:
    """Each contender's step. Ours probe every network, and get a step for each route."""

    def __init__(self, race: Race, folder: Path) -> None:
        self.race, self.attempt, self.loss = race, Attempt(folder), np.nan
        self.steps: dict[str, Step] = {}

    def step(self, name: str) -> tuple[Step, Route | None]:
        if name not in self.race.ours:
            config = timing_config(self.race.settings)
            return self._kept(
                name, name, lambda: torch_step(config, name, self.race.compiled)[0]
            ), None
        config = timing_config(self.race.settings, self.race.ours[name])
        tokens = workloads.random_tokens(config)
        job = Job(config, from_scratch(config.model), Dataset(ByteTokenizer(), tokens, tokens))
        trainer = job.trainer(precision.automatic_policy(job))
        route = routing.choose(trainer, self.attempt, Options())[0]
        assert route

        def make() -> Step:
            step = workloads.loop_stepper(default_loop(job, route))
            step()
            return step

        is_staged = route.overlap and config.optimizer.overlap is not False  # where `fast` is moot
        return self._kept(
            name, f"{name} {route._replace(fast=route.fast and not is_staged)}", make
        ), route

    def _kept(self, name: str, key: str, make: Callable[[], Step]) -> Step:
        """Makes a step once. Its second loss depends on the exchange and the optimizer."""
        if key not in self.steps:
            self.steps[key] = make()
            loss = gathered(self.steps[key]()).mean()
            self.loss = loss if np.isnan(self.loss) else self.loss
            is_narrow = "int8" in str(self.race.ours.get(name)) or "16" in name
            np.testing.assert_allclose(loss, self.loss, 0, 0.1 if is_narrow else 1e-3, err_msg=name)
        return self.steps[key]


def timed(runners: Runners, take_stamps: Callable[[], list[Timestamp]]) -> Record:
    """Returns each contender's seconds, bytes sent and least wait of any rank, by round."""
    steps = {name: runners.step(name) for name in (*runners.race.ours, *runners.race.theirs)}
    found: Record = {
        name: {"route": route, "seconds": [], "bytes": [], "waited": []}
        for name, (_, route) in steps.items()
    }
    count = 1
    for _ in range(runners.race.rounds):
        for name, (step, _) in steps.items():
            gathered(0)
            take_stamps()
            start, sent = time.perf_counter(), _sent_bytes()
            for _ in range(count):
                step()
            found[name]["seconds"].append(gathered(time.perf_counter() - start).max() / count)
            found[name]["bytes"].append(gathered(_sent_bytes() - sent).mean() / count)
            found[name]["waited"].append(gathered(_waited_seconds(take_stamps())).min() / count)
        count = max(round(_LEAST_TURN_SECONDS / min(x["seconds"][0] for x in found.values())), 1)
    return found


def main(folder: Path) -> None:
    keep_freed_memory()
    processes.start(None)
    race, count = Race(*json.loads((folder / "race.json").read_text())), jax.process_count()
    if race.theirs:
        from third_party import torch_gpt

        torch_gpt.join(jax.process_index(), count, folder, core_count(), INTERFACE)
    runners, results = Runners(race, folder), []
    with timestamps.listening() as take_stamps:
        for limits in race.limits:
            if processes.is_rank_zero():
                print(f"{count} ranks: {Limits(*limits)}", file=sys.stderr)
            set_limits(race.owner, Limits(*limits))
            results.append(timed(runners, take_stamps))
    if processes.is_rank_zero():
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
