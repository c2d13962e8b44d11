"""The contenders of the throughput benchmark. Each trains in a process of its own."""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments import plain_jax, workloads
from experiments.processes import status_bytes, workers
from sunformer.config.fields import Config
from sunformer.ops import native
from sunformer.perf.timing import Timing, alternate
from sunformer.store.workdir import Record
from sunformer.training.setup import make_setup
from sunformer.tuning import search as tuning

Step = Callable[[], float]
_steps: list[Step] = []  # in a contender's process, its step


class Worker(NamedTuple):
    process: int
    step: Step  # returns the loss
    tune_allocator: Callable[[], object] | None = None  # if it starts on the leanest one


Start = Callable[[Config], contextlib.AbstractContextManager[Worker]]
Contender = tuple[Start, Config]


def _our_step(config: Config) -> Step:
    """Only O3 is tuned, whatever the cache holds."""
    choices = tuning.tune(make_setup(config)).choices if config.boost == "O3" else None
    return workloads.stepper(make_setup(config, choices))


def _plain_step(config: Config) -> Step:
    weights, batch = workloads.initial_weights(config), workloads.first_batch(config)
    return plain_jax.stepper(weights, batch, config.model, config.precision.policy)


def _set_up(make: Callable[[Config], Step], config: Config) -> int:
    _steps.append(make(config))
    return os.getpid()


def _step() -> float:
    return _steps[0]()


@contextlib.contextmanager
def _on_jax(make: Callable[[Config], Step], config: Config) -> Iterator[Worker]:
    with workers() as pool:
        yield Worker(
            pool.submit(_set_up, make, config).result(), lambda: pool.submit(_step).result()
        )


def _write_problem(path: Path, config: Config, compiled: bool) -> None:
    batch, model = workloads.first_batch(config), dataclasses.asdict(config.model)
    settings = json.dumps({"model": model, "dtype": config.precision.policy, "compiled": compiled})
    arrays: dict[str, Any] = workloads.initial_weights(config)
    np.savez(path, settings=settings, inputs=batch.inputs, targets=batch.targets, **arrays)


@contextlib.contextmanager
def _on_torch(compiled: bool, config: Config) -> Iterator[Worker]:
    with tempfile.TemporaryDirectory() as folder:
        with workers() as pool:
            pool.submit(
                _write_problem, path := Path(folder, "problem.npz"), config, compiled
            ).result()
        command = [sys.executable, "-m", "third_party.torch_worker", "serve", str(path)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

            def ask(line: bytes = b"step") -> float:
                assert process.stdin
                assert process.stdout
                os.write(process.stdin.fileno(), line + b"\n")
                return float(process.stdout.readline())

            yield Worker(process.pid, ask, functools.partial(ask, b"tune"))


ours: Start = functools.partial(_on_jax, _our_step)
plain: Start = functools.partial(_on_jax, _plain_step)
torch_eager: Start = functools.partial(_on_torch, False)
torch_compiled: Start = functools.partial(_on_torch, True)


def torch_product_rate(dtype: str) -> float:
    from third_party import torch_gpt

    return 2 * 512**3 / alternate({"": torch_gpt.product(512, dtype)}, 2)[""].seconds


class Race(NamedTuple):
    timings: dict[str, Timing]
    peak_flops: float  # of the multiply-add loop, in the same rounds
    details: dict[str, Record]  # losses, first_step_seconds and peak_bytes, by contender


def race(contenders: Mapping[str, Contender], rounds: int, dtype: str) -> Race:
    """Checks that all compute the same two losses, and then times them in turns.

    The second loss depends on the optimizer. Peak memory is read after it.
    """
    with contextlib.ExitStack() as stack:
        calls: dict[str, Callable[[], object]] = {}
        details: dict[str, Record] = {}
        for name, (start, config) in contenders.items():
            print(f"starting {name}", file=sys.stderr)
            began = time.perf_counter()
            worker = stack.enter_context(start(config))
            first, seconds = worker.step(), time.perf_counter() - began
            calls[name], losses = worker.step, [first, worker.step()]
            peak = status_bytes("VmHWM", worker.process)
            details[name] = {"losses": losses, "first_step_seconds": seconds, "peak_bytes": peak}
            wanted = next(iter(details.values()))["losses"]
            tolerance = 1e-3 if dtype == "float32" else 2e-2
            np.testing.assert_allclose(losses, wanted, rtol=0, atol=tolerance, err_msg=name)
            if worker.tune_allocator:
                worker.tune_allocator()

        peaks: list[float] = []
        calls["peak"] = lambda: peaks.append(native.multiply_add_peak(dtype))
        timings = alternate(calls, rounds)
        del timings["peak"]
    return Race(timings, float(np.median(peaks)), details)
