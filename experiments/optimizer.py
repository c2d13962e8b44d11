"""Time, memory and bytes of each collective, in one process and in several, beside PyTorch.

python -m experiments.optimizer [--parts=simulated,processes,compiling]

Devices that share a core show correctness and memory, and no speed-up.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np
from absl import app, flags
from jax.experimental import multihost_utils

from experiments import workloads
from experiments.cluster.jobs import run_for_results, scratch
from experiments.findings import Finding, Row, raw, table
from experiments.lab import HAS_TORCH, run_parts
from experiments.network.contenders import torch_step
from experiments.traffic import compiled_optimizer
from experiments.workloads import Settings, timing_config
from sunformer.checkpoints.workdir import Record
from sunformer.cluster.launcher import Local
from sunformer.parallel import processes as cluster
from sunformer.perf.allocator import keep_freed_memory, restart_with_huge_pages
from sunformer.perf.machine import core_count
from sunformer.perf.timing import Timing, alternate
from sunformer.training.trainer import Trainer, make_trainer
from sunformer.tuning.candidates import optimizer_call

PARTS = flags.DEFINE_list("parts", "simulated,processes,compiling", "which tables to make")
DEVICES = flags.DEFINE_list("devices", "2,8", "counts to simulate")
PROCESSES = flags.DEFINE_integer("processes", 2, "to launch")
MODELS = flags.DEFINE_list("models", "0.8M,14M", "by their parameters; or toy")
ROUNDS = flags.DEFINE_integer("rounds", 7, "turns per contender")
OUT = flags.DEFINE_string("out", "results/optimizer", "stem of the report's files")
_SHARED = flags.DEFINE_string("shared", None, "set by this script, for the processes it launches")

SIZES: dict[str, Settings] = {
    "toy": {"model.layers": 1, "model.width": 16},
    "0.8M": {},
    "14M": workloads.SIX_LAYERS,
}
COLLECTIVES = ("replicated", "xla", "ring")


def setups(model: str, devices: int) -> dict[str, Trainer]:
    mesh = {"mesh.data": devices}
    return {
        x: make_trainer(timing_config(SIZES[model], mesh, {"optimizer.collective": x}))
        for x in COLLECTIVES
    }


def compiled_sizes(trainer: Trainer) -> dict[str, float]:
    """One device's optimizer state and traffic, as the compiled program has them."""
    (weights, held, sent, *_), count = compiled_optimizer(trainer), trainer.sharding.mesh.size
    return {
        "state MB": round(held / 1e6, 2),
        "over 1/N": round(held / (2 * weights / count), 4),
        "sent MB": round(sent / 1e6, 2),
        "over the ring bound": round(sent / (2 * weights * (count - 1) / count), 4),
    }


def timed(timings: dict[str, Timing], name: str, what: str) -> Row:
    ratio = timings["ring"].speedup_over(timings[name])
    return {f"{what} ms": timings[name], f"{what}: ring over it": f"{ratio:.2f}×"}


def simulated() -> Finding:
    rows, results = [], {}
    for model in MODELS.value:
        for devices in map(int, DEVICES.value):
            each = setups(model, devices)
            timings = alternate({k: optimizer_call(x) for k, x in each.items()}, ROUNDS.value)
            sharing = " (sharing cores)" * (devices > core_count())
            case = {"model": model, "devices": f"{devices}{sharing}"}
            sizes = {name: compiled_sizes(trainer) for name, trainer in each.items()}
            rows += [
                case | {"collective": x} | timed(timings, x, "optimizer") | sizes[x] for x in each
            ]
            results[f"{model} on {devices}"] = {"seconds": raw(timings), "sizes": sizes}
    return table("The optimizer and its communication, in one process", rows, results)


def in_each_process(model: str) -> Record:
    each = setups(model, jax.process_count())
    sizes = {name: compiled_sizes(trainer) for name, trainer in each.items()}
    steps = {name: workloads.stepper(trainer) for name, trainer in each.items()}
    for step in steps.values():
        step()
    for name in ("eager", "compiled")[: HAS_TORCH * (1 if model == "toy" else 2)]:
        steps[f"PyTorch {name}"], state = torch_step(
            each["ring"].config, "ZeRO", name == "compiled"
        )
        sizes[f"PyTorch {name}"] = {"state MB": round(state / 1e6, 2)}
    losses = [multihost_utils.process_allgather(np.float32(x())).mean() for x in steps.values()]
    np.testing.assert_allclose(losses, losses[0], rtol=0, atol=1e-3)

    # Processes must make the same calls, so a turn is a fixed number of them.
    def timings(calls: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
        turns = {k: lambda call=call: [call() for _ in range(repeats)] for k, call in calls.items()}
        each_turn = alternate(turns, ROUNDS.value, turn_seconds=0)  # type: ignore[arg-type]
        return raw(workloads.per_call(each_turn, repeats))

    return {
        "sizes": sizes,
        "optimizer": timings({name: optimizer_call(x) for name, x in each.items()}, 5),
        "step": timings(steps, 1 if model == "14M" else 10),
    }


def worker(shared: Path) -> None:
    cluster.start(None)
    if HAS_TORCH:
        from third_party import torch_gpt

        torch_gpt.join(jax.process_index(), jax.process_count(), shared, core_count())
    results = {model: in_each_process(model) for model in MODELS.value}
    if cluster.is_rank_zero():
        (shared / "results.json").write_text(json.dumps(results))


def processes() -> Finding:
    with scratch() as shared:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--shared={shared}"]
        results = run_for_results(Local(PROCESSES.value), command, shared)
    rows = []
    for model, result in results.items():
        for name, sizes in result["sizes"].items():
            row = {"model": model, "contender": name}
            for what in ("step", "optimizer"):
                timings = {k: Timing(rounds) for k, rounds in result[what].items()}
                row |= timed(timings, name, what) if name in timings else {}
            rows.append(row | {k: sizes[k] for k in ("state MB", "sent MB") if k in sizes})
    return table(f"A training step in {PROCESSES.value} processes, on Gloo", rows, results)


def compiling() -> Finding:
    rows = []
    for layers in (1,) if MODELS.value == ["toy"] else (4, 16):
        for devices in map(int, DEVICES.value):
            row: dict[str, float] = {"layers": layers, "devices": devices}
            for name in ("replicated", "ring"):
                changes = {
                    "model.layers": layers,
                    "mesh.data": devices,
                    "optimizer.collective": name,
                }
                trainer = make_trainer(timing_config(changes))
                inputs = (
                    trainer.init(),
                    *trainer.inputs(workloads.random_tokens(trainer.config), 0),
                )
                jax.clear_caches()
                start = time.perf_counter()
                trainer.step.lower(*inputs).compile()
                row[name] = round(time.perf_counter() - start, 1)
            rows.append(row)
    return table("Seconds to trace and compile the training step", rows, rows)


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    keep_freed_memory()
    if _SHARED.value:
        return worker(Path(_SHARED.value))
    cluster.start(max(map(int, DEVICES.value)))
    return run_parts(PARTS.value, OUT.value, simulated, processes, compiling)


if __name__ == "__main__":
    app.run(main)
