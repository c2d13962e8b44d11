"""One of two processes that race to a loss over a slow link: local steps against PyTorch's ways.

python -m experiments.network.slow_link FOLDER, whose race.json has a `SlowRace`.

No link changes a contender's losses. So each trains to the loss with no limit, and is then timed
over whole periods on each link.
"""

import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from experiments import trials, workloads
from experiments.cluster.networks import INTERFACE, Limits, Switched
from experiments.network.worker import default_loop, gathered, set_limits
from experiments.workloads import Settings
from sunformer.checkpoints.workdir import Record
from sunformer.jobs.prepare import Job
from sunformer.parallel import processes
from sunformer.perf.allocator import keep_freed_memory
from sunformer.perf.machine import core_count

OURS = "local steps"
_CHECK_EVERY = 20  # steps, which every period divides or is a multiple of


class SlowRace(NamedTuple):
    owner: int  # of the namespaces
    settings: Settings
    target: float
    contenders: list[tuple[str, dict[str, Any]]]  # each method, with each of its options
    limits: list[Limits]


class Runner(Protocol):
    period: int

    def steps(self, count: int) -> Iterator[None]:
        """Takes so many steps, and yields after each."""

    def loss(self) -> float:
        """Returns the validation loss of the weights that the ranks share."""


class Ours:
    def __init__(self, settings: Settings, options: Settings) -> None:
        self._loop = default_loop(trials.job_of(settings | options))
        self._loop.compiled()
        self.period = options["optimizer.local_steps"]

    def steps(self, count: int) -> Iterator[None]:
        return (None for _ in self._loop.run_until(self._loop.step + count))

    def loss(self) -> float:
        return self._loop.validate()["loss"]


class Theirs:
    def __init__(self, job: Job, name: str, options: dict[str, Any], address: str) -> None:
        from third_party import torch_gpt, torch_slow_links

        config, self._data = job.config, job.dataset
        model = torch_gpt.GPT(**dataclasses.asdict(config.model))
        model.load(workloads.initial_weights(config))
        settings: Settings = {
            "rate": config.optimizer.learning_rate,
            "warmup": config.optimizer.warmup_steps,
        }
        settings |= options | ({"address": address} if "torchft" in name else {})
        self.method = torch_slow_links.METHODS[name](model, **settings)
        self.period, self._seed = self.method.period, config.train.seed

    def steps(self, count: int) -> Iterator[None]:
        for _ in range(count):
            batch = self._data.train.get_batch(self._seed, self.method.batches)
            self.method.step(*(_own_rows(x) for x in batch[:2]))
            yield

    def loss(self) -> float:
        from third_party.torch_slow_links import summed_loss

        model, total, tokens = self.method.shared_model(), 0.0, 0
        for batch in self._data.validation.eval_batches(self._data.train.rows):
            is_whole = _own_rows(batch[2]).all(1)  # all but a last window, and the padding
            inputs, targets = (_own_rows(x)[is_whole] for x in batch[:2])
            total += summed_loss(model, inputs, targets) if len(inputs) else 0
            tokens += targets.size
        return gathered(total).sum() / gathered(tokens).sum()


def _own_rows(x: Any) -> np.ndarray:
    return np.split(np.asarray(x), jax.process_count())[jax.process_index()]


def steps_to_reach(runner: Runner, target: float, most: int) -> tuple[float | None, float]:
    """Returns the steps to the loss, interpolated between two checks, and the last loss."""
    interval = max(runner.period, _CHECK_EVERY)
    before = runner.loss()
    for taken in range(interval, most + 1, interval):
        list(runner.steps(interval))
        loss = runner.loss()
        if loss <= target:
            return taken - interval * (target - loss) / (before - loss), loss
        before = loss
    return None, before


def step_seconds(runner: Runner) -> float:
    """Times whole periods in the midst of a run, after a first that fills its pipeline."""
    first = min(runner.period, _CHECK_EVERY) if runner.period > 1 else 2
    count = runner.period * max(12 // runner.period, 1)
    gathered(0)
    ends = [time.perf_counter() for _ in runner.steps(first + count + 2)]
    return gathered((ends[first + count - 1] - ends[first - 1]) / count).max()


def main(folder: Path) -> None:
    from third_party import torch_gpt

    keep_freed_memory()
    processes.start(None)
    race = SlowRace(*json.loads((folder / "race.json").read_text()))
    rank, count = jax.process_index(), jax.process_count()
    hosts, job = Switched(count, race.owner), trials.job_of(race.settings)
    torch_gpt.join(rank, count, folder, core_count(), INTERFACE)
    results: list[Record] = []
    for name, options in race.contenders:
        set_limits(race.owner, Limits())
        with contextlib.ExitStack() as stack:
            runner: Runner
            if name == OURS:
                runner = Ours(race.settings, options)
            else:
                runner = Theirs(job, name, options, hosts.address(rank))
                stack.enter_context(runner.method.stack)
            steps, loss = steps_to_reach(runner, race.target, job.config.train.steps // 2)
            seconds = []
            for limits in race.limits:
                set_limits(race.owner, Limits(*limits))
                seconds.append(step_seconds(runner))
        results.append({"steps": steps, "loss": loss, "seconds": seconds})
        print(name, options, results[-1], file=sys.stderr)
    if processes.is_rank_zero():
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
