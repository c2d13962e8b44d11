"""A task from a loss function alone, which is what `objective=` gives."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import optax
from flax import nnx

from sunformer.batch import AnyBatch, Batch, Examples
from sunformer.data.batches import Split
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture
from sunformer.models.transformer import Transformer
from sunformer.tasks.base import Loss, LossContext, Task
from sunformer.tasks.language import with_perplexity
from sunformer.trees import Tree, by_name

LossFunction = Callable[[nnx.Module, Tree, LossContext], Loss]
_CONSTANT = nnx.Not(nnx.Any(nnx.Param, nnx.RngState, nnx.Intermediate))


@dataclasses.dataclass(frozen=True)
class Objective(Task):
    """Its batches are the config's task's, or the user's arrays."""

    function: LossFunction
    name = "own_objective"

    def loss(self, model: nnx.Module, batch: AnyBatch, context: LossContext) -> Loss:
        before = by_name(nnx.state(model, _CONSTANT))
        loss = self.function(model, batch.arrays if isinstance(batch, Examples) else batch, context)
        after = by_name(nnx.state(model, _CONSTANT))
        if changed := [name for name, x in before.items() if after.get(name) is not x]:
            raise UserError(
                f"the model changes {changed[0]} as it runs, but a step keeps only its parameters"
            )
        return checked_loss(loss, model, context)


class NextTokenObjective(Objective):
    """The task of a user's model that has no objective, whose loss is `next_token_loss`."""

    name = "own_objective"

    def metrics(self, scores: list[Tree], split: Split, a: Architecture | None) -> JsonObject:
        return with_perplexity(super().metrics(scores, split, a))


# What a step's record has besides a task's metrics.
_LOGGED = (
    *("loss", "mean_loss", "step", "stop", "seconds", "grad_norm", "learning_rate"),
    *("skipped_steps", "scaling", "scale", "overflows", "flushed", "tokens_seen"),
)


def is_reserved(metric: str) -> bool:
    """Returns whether the log keeps that name for itself."""
    return metric in _LOGGED or metric.startswith("val_")


def checked_loss(loss: Loss, model: nnx.Module, context: LossContext) -> Loss:
    """Refuses a user's loss that the step could not sum or log, and returns it in float32."""
    if not isinstance(loss, Loss):
        raise UserError(
            "the objective must return sunformer.Loss(total, weight), with a sum and the "
            f"number of its terms; got {type(loss).__name__}"
        )
    if taken := list(filter(is_reserved, loss.metrics)):
        raise UserError(f"the log has its own {taken[0]!r}; rename the objective's metric")
    has_experts = isinstance(model, Transformer) and model.architecture.experts > 0
    for name, x in {"total": loss.total, "weight": loss.weight, **loss.metrics}.items():
        if not (hasattr(x, "dtype") or isinstance(x, int | float)):
            raise UserError(f"the objective's {name} is a {type(x).__name__}, and not a number")
        if jnp.ndim(x) and not (has_experts and name == "load"):
            raise UserError(f"the objective's {name} has shape {jnp.shape(x)}; sum it")
    layer_metrics = {*loss.metrics, *(loss.auxiliary.metrics if loss.auxiliary else ())}
    if has_experts and context.training and "router_loss" not in layer_metrics:
        raise UserError(
            "without their router's loss, a few experts would get all the tokens; call "
            "model.forward(batch.inputs, **context.model_options(batch)), and return its second "
            "result as Loss(..., auxiliary=)"
        )
    metrics = {name: jnp.asarray(x, jnp.float32) for name, x in loss.metrics.items()}
    total, weight = (jnp.asarray(x, jnp.float32) for x in (loss.total, loss.weight))
    return Loss(total, weight, metrics, loss.auxiliary)


def next_token_loss(vocab_size: int) -> LossFunction:
    """Returns the causal loss of a user's model that gives logits (B, T, V) for tokens (B, T)."""

    def objective(model: Tree, batch: Batch, _: LossContext) -> Loss:
        logits = model(batch.inputs)
        shape = batch.inputs.shape
        if jnp.shape(logits)[:-1] != shape or logits.shape[-1] < vocab_size:
            raise UserError(
                f"from tokens {shape}, the model gave {jnp.shape(logits)} and not logits "
                f"{(*shape, vocab_size)}; change it, or give an objective"
            )
        wide = logits.astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(wide, batch.targets)
        return Loss((losses * batch.weights).sum(), batch.weights.sum())

    return objective
