"""The contenders of the throughput benchmark. Each trains in a process of its own."""

import contextlib
import dataclasses
import functools
import importlib.util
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
from experiments.lab import HAS_TORCH
from experiments.processes import status_bytes, workers
from sunformer.checkpoints.workdir import Record
from sunformer.config.fields import Config
from sunformer.config.files import updated
from sunformer.ops import native
from sunformer.perf.timing import Timing, alternate
from sunformer.training.trainer import make_trainer
from sunformer.tuning import search as tuning

Step = Callable[[], float]
_SLOWEST_WORTH_RACING = 0.8
_steps: list[Step] = []  # in a contender's process, its step


class Worker(NamedTuple):
    process: int
    step: Step  # returns the loss
    tune_allocator: Callable[[], object] | None = None  # if it starts on the leanest one


Start = Callable[[Config], contextlib.AbstractContextManager[Worker]]
Contender = tuple[Start, Config]


def _our_step(config: Config) -> Step:
    """Only O3 is tuned, whatever the cache holds."""
    choices = tuning.tune(make_trainer(config)).choices if config.boost == "O3" else None
    return workloads.stepper(make_trainer(config, choices))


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


def _write_problem(path: Path, config: Config, compiled: bool, int8: bool) -> None:
    batch, model = workloads.first_batch(config), dataclasses.asdict(config.model)
    how = {"dtype": config.precision.policy, "compiled": compiled, "int8": int8}
    settings = json.dumps({"model": model} | how)
    arrays: dict[str, Any] = workloads.initial_weights(config)
    np.savez(path, settings=settings, inputs=batch.inputs, targets=batch.targets, **arrays)


@contextlib.contextmanager
def _on_torch(config: Config, *, compiled: bool, int8: bool = False) -> Iterator[Worker]:
    with tempfile.TemporaryDirectory() as folder:
        with workers() as pool:
            pool.submit(
                _write_problem, path := Path(folder, "problem.npz"), config, compiled, int8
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
torch_eager: Start = functools.partial(_on_torch, compiled=False)
torch_compiled: Start = functools.partial(_on_torch, compiled=True)
torchao: Start = functools.partial(_on_torch, compiled=True, int8=True)


def _torch_product_rates() -> dict[str, float]:
    from third_party import torch_gpt

    products = {x: torch_gpt.product(512, x) for x in ("float32", "bfloat16", "int8")}
    return {x: 2 * 512**3 / timing.seconds for x, timing in alternate(products, 3).items()}


@functools.cache
def torch_dtypes() -> tuple[list[str], str]:
    """Those whose product is not far slower than float32's here, and a note of the rates."""
    if not HAS_TORCH:
        return [], "PyTorch is not installed."
    with workers() as pool:
        rates = pool.submit(_torch_product_rates).result()
    fast = [x for x, rate in rates.items() if rate > _SLOWEST_WORTH_RACING * rates["float32"]]
    listed = ", ".join(f"{rate / 1e9:.0f} in {x}" for x, rate in rates.items())
    return (
        fast,
        f"PyTorch's product, in GOP/s: {listed}. Far slower dtypes than float32 are left out.",
    )


def in_policy(config: Config, policy: str) -> Config:
    return updated(config, {"precision.policy": policy})


def torch_entries(config: Config, compiled: bool = True) -> dict[str, Contender]:
    """Every way to run PyTorch that could be its fastest."""
    fast, entries = torch_dtypes()[0], dict[str, Contender]()
    for dtype in (floats := [x for x in fast if x != "int8"]):
        entries[f"PyTorch eager, {dtype}"] = torch_eager, in_policy(config, dtype)
        if compiled:
            entries[f"PyTorch compiled, {dtype}"] = torch_compiled, in_policy(config, dtype)
    if compiled and "int8" in fast and importlib.util.find_spec("torchao"):
        entries["PyTorch compiled, torchao int8"] = torchao, in_policy(config, floats[-1])
    return entries


class Race(NamedTuple):
    timings: dict[str, Timing]
    peak_flops: float  # of the float32 multiply-add loop, in the same rounds
    details: dict[str, Record]  # losses, first_step_seconds and peak_bytes, by contender


def race(contenders: Mapping[str, Contender], rounds: int, *, heats: bool = False) -> Race:
    """Checks that all compute the first one's two losses, and then times them in turns.

    The second loss depends on the optimizer. Peak memory is read after it. With `heats`, for
    models too large to hold many times, each PyTorch meets the best so far and the loser leaves.
    """
    calls: dict[str, Callable[[], object]] = {}
    details: dict[str, Record] = {}
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(contextlib.ExitStack()) for name in contenders}
        for name, (start, config) in contenders.items():
            print(f"starting {name}", file=sys.stderr)
            began = time.perf_counter()
            worker = running[name].enter_context(start(config))
            first, seconds = worker.step(), time.perf_counter() - began
            calls[name], losses = worker.step, [first, worker.step()]
            peak = status_bytes("VmHWM", worker.process)
            details[name] = {"losses": losses, "first_step_seconds": seconds, "peak_bytes": peak}
            wanted = next(iter(details.values()))["losses"]
            exact = config.precision.policy == "float32"
            tolerance = 0.2 if start is torchao else 1e-3 if exact else 2e-2  # it rounds whole rows
            np.testing.assert_allclose(losses, wanted, rtol=0, atol=tolerance, err_msg=name)
            if worker.tune_allocator:
                worker.tune_allocator()
            if heats and len(rivals := {k: x for k, x in calls.items() if "PyTorch" in k}) > 1:
                heat = {k: x.seconds for k, x in alternate(rivals, 1).items()}
                loser = max(heat, key=heat.__getitem__)
                details[loser]["heat"] = heat
                del calls[loser]
                running[loser].close()

        peaks: list[float] = []
        calls["peak"] = lambda: peaks.append(native.multiply_add_peak())
        timings = alternate(calls, rounds)
        del timings["peak"]
    return Race(timings, float(np.median(peaks)), details)
