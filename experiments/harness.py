"""What the experiments share: models to time, tables, and results that say where they came from."""

import functools
import importlib.metadata
import importlib.util
import math
import multiprocessing
import operator
import platform
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, logging
from flax import nnx

from sunformer.config.fields import Config
from sunformer.config.files import load_config
from sunformer.data.batches import Batch, Windows
from sunformer.data.dataset import Dataset
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.models.families import from_scratch
from sunformer.models.transformer import Transformer
from sunformer.perf.allocator import keep_freed_memory
from sunformer.perf.machine import core_count, processor_name
from sunformer.perf.timing import Timing
from sunformer.store.workdir import write_json
from sunformer.training.efficiency import step_flops
from sunformer.training.loop import Loop
from sunformer.training.step import Trainer
from sunformer.trees import by_name

HAS_TORCH = importlib.util.find_spec("torch") is not None

# The 6-layer model of the throughput figures, at 4,096 tokens a step.
SIX_LAYERS = {"model.layers": 6, "model.width": 384, "model.heads": 6, "model.vocab_size": 8192}
SIX_LAYERS |= {"model.seq_len": 256, "train.batch_size": 16}
Part = tuple[list[str], Any]  # tables, and raw results


def timing_config(*changes: dict[str, Any]) -> Config:
    """The shakespeare_char recipe at a constant rate, with `changes`. It needs no text."""
    settings = {"model.vocab_size": 65, "optimizer.warmup_steps": 0, "optimizer.final_fraction": 1}
    return load_config("shakespeare_char", functools.reduce(operator.or_, changes, settings))


def random_tokens(config: Config) -> Windows:
    tokens = np.random.default_rng(0).integers(config.model.vocab_size or 1, size=100_000)
    return Windows(tokens, config.train.batch_size, config.model.seq_len)


def first_batch(config: Config) -> Batch:
    return random_tokens(config).draw(config.train.seed, 0)


def flops_of(config: Config) -> float:
    return step_flops(from_scratch(config.model), random_tokens(config).work)


def initial_weights(config: Config) -> dict[str, np.ndarray]:
    model = Transformer(from_scratch(config.model), rngs=nnx.Rngs(config.train.seed))
    return {name: np.array(x) for name, x in by_name(nnx.state(model)).items()}


def stepper(trainer: Trainer) -> Callable[[], float]:
    """A function that trains on the first batch once more, and returns the loss."""
    tokens = random_tokens(trainer.config)
    loop = Loop(trainer, Dataset(ByteTokenizer(), tokens, tokens), trainer.init())
    inputs = trainer.step_inputs(tokens, 0)

    def step() -> float:
        loop.state, metrics = jax.block_until_ready(loop.compiled()(loop.state, *inputs))
        return float(metrics["loss"])

    return step


def own_process() -> ProcessPoolExecutor:
    """A fresh process, set up as `sunformer train` is. Its heap and its threads are its own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_freed_memory)


def status_bytes(field: str, process: int | str = "self") -> float:
    """VmRSS is resident memory, and VmHWM its high-water mark. NaN off Linux, or after an exit."""
    try:
        status = Path(f"/proc/{process}/status").read_text()
        return 1024 * int(status.split(f"{field}:")[1].split()[0])
    except (OSError, IndexError):
        return math.nan


def run_parts(
    names: Sequence[str], stem: Path, *known: Callable[[], Part], **named: Callable[[], Part]
) -> None:
    """Runs the parts that were asked for, and publishes after each."""
    parts = {part.__name__: part for part in known} | named
    if unknown := set(names) - parts.keys():
        raise app.UsageError(f"--parts has {unknown}; choose from {', '.join(parts)}")
    logging.set_verbosity(logging.WARNING)
    stem.parent.mkdir(parents=True, exist_ok=True)
    sections, raw = [f"Measured on {environment()}.\n"], {}
    print(sections[0])
    for name in names:
        tables, raw[name] = parts[name]()
        print("\n".join(tables), flush=True)
        sections += tables
        stem.with_suffix(".md").write_text("\n".join(sections), encoding="utf-8")
        write_json(stem.with_suffix(".json"), {"environment": environment(), "results": raw})


def raw(timings: Mapping[str, Timing]) -> dict[str, list[float]]:
    return {name: timing.rounds for name, timing in timings.items()}


def environment() -> str:
    names = ("jax", "flax", "optax", *(["torch"] if HAS_TORCH else []))
    versions = (f"{name} {importlib.metadata.version(name)}" for name in names)
    device = "" if jax.default_backend() == "cpu" else f"{jax.local_devices()[0].device_kind}, "
    return (
        f"{device}{processor_name()}, {core_count()} cores, Python {platform.python_version()}, "
        + ", ".join(versions)
    )


def table(title: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """Markdown, with the union of the rows' keys as columns."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in cells)
