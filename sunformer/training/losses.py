"""A task's loss on a mesh: each device's share of the mean over the global batch."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from sunformer.batch import AnyBatch, Batch, row_keys
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.parallel import axes
from sunformer.parallel.axes import SEQUENCE
from sunformer.precision.observers import Observers
from sunformer.tasks.base import Loss, LossContext, Task
from sunformer.tasks.evaluation import score_batch
from sunformer.tasks.objective import checked_loss
from sunformer.tasks.registry import task_of
from sunformer.training.frozen_models import FrozenModel
from sunformer.training.model_def import ModelDef
from sunformer.training.state import StateSharding, TrainState
from sunformer.trees import Params, Tree

Metrics = dict[str, Tree]


class Models(NamedTuple):
    trained: nnx.Module
    frozen: dict[str, nnx.Module]  # the task's other models, by name


@dataclasses.dataclass(frozen=True)
class TaskLoss:
    """A task bound to its models and mesh. Its methods run in the step, on one device's rows."""

    task: Task
    model_def: ModelDef
    sharding: StateSharding
    frozen_models: Mapping[str, FrozenModel]

    def models(self, params: Params, state: TrainState, batch: AnyBatch | None) -> Models:
        """Builds the models from this device's weights. Only training gives a batch."""
        exchange = self.sharding.optimizer.exchange
        trained = self.model_def.on_device(self.sharding, exchange, params, state.frozen, batch)
        frozen = {
            name: x.model_def.on_device(x.sharding, exchange, {}, state.frozen_models[name])
            for name, x in self.frozen_models.items()
        }
        return Models(trained, frozen)

    def count(self, models: Models, batch: AnyBatch) -> jax.Array:
        """Counts the loss's weight, and the real tokens of an encoder's rows and of the model's."""
        context = LossContext(True, row_keys(batch), {}, models.frozen)
        weight = self.task.weight(models.trained, batch, context)
        tokens = batch.real_tokens() if isinstance(batch, Batch) else (0, 0)
        return jnp.array([weight, *tokens], jnp.float32)

    def mean(
        self,
        models: Models,
        batch: AnyBatch,
        counts: jax.Array,
        scales: Observers,
        observers: Observers = None,
        micro_batches: int = 1,
    ) -> tuple[jax.Array, Metrics]:
        """Returns these rows' share of what is minimised, and of each logged mean.

        `counts` are those of the whole step. `observers` watch the matmuls of a user's model.
        """
        counts = jnp.where(counts > 0, counts, 1)

        def of_model(model: nnx.Module) -> Loss:
            own = models._replace(trained=model)
            return _loss(self.task, own, batch, scales, counts[1:], micro_batches)

        loss = self.model_def.run(of_model, models.trained, observers)
        metrics = {name: x / counts[0] for name, x in {"loss": loss.total, **loss.metrics}.items()}
        minimised = metrics["loss"] / self.task.loss_unit(self.model_def.architecture)
        if loss.auxiliary:
            minimised += loss.auxiliary.loss
            metrics |= loss.auxiliary.metrics
        # Every device of the sequence axis has computed the whole of these.
        return jax.tree.map(lambda x: x / axes.size(SEQUENCE), (minimised, metrics))

    def score(self, models: Models, batch: AnyBatch) -> Tree:
        """Returns what validation needs of a whole batch."""
        return self.model_def.run(
            lambda model: score_batch(self.task, model, batch, models.frozen), models.trained
        )


def _loss(
    task: Task,
    models: Models,
    batch: AnyBatch,
    scales: Observers,
    token_counts: jax.Array,
    micro_batches: int = 1,
) -> Loss:
    context = LossContext(
        True, row_keys(batch), scales or {}, models.frozen, token_counts, micro_batches
    )
    loss = task.loss(models.trained, batch, context)
    return checked_loss(loss, models.trained, context) if task.is_custom else loss


def summed_loss(model: Tree, batch: Batch, scales: Observers = None) -> jax.Array:
    """Returns the training loss of the model's own task, summed over a batch, off any mesh."""
    a: Architecture = model.architecture
    task = task_of(a)
    if task.models:
        raise UserError(f"this needs a task with one model, and {task.name} has others too")
    loss = _loss(task, Models(model, {}), batch, scales, jnp.array(batch.real_tokens()))
    return jnp.asarray(loss.total) / task.loss_unit(a)
