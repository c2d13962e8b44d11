"""Knowledge distillation (Hinton et al. 2015): a student learns a frozen teacher's outputs too."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sunformer.batch import AnyBatch, Batch
from sunformer.data.batches import Split
from sunformer.data.packing import Collator
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture
from sunformer.models.pooling import normalized
from sunformer.models.positions import example_edges
from sunformer.tasks.base import Loss, LossContext, Task
from sunformer.tasks.embedding import SCALE, Embedding
from sunformer.tasks.labelled import LabelTask
from sunformer.tasks.language import LanguageTask
from sunformer.tasks.regression import Regression
from sunformer.trees import Tree

Losses = tuple[Loss, jax.Array]  # the task's own, and the summed distance from the teacher
_SAME_TEXT = 0.9999  # the teacher's cosine, from which two texts count as one


class Distillation(Task):
    """Trains on a mean of another task's loss and the distance from the teacher's outputs.

    The teacher has the `share` of that mean. The data and the validation are the task's own.
    """

    name = "distillation"

    def __init__(self, task: Task, teacher: str, share: float, temperature: float) -> None:
        if task.is_custom or not isinstance(task, LanguageTask | LabelTask | Embedding):
            raise UserError(f"the task {task.name} takes no train.teacher; leave it unset")
        self.task = task
        self.couples_examples = task.couples_examples
        self.models = {"teacher": teacher}
        self.share = share
        self.temperature = temperature

    def loss(self, model: Tree, batch: Batch, context: LossContext) -> Loss:
        of_kind = self._of_labels if isinstance(self.task, LabelTask) else self._of_tokens
        if isinstance(self.task, Embedding):
            of_kind = self._of_vectors
        own, distance = of_kind(model, context.models["teacher"], batch, context)
        total = (1 - self.share) * own.total + self.share * distance
        return own._replace(total=total, metrics={"task_loss": own.total, "distill_loss": distance})

    def _of_tokens(self, model: Tree, teacher: Tree, batch: Batch, context: LossContext) -> Losses:
        """Compares language models a chunk at a time, so that neither holds all its logits."""
        tokens, targets, weights = map(jnp.asarray, (batch.inputs, batch.targets, batch.weights))
        shared = min(x.architecture.vocab_size for x in (model, teacher))  # a table may be padded

        def losses(logits: jax.Array, hidden: jax.Array, targets: jax.Array) -> jax.Array:
            taught = teacher.head(hidden[None], teacher.table)[0]
            logits = logits.astype(jnp.float32)
            own = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
            return jnp.stack([own, self._divergence(logits[:, :shared], taught[:, :shared])], 1)

        extras = teacher.hidden_states(tokens, packing=batch.packing), targets
        both, auxiliary = model.map_logits(losses, extras, tokens, **context.model_options(batch))
        own, distance = (both * weights[..., None]).sum((0, 1))
        return Loss(own, weights.sum(), auxiliary=auxiliary), distance

    def _of_labels(self, model: Tree, teacher: Tree, batch: Batch, context: LossContext) -> Losses:
        assert isinstance(self.task, LabelTask)
        tokens, targets, weights = map(jnp.asarray, (batch.inputs, batch.targets, batch.weights))
        logits, auxiliary = model.forward(tokens, **context.model_options(batch))
        logits = logits.astype(jnp.float32)
        taught = teacher(tokens, packing=_for_teacher(batch, teacher.architecture).packing)
        if isinstance(self.task, Regression):
            distances = self.task.losses(logits, taught)
        elif self.task.has_softmax:
            distances = self._divergence(logits, taught)
        else:  # each output is the logit of one of two classes, against 0 for the other
            pairs = (jnp.stack([x, jnp.zeros_like(x)], -1) for x in (logits, taught))
            distances = self._divergence(*pairs)
        own = (self.task.losses(logits, targets) * weights).sum()
        return Loss(own, weights.sum(), auxiliary=auxiliary), (distances * weights).sum()

    def _of_vectors(self, model: Tree, teacher: Tree, batch: Batch, context: LossContext) -> Losses:
        """Compares how each text ranks the batch's others, so the models' widths may differ."""
        assert isinstance(self.task, Embedding)
        vectors, auxiliary = context.in_micro_batches(model.embed, batch)
        frozen = context._replace(training=False, scales={})
        taught, _ = frozen.in_micro_batches(
            teacher.embed, _for_teacher(batch, teacher.architecture)
        )
        units = (normalized(x).reshape(-1, x.shape[-1]) for x in (vectors, taught))
        cosines = [x @ context.gather(x).T for x in units]
        is_real = jnp.ravel(batch.is_predicted())
        is_other = context.gather(is_real)[None] & (cosines[1] < _SAME_TEXT)
        distances = self._divergence(*(jnp.where(is_other, SCALE * x, -1e9) for x in cosines))
        own = self.task.loss_of(vectors, batch, context)._replace(auxiliary=auxiliary)
        return own, (distances * is_real).sum() * own.weight / jnp.maximum(is_real.sum(), 1)

    def _divergence(self, logits: jax.Array, taught: jax.Array) -> jax.Array:
        """Returns KL(teacher || student) at the temperature, times the square of that.

        The factor keeps the gradient's size the same at any temperature.
        """
        student = jax.nn.log_softmax(logits / self.temperature)
        teacher = jax.nn.log_softmax(taught.astype(jnp.float32) / self.temperature)
        return self.temperature**2 * (jnp.exp(teacher) * (teacher - student)).sum(-1)

    # The rest is the task's own.

    def collator(self, a: Architecture, tokenizer: Tokenizer) -> Collator:
        return self.task.collator(a, tokenizer)

    def weight(self, model: Tree, batch: Tree, context: LossContext) -> ArrayLike:
        return self.task.weight(model, batch, context)

    def loss_unit(self, a: Architecture | None) -> float:
        return self.task.loss_unit(a)

    def chance_loss(self, a: Architecture) -> float:
        return self.task.chance_loss(a)

    def score(self, model: Tree, batch: AnyBatch, context: LossContext) -> Tree:
        return self.task.score(model, batch, context)

    def metrics(self, scores: list[Tree], split: Split, a: Architecture | None) -> JsonObject:
        return self.task.metrics(scores, split, a)

    def blank_metrics(self, split: Split, a: Architecture | None) -> JsonObject | None:
        return self.task.blank_metrics(split, a)


def _for_teacher(batch: Batch, a: Architecture) -> Batch:
    """Points the batch at the token that the teacher reads for a whole text: its first or last."""
    segments, columns = batch.packing.segments, batch.packing.gather_positions
    if segments is None or not (a.pools or a.embeds):
        return batch
    is_last = a.pooling == "lasttoken" if a.embeds else a.causal
    edges = example_edges(jnp.asarray(segments), jnp.asarray(columns), last=is_last)
    return batch._replace(packing=batch.packing._replace(gather_positions=edges))
