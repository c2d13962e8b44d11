"""One process of a race on a switched network. The first sets the limits, and writes the results.

python -m experiments.network.worker FOLDER, whose race.json has a `Race`.
"""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from experiments import workloads
from experiments.cluster.networks import INTERFACE, Limits, Switched
from experiments.network.contenders import OURS, Step, torch_step
from experiments.workloads import Settings, timing_config
from sunformer.checkpoints.workdir import Record
from sunformer.cluster.records import Attempt
from sunformer.config.fields import Options
from sunformer.jobs import routing
from sunformer.parallel import processes
from sunformer.parallel.route import Route
from sunformer.perf.allocator import keep_freed_memory
from sunformer.perf.machine import core_count
from sunformer.training.trainer import make_trainer

_STEPS_A_TURN = 2


class Race(NamedTuple):
    owner: int  # of the namespaces
    settings: Settings
    contenders: list[str]  # of `OURS`, and of PyTorch's
    limits: list[Limits]
    rounds: int
    compiled: bool = False  # PyTorch


def _gathered(value: float) -> np.ndarray:
    """All-gathers a number. It is also a barrier, for the processes and for their queues."""
    return np.asarray(multihost_utils.process_allgather(np.float32(value)), float)


def _sent_bytes() -> int:
    return int(Path("/sys/class/net", INTERFACE, "statistics/tx_bytes").read_text())


class Runners:
    """Each contender's step. `auto` probes every network, and gets a step for each route."""

    def __init__(self, race: Race, folder: Path) -> None:
        self.race, self.attempt, self.loss = race, Attempt(folder), np.nan
        self.steps: dict[str, Step] = {}

    def step(self, name: str) -> tuple[Step, Route | None]:
        config, route = timing_config(self.race.settings, OURS.get(name, {})), None
        if name.startswith("auto"):
            route = routing.choose(make_trainer(config), self.attempt, Options())[0]
        if (key := f"{name} {route}") not in self.steps:
            if name in OURS:
                (step := workloads.stepper(make_trainer(config, route=route, timestamps=True)))()
            else:
                step = torch_step(config, name, self.race.compiled)[0]
            self._check(name, _gathered(step()).mean())
            self.steps[key] = step
        return self.steps[key], route

    def _check(self, name: str, loss: float) -> None:
        """The second loss depends on the exchange and the optimizer."""
        self.loss = loss if np.isnan(self.loss) else self.loss
        is_narrow = "int8" in name or "16" in name
        np.testing.assert_allclose(loss, self.loss, 0, 0.1 if is_narrow else 1e-3, err_msg=name)


def timed(runners: Runners) -> Record:
    steps = {name: runners.step(name) for name in runners.race.contenders}
    found: Record = {
        name: {"route": route, "seconds": [], "bytes": []} for name, (_, route) in steps.items()
    }
    for _ in range(runners.race.rounds):
        for name, (step, _) in steps.items():
            _gathered(0)
            start, sent = time.perf_counter(), _sent_bytes()
            for _ in range(_STEPS_A_TURN):
                step()
            _gathered(0)
            found[name]["seconds"].append((time.perf_counter() - start) / _STEPS_A_TURN)
            found[name]["bytes"].append(_gathered(_sent_bytes() - sent).mean() / _STEPS_A_TURN)
    return found


def main(folder: Path) -> None:
    keep_freed_memory()
    processes.start(None)
    race, count = Race(*json.loads((folder / "race.json").read_text())), jax.process_count()
    if set(race.contenders) - set(OURS):
        from third_party import torch_gpt

        torch_gpt.join(jax.process_index(), count, folder, core_count(), INTERFACE)
    runners, results = Runners(race, folder), []
    for limits in race.limits:
        if processes.is_rank_zero():
            print(f"{count} ranks: {Limits(*limits)}", file=sys.stderr)
            Switched(count, race.owner).limit(Limits(*limits))
        _gathered(0)
        results.append(timed(runners))
    if processes.is_rank_zero():
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
