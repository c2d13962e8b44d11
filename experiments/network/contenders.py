"""Data-parallel steps, as each of several processes takes them: ours and PyTorch's."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from experiments import workloads
from experiments.workloads import Settings
from sunformer.config.fields import Config

Step = Callable[[], float]
TOKENS_A_RANK = 128  # few, so that slow cores weigh against a link as fast ones would
_IN_TURN = {"optimizer.overlap": False}
OURS: dict[str, Settings] = {
    "auto": {},
    "defaults, int8": {"boost": "O2", "optimizer.transport": "int8"}
    | {"optimizer.weight_transport": "int8"},
    "replicated": {"optimizer.collective": "replicated"},
    "xla": {"optimizer.collective": "xla"} | _IN_TURN,
    "ring": {"optimizer.collective": "ring"} | _IN_TURN,
    "ring, overlapped": {"optimizer.collective": "ring", "optimizer.overlap": True},
    "two levels": {"optimizer.collective": "ring", "mesh.chips": 2} | _IN_TURN,
    "two levels, overlapped": {"optimizer.collective": "ring", "mesh.chips": 2}
    | {"optimizer.overlap": True},
}


def model(ranks: int, tokens: int = TOKENS_A_RANK, toy: bool = False) -> Settings:
    """Returns the settings of a GPT of 9.7M parameters, with so many tokens for each rank."""
    layers, width, heads = (1, 16, 1) if toy else (4, 448, 7)
    sizes = {"model.layers": layers, "model.width": width, "model.heads": heads}
    return sizes | {"train.batch_size": ranks * max(tokens // 64, 1)}


def torch_step(config: Config, parallel: str, compiled: bool = False) -> tuple[Step, int]:
    """A step on this process's rows, after one that creates the state, and that state's size."""
    from third_party import torch_gpt

    model = torch_gpt.GPT(**dataclasses.asdict(config.model))
    model.load(workloads.initial_weights(config))
    training = torch_gpt.Training(model, compiled=compiled, parallel=parallel)
    batch, count = workloads.first_batch(config)[:2], jax.process_count()
    step = functools.partial(
        training.step, *(np.split(x, count)[jax.process_index()] for x in batch)
    )
    step()
    return step, training.state_bytes()
