"""GPT-2's step on records: packed into rows, and with a row each that is padded to the longest."""

import itertools

import numpy as np

from experiments import workloads
from experiments.findings import Finding, raw, table
from experiments.gpu.steps import GPT2, Steps, config_of, on_one_batch, race, torch_steps
from experiments.lab import HAS_TORCH
from sunformer.batch import Batch, Packing
from sunformer.training.trainer import make_trainer

_IGNORED = -100  # PyTorch's target for padding


def record_lengths(count: int, median: int, longest: int) -> np.ndarray:
    """Draws log-normal lengths, with a spread of 0.8."""
    return (
        np.random.default_rng(0).lognormal(np.log(median), 0.8, count).clip(4, longest).astype(int)
    )


def packed(lengths: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Packs records by first fit. Returns each token's record, from 1 on, and its position."""
    records, places = np.zeros((2, len(lengths), length), np.int32)
    used = np.zeros(len(lengths), int)
    for number, size in enumerate(lengths, start=1):
        row = np.argmax(used + size <= length)
        own = row, slice(used[row], used[row] + size)
        records[own], places[own], used[row] = number, np.arange(size), used[row] + size
    return records[used > 0], places[used > 0]


def finetuning(toy: bool) -> Finding:
    config = config_of(GPT2, toy)
    count, median, length = (6, 8, 32) if toy else (64, 128, 512)
    lengths, weights = record_lengths(count, median, length), workloads.initial_weights(config)
    shape = 2, count, lengths.max()
    inputs, targets = np.random.default_rng(1).integers(256, size=shape, dtype=np.int32)
    is_real = np.arange(lengths.max())[None] < lengths[:, None]
    records, places = packed(lengths, length)

    def ours(inputs: np.ndarray, targets: np.ndarray, real: np.ndarray, packing: Packing) -> Steps:
        trainer = make_trainer(config, shape=(len(inputs), inputs.shape[1]))
        keys = np.zeros((len(inputs), 2), np.uint32)
        batch = Batch(inputs, targets, real.astype(np.float32), keys, packing)
        return on_one_batch(trainer, trainer.step, trainer.init(weights), batch)

    at = records - 1, places
    contenders = {
        "ours, packed": ours(inputs[at], targets[at], records > 0, Packing(records)),
        "ours, padded": ours(inputs, targets, is_real, Packing()),
    }
    if HAS_TORCH:
        batches = itertools.repeat((inputs, np.where(is_real, targets, _IGNORED)))
        contenders["PyTorch, padded"] = torch_steps(config, batches, weights, compiled=not toy)
    losses = {name: steps(3) for name, steps in contenders.items()}
    for each in losses.values():
        np.testing.assert_allclose(each, losses["ours, padded"], rtol=0, atol=0.05)

    timings = race(contenders, turn=10)
    rows = [
        {
            "contender": name,
            "ms": x,
            "packed over it": f"{timings['ours, packed'].speedup_over(x):.2f}×",
        }
        for name, x in timings.items()
    ]
    about = f"{count} records of {lengths.mean():.0f} tokens, up to {lengths.max()}"
    return table(f"GPT-2 124M on {about}", rows, {"timings": raw(timings), "first_losses": losses})
