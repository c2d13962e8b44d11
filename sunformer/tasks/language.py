"""What the tasks that predict tokens share: cross-entropy over the vocabulary, and perplexity."""

import math

import jax
import numpy as np

from sunformer.batch import Batch
from sunformer.data.batches import Split
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture
from sunformer.models.transformer import Transformer
from sunformer.tasks.base import Loss, LossContext, Task
from sunformer.trees import Tree


def cross_entropy(model: Transformer, batch: Batch, context: LossContext) -> Loss:
    """Returns a batch's softmax cross-entropy, by the fused op that never holds all the logits."""
    tokens, targets, weights = map(jax.numpy.asarray, (batch.inputs, batch.targets, batch.weights))
    total, auxiliary = model.cross_entropy(tokens, targets, weights, **context.model_options(batch))
    return Loss(total, weights.sum(), auxiliary=auxiliary)


def with_perplexity(means: JsonObject) -> JsonObject:
    with np.errstate(over="ignore"):
        return means | {"perplexity": float(np.exp(means["loss"]))}


class LanguageTask(Task):
    def loss(self, model: Transformer, batch: Batch, context: LossContext) -> Loss:
        return cross_entropy(model, batch, context)

    def weight(self, model: Transformer, batch: Batch, context: LossContext) -> Tree:
        if type(self).loss is not LanguageTask.loss:
            return super().weight(model, batch, context)
        return batch.weights.sum()  # which spares tracing the model twice

    def chance_loss(self, a: Architecture) -> float:
        return math.inf if self.is_custom else math.log(a.vocab_size)

    def metrics(self, scores: list[Tree], split: Split, a: Architecture | None) -> JsonObject:
        means = super().metrics(scores, split, a)
        if type(self).loss is not LanguageTask.loss:  # whose exponential means nothing
            return means
        return with_perplexity(means)

    def report(self, scores: list[Tree], split: Split, a: Architecture) -> JsonObject:
        tokens = int(sum(weight for _, weight in scores))
        return self.metrics(scores, split, a) | {"tokens": tokens}

    def blank_metrics(self, split: Split, a: Architecture | None) -> JsonObject | None:
        return None if self.is_custom else {"loss": 0, "perplexity": 0}
