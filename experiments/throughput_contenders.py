"""The contenders of the throughput benchmark. Each trains in a process of its own."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from experiments import harness, plain_jax
from sunformer.ops import native
from sunformer.perf.timing import Timing, alternate
from sunformer.train import tuning
from sunformer.train.config import Config
from sunformer.train.step import Trainer

Step = Callable[[], float]
Contender = tuple[Callable[[Config], Step], Config]
_steps: list[Step] = []  # in a contender's process, its step


def ours(config: Config) -> Step:
    """Only O3 is tuned, whatever the cache holds."""
    choices = tuning.tune(config).choices if config.boost == "O3" else None
    return harness.stepper(Trainer(config, choices))


def plain(config: Config) -> Step:
    weights, batch = harness.initial_weights(config), harness.first_batch(config)
    return plain_jax.stepper(weights, batch, config.model, config.precision.policy)


def torch_eager(config: Config, compiled: bool = False) -> Step:
    from third_party import torch_gpt

    with harness.own_process() as other:  # so that JAX's memory is not counted as PyTorch's
        weights = other.submit(harness.initial_weights, config).result()
    model = torch_gpt.GPT(**dataclasses.asdict(config.model)).load(weights)
    training = torch_gpt.Training(model, config.precision.policy, compiled=compiled)
    batch = harness.first_batch(config)
    return lambda: training.step(batch.inputs, batch.targets)


def torch_compiled(config: Config) -> Step:
    return torch_eager(config, compiled=True)


def torch_product_rate(dtype: str) -> float:
    from third_party import torch_gpt

    return 2 * 512**3 / alternate({"": torch_gpt.product(512, dtype)}, 2)[""].seconds


def _start(make: Callable[[Config], Step], config: Config) -> tuple[list[float], float]:
    """The first two losses, the second of which depends on the optimizer, and the start-up time."""
    start = time.perf_counter()
    _steps.append(make(config))
    first, seconds = _step(), time.perf_counter() - start
    return [first, _step()], seconds


def _step() -> float:
    return _steps[0]()


class Race(NamedTuple):
    timings: dict[str, Timing]
    peak_flops: float  # of the multiply-add loop, in the same rounds
    details: dict[str, dict[str, Any]]  # losses, first_step_seconds and peak_bytes, by contender


def race(contenders: Mapping[str, Contender], rounds: int, dtype: str) -> Race:
    """Checks that all compute the same losses, and then times them in turns."""
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(harness.own_process()) for name in contenders}
        details: dict[str, dict[str, Any]] = {}
        for name, pool in pools.items():
            print(f"starting {name}", file=sys.stderr)
            losses, seconds = pool.submit(_start, *contenders[name]).result()
            details[name] = {"losses": losses, "first_step_seconds": seconds}
            wanted, tolerance = (
                next(iter(details.values()))["losses"],
                1e-3 if dtype == "float32" else 2e-2,
            )
            np.testing.assert_allclose(losses, wanted, rtol=0, atol=tolerance, err_msg=name)

        peaks: list[float] = []
        calls: dict[str, Callable[[], Any]] = {
            name: lambda pool=pool: pool.submit(_step).result()  # type: ignore[misc]
            for name, pool in pools.items()
        }
        calls["peak"] = lambda: peaks.append(native.multiply_add_peak(bfloat16=dtype == "bfloat16"))
        timings = alternate(calls, rounds)
        del timings["peak"]
        for name, pool in pools.items() if sys.platform == "linux" else ():
            details[name]["peak_bytes"] = pool.submit(harness.status_bytes, "VmHWM").result()
    return Race(timings, float(np.median(peaks)), details)
