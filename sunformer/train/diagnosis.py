"""Stops a run whose steps are all being skipped, and finds the layer at fault."""

import functools
import math

import jax
import numpy as np

from sunformer.data.dataset import Batch, random_windows
from sunformer.errors import UserError
from sunformer.precision.calibration import explain_forward_fault, measure_ranges
from sunformer.precision.probes import Probes
from sunformer.train.step import Metrics, Trainer, summed_loss
from sunformer.trees import Tree

MOST_SKIPPED = 25  # in a row: more than a scale needs to come down from any start


def check_progress(
    trainer: Trainer, params: Tree, tokens: np.ndarray, step: int, metrics: Metrics
) -> None:
    skipped, forward = int(metrics["scaling"].skipped_in_a_row), not math.isfinite(metrics["loss"])
    at_the_end = forward and step == trainer.config.train.steps and skipped >= step / 2
    if skipped < MOST_SKIPPED and not at_the_end:
        return
    cause = trainer.scaling.explain(metrics["scaling"])
    if forward:
        cause = _forward_fault(trainer, params, tokens, step) or cause
    elif trainer.scaling.mode == "none":
        cause = f"{cause}; try precision.loss_scale=auto, or a lower learning rate"
    raise UserError(f"stopped at step {step}, after {skipped} skipped steps in a row: {cause}")


def _forward_fault(trainer: Trainer, params: Tree, tokens: np.ndarray, step: int) -> str | None:
    """Runs the step's examples again, one at a time, with a gauge on every layer."""
    train, seq_len = trainer.config.train, trainer.config.model.seq_len
    draw = functools.partial(
        random_windows, tokens, train.batch_size, seq_len, train.seed, step - 1
    )
    batches = (draw(range(row, row + 1)) for row in range(train.batch_size))

    def loss(params: Tree, batch: Batch, scales: Probes) -> jax.Array:
        return summed_loss(trainer.model(params), batch, scales, training=True)

    ranges = measure_ranges(loss, jax.device_get(params), batches, trainer.formats)
    return explain_forward_fault(ranges, trainer.formats)
