"""Stops a run that has diverged or skips all its steps, and finds the layer at fault."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from sunformer.batch import Batch
from sunformer.data.batches import Split
from sunformer.errors import UserError
from sunformer.parallel.timestamps import Phase, note
from sunformer.precision.calibration import explain_forward_fault, measure_ranges
from sunformer.precision.observers import Observers
from sunformer.training.losses import Metrics, summed_loss
from sunformer.training.state import TrainState
from sunformer.training.trainer import Trainer
from sunformer.trees import Tree

MOST_SKIPPED = 25  # in a row: more than a scale needs to come down from any start


def check_progress(
    trainer: Trainer,
    state: TrainState,
    split: Split,
    step: int,
    metrics: Metrics,
    by_group: np.ndarray | None = None,
) -> None:
    """Raises a `UserError` with the likely cause if too many steps in a row were skipped.

    With local steps, `by_group` has those counts as all groups know them, so all raise at once.
    """
    skipped = int(metrics["scaling"].skipped_in_a_row if by_group is None else by_group.max())
    forward_failed = not math.isfinite(metrics["loss"])
    is_scaled = trainer.optimizer.scaling.mode != "none"
    may_recover = is_scaled and not (forward_failed and by_group is None)  # as its scales come down
    at_the_end = not may_recover and step == trainer.config.train.steps and skipped >= step / 2
    if skipped < MOST_SKIPPED and not at_the_end:
        return
    cause = trainer.optimizer.scaling.explain(metrics["scaling"])
    if cause is None and by_group is not None:
        cause = (
            f"group {by_group.argmax()}'s loss or gradients are not finite; lower the learning rate"
        )
    elif forward_failed and trainer.is_ours:
        cause = _forward_fault(trainer, state, split, step) or cause
    elif not forward_failed and not is_scaled:
        cause = f"{cause}; try precision.loss_scale=auto, or a lower learning rate"
    raise UserError(f"stopped at step {step}, after {skipped} skipped steps in a row: {cause}")


def check_outcome(trainer: Trainer, losses: Sequence[float], val_loss: float) -> None:
    """Raises if a finished run diverged. `losses` are of its first and last steps, if known.

    A model that overfits also validates far worse than a guess, but its training loss has fallen
    or is low.
    """
    a = trainer.model_def.architecture
    guess = trainer.task.chance_loss(a) if a and trainer.is_ours else math.inf
    first, last = losses or (math.inf, 0)
    if math.isfinite(val_loss) and (
        last < max(first, guess / 2) or val_loss < 2 * max(first, guess) + 1
    ):
        return
    training = f"the training loss went from {first:.3g} to {last:.3g}, and " if losses else ""
    raise UserError(
        f"the run diverged: {training}the validation loss is {val_loss:.3g}; "
        "lower optimizer.learning_rate, and use a new workdir"
    )


def _forward_fault(trainer: Trainer, state: TrainState, split: Split, step: int) -> str | None:
    """Finds the layer that overflows, by rerunning the step's examples with range observers."""
    note(Phase.EVALUATING)
    seed = trainer.config.train.seed
    batches = (split.get_batch(seed, step - 1, range(row, row + 1)) for row in range(split.rows))

    params, frozen = map(trainer.sharding.unshard_weights, (state.params, state.frozen))

    def loss(params: Tree, batch: Batch, scales: Observers) -> jax.Array:
        return summed_loss(trainer.model_def.model(params, frozen), batch, scales)

    ranges = measure_ranges(loss, params, batches, trainer.model_def.formats)
    return explain_forward_fault(ranges, trainer.model_def.formats)
