"""Objectives: from a model and a batch to a summed loss, its weight and its metrics."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import ArrayLike

from sunformer.batch import AnyBatch, Batch, Examples, Rows, row_keys
from sunformer.data.batches import Split
from sunformer.data.images import ImageSplit
from sunformer.data.packing import Packed
from sunformer.errors import UserError
from sunformer.models.transformer import Transformer
from sunformer.parallel import axes
from sunformer.parallel.axes import BATCH, SEQUENCE, TOKENS
from sunformer.precision.observers import Observer, Observers
from sunformer.training.metrics import label_scores
from sunformer.trees import Tree, by_name

Metrics = dict[str, Tree]
_CONSTANT = nnx.Not(nnx.Any(nnx.Param, nnx.RngState, nnx.Intermediate))
# What a step's record has besides the objective's metrics.
_TAKEN = (
    *("loss", "mean_loss", "step", "stop", "seconds", "grad_norm", "learning_rate"),
    *("skipped_steps", "scaling", "scale", "overflows", "flushed"),
)


class Loss(NamedTuple):
    """What an objective returns. Training minimises `total / weight` over the global batch.

    Attributes:
      total: a scalar, summed over the examples or tokens that the objective was given.
      weight: how many those are.
      metrics: more sums, which are divided by the same weight and logged.
    """

    total: ArrayLike
    weight: ArrayLike
    metrics: Mapping[str, ArrayLike] = {}


class LossContext(NamedTuple):
    """An objective's third argument.

    Attributes:
      keys: (B,) random keys, one for each row. They depend on the seed and the step alone.
      scales: each marked branch's loss scale, if there are any. Read it with `get`.
    """

    training: bool
    keys: jax.Array
    scales: Mapping[str, Observer]

    def gather(self, x: jax.Array) -> jax.Array:
        """Every device's rows of x, in the batch's order. Gradients go back to their own."""
        return jax.lax.all_gather(x, BATCH, tiled=True)


LossFunction = Callable[[nnx.Module, Tree, LossContext], Loss]


class Objective(Protocol):
    """What the step asks of a task. Each method sees one device's rows."""

    def count(self, model: Tree, batch: Tree) -> jax.Array:
        """A vector of what the sums are over, with the loss's weight first."""

    def __call__(
        self, model: Tree, batch: Tree, counts: jax.Array, scales: Observers
    ) -> tuple[jax.Array, Metrics]:
        """These rows' share of what is minimised, and of each mean. `counts` are the step's."""

    def score(self, model: Tree, batch: Tree) -> Tree:
        """For validation: what it needs of the whole batch, alike on every device."""

    def summary(self, scores: list[Tree], split: Split) -> Metrics:
        """From the scores of a sweep, on the host: the metrics, with `loss` among them."""


def _totals(sums: Metrics, weight: jax.Array) -> Tree:
    return axes.psum(sums, TOKENS), axes.psum(weight, BATCH)


def _means(totals: list[Tree]) -> Metrics:
    sums, weight = jax.tree.map(lambda *x: np.sum(x, dtype=float), *totals)
    return {name: float(x / weight) if weight else np.nan for name, x in sums.items()}


class Tokens:
    """Of our models that predict tokens. A batch says which, and where."""

    def count(self, model: Transformer, batch: Batch) -> jax.Array:
        return jnp.array([batch.weights.sum(), *batch.real_tokens()])

    def __call__(
        self, model: Transformer, batch: Batch, counts: jax.Array, scales: Observers
    ) -> tuple[jax.Array, Metrics]:
        keys = row_keys(batch)
        total, auxiliary = model.losses(*_arrays(batch), keys, batch.packing, scales, counts[1:])
        mean = total / counts[0]
        return _unit_free(model, mean) + auxiliary.loss, {"loss": mean} | auxiliary.metrics

    def score(self, model: Transformer, batch: Batch) -> Tree:
        loss = model.loss(*_arrays(batch), None, batch.packing)
        return _totals({"loss": loss}, jnp.sum(batch.weights))

    def summary(self, scores: list[Tree], split: Split) -> Metrics:
        return _means(scores)


@dataclasses.dataclass(frozen=True)
class Labels(Tokens):
    """Of our models with labels. Their metrics are no sums, so validation keeps every logit."""

    labels: tuple[str, ...]

    def score(self, model: Transformer, batch: Batch) -> Tree:
        logits = axes.psum(model.local_logits(_arrays(batch)[0], batch.packing), (SEQUENCE,))
        return jax.lax.all_gather((logits, is_read(batch)), BATCH, tiled=True)

    def summary(self, scores: list[Tree], split: Split) -> Metrics:
        logits = np.concatenate([found[real] for found, real in scores])
        if isinstance(split, ImageSplit):
            each = np.arange(len(logits))
            return label_scores("classification", logits, split.labels, self.labels, each)
        assert isinstance(split, Packed)
        groups = split.text_keys if split.task == "ranking" else split.owners
        return label_scores(split.task, logits, split.labels, self.labels, groups)


def is_read(batch: Batch) -> Rows:
    """(B, P): which of a batch's places are no padding."""
    return (batch.weights if batch.weights.ndim == 2 else batch.weights[..., 0]) > 0


def _arrays(batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array]:
    chex.assert_equal_shape([batch.targets, batch.weights])
    return jnp.asarray(batch.inputs), jnp.asarray(batch.targets), jnp.asarray(batch.weights)


def summed_loss(model: Transformer, batch: Batch, scales: Observers = None) -> jax.Array:
    """The loss of a whole batch as training computes it, in float32."""
    keys, counts = row_keys(batch), jnp.array(batch.real_tokens())
    total, _ = model.losses(*_arrays(batch), keys, batch.packing, scales, counts)
    return _unit_free(model, total)


def _unit_free(model: Transformer, loss: jax.Array) -> jax.Array:
    """Divides a squared error by the targets' variance, so gradients are alike in any units."""
    return loss / model.architecture.score_std**2


@dataclasses.dataclass(frozen=True)
class FromFunction:
    """A user's objective."""

    function: LossFunction

    def count(self, model: nnx.Module, batch: AnyBatch) -> jax.Array:
        # The compiler drops all that the weight does not need, which is usually the whole model.
        return self._sums(model, batch, None, training=True)[1][None]

    def __call__(
        self, model: nnx.Module, batch: AnyBatch, counts: jax.Array, scales: Observers
    ) -> tuple[jax.Array, Metrics]:
        sums, _ = self._sums(model, batch, scales, training=True)
        means = {name: x / counts[0] for name, x in sums.items()}
        return means["loss"], means

    def score(self, model: nnx.Module, batch: AnyBatch) -> Tree:
        repeats = batch.repeats[0] if isinstance(batch, Examples) else 1
        sums = self._sums(model, batch, None, training=False)
        return _totals(*jax.tree.map(lambda x: x / repeats, sums))

    def summary(self, scores: list[Tree], split: Split) -> Metrics:
        return _means(scores)

    def _sums(
        self, model: nnx.Module, batch: AnyBatch, scales: Observers, *, training: bool
    ) -> tuple[Metrics, jax.Array]:
        context = LossContext(training, row_keys(batch), scales or {})
        before = by_name(nnx.state(model, _CONSTANT))
        loss = self.function(model, batch.arrays if isinstance(batch, Examples) else batch, context)
        after = by_name(nnx.state(model, _CONSTANT))
        if changed := [name for name, x in before.items() if after.get(name) is not x]:
            raise UserError(
                f"the model changes {changed[0]} as it runs, but a step keeps only its parameters"
            )
        if not isinstance(loss, Loss):
            raise UserError(
                "the objective must return sunformer.Loss(total, weight), with a sum and the "
                f"number of its terms; got {type(loss).__name__}"
            )
        if taken := [name for name in loss.metrics if name in _TAKEN or name.startswith("val_")]:
            raise UserError(f"the log has its own {taken[0]!r}; rename the objective's metric")
        parts = {"total": loss.total, "weight": loss.weight}, loss.metrics
        for name, x in (*parts[0].items(), *parts[1].items()):
            if not (hasattr(x, "dtype") or isinstance(x, int | float)):
                raise UserError(f"the objective's {name} is a {type(x).__name__}, and not a number")
            if jnp.ndim(x):
                raise UserError(f"the objective's {name} has shape {jnp.shape(x)}; sum it")
        wide, metrics = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), parts)
        return {"loss": wide["total"], **metrics}, wide["weight"]


def next_token(vocab_size: int) -> LossFunction:
    """For a user's model that takes tokens (B, T) and gives logits (B, T, V)."""

    def objective(model: Tree, batch: Batch, _: LossContext) -> Loss:
        logits, shape = model(batch.inputs), batch.inputs.shape
        if jnp.shape(logits)[:-1] != shape or logits.shape[-1] < vocab_size:
            raise UserError(
                f"from tokens {shape}, the model gave {jnp.shape(logits)} and not logits "
                f"{(*shape, vocab_size)}; change it, or give an objective"
            )
        wide = logits.astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(wide, batch.targets)
        return Loss((losses * batch.weights).sum(), batch.weights.sum())

    return objective
