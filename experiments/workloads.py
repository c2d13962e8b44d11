"""Models and batches to time, which need no text, and the timing of their steps."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from sunformer.batch import Batch
from sunformer.config.fields import Config
from sunformer.config.files import load_config
from sunformer.data.batches import Windows
from sunformer.data.dataset import Dataset
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.models.families import from_scratch
from sunformer.models.transformer import Transformer
from sunformer.perf.timing import Timing, alternate
from sunformer.training.efficiency import step_flops
from sunformer.training.loop import Loop
from sunformer.training.trainer import Trainer
from sunformer.trees import by_name

Settings = dict[str, Any]  # changes to a preset, by dotted name
Weights = dict[str, np.ndarray]  # by path

# The 6-layer model of the throughput figures, at 4,096 tokens a step.
SIX_LAYERS = {"model.layers": 6, "model.width": 384, "model.heads": 6, "model.vocab_size": 8192}
SIX_LAYERS |= {"model.seq_len": 256, "train.batch_size": 16}


def timing_config(*changes: Settings) -> Config:
    """Returns the shakespeare_char recipe at a constant rate, with `changes`. It needs no text."""
    settings: Settings = {
        "model.vocab_size": 65,
        "optimizer.warmup_steps": 0,
        "optimizer.final_fraction": 1,
    }
    settings |= {"boost": "O1"}
    return load_config("shakespeare_char", functools.reduce(operator.or_, changes, settings))


def random_tokens(config: Config) -> Windows:
    tokens = np.random.default_rng(0).integers(config.model.vocab_size or 1, size=100_000)
    return Windows(tokens, config.train.batch_size, config.model.seq_len)


def first_batch(config: Config) -> Batch:
    return random_tokens(config).get_batch(config.train.seed, 0)


def flops_of(config: Config) -> float:
    return step_flops(from_scratch(config.model), random_tokens(config).work)


def initial_weights(config: Config) -> Weights:
    model = Transformer(from_scratch(config.model), rngs=nnx.Rngs(config.train.seed))
    return {name: np.array(x) for name, x in by_name(nnx.state(model)).items()}


def random_loop(trainer: Trainer, weights: Weights | None = None) -> Loop:
    """Returns a training loop on random tokens, from those weights or from fresh ones."""
    tokens = random_tokens(trainer.config)
    return Loop(trainer, Dataset(ByteTokenizer(), tokens, tokens), trainer.init(weights))


def stepper(trainer: Trainer) -> Callable[[], float]:
    """Returns a function that trains on the first batch once more, and gives the loss."""
    return loop_stepper(random_loop(trainer))


def loop_stepper(loop: Loop) -> Callable[[], float]:
    """The same, for a loop that is set up already."""
    inputs = loop.trainer.inputs(loop.dataset.train, 0)

    def step() -> float:
        loop.state, metrics = jax.block_until_ready(loop.compiled()(loop.state, *inputs))
        return float(metrics["loss"])

    return step


def time_steps(
    trainers: Mapping[str, Trainer], rounds: int, turn_seconds: float = 0.2
) -> dict[str, Timing]:
    """Times each trainer's step in turns, after one that compiles it."""
    steps = {name: stepper(trainer) for name, trainer in trainers.items()}
    for step in steps.values():
        step()
    return alternate(steps, rounds, turn_seconds=turn_seconds)


def per_call(timings: Mapping[str, Timing], calls: int) -> dict[str, Timing]:
    """Returns the timings of one call, from those of turns that each made so many."""
    return {name: Timing([x / calls for x in each.rounds]) for name, each in timings.items()}
