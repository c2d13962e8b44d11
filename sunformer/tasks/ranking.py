"""Ranking with a cross-encoder: how relevant a text is to its query, from 0 to 1."""

import math
from collections.abc import Sequence

import jax
import numpy as np
import optax

from sunformer.data.batches import Split
from sunformer.data.images import ImageSplit
from sunformer.data.packing import Packed
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture
from sunformer.tasks.base import Labelled
from sunformer.tasks.classes import positive_weights
from sunformer.tasks.regression import Regression, ScoreTask, correlations
from sunformer.trees import Tree


class Ranking(ScoreTask):
    """Binary cross-entropy on one logit."""

    name = "ranking"

    def output_names(
        self, known: tuple[str, ...], data: Sequence[Labelled], exact_labels: bool
    ) -> tuple[str, ...]:
        if not all(_are_relevances(self.targets(part.labels, None)) for part in data):
            raise UserError(
                "the labels of a ranking are from 0 to 1; for others, set task=regression"
            )
        return super().output_names(known, data, exact_labels)

    def class_weights(self, setting: str, a: Architecture, targets: np.ndarray) -> np.ndarray:
        return positive_weights(setting, ["1"], targets)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, targets)

    def chance_loss(self, a: Architecture) -> float:
        return math.log(2)

    def mean_loss(self, logits: np.ndarray, targets: np.ndarray) -> float:
        return float((np.logaddexp(0, logits) - targets * logits).mean())

    def split_metrics(
        self, logits: np.ndarray, split: Packed | ImageSplit, labels: Sequence[str]
    ) -> JsonObject:
        assert isinstance(split, Packed)
        scores, truth = logits[:, 0], split.labels[:, 0]
        return _rank_metrics(scores, truth, split.text_keys) | correlations(scores, truth)

    def report(self, scores: list[Tree], split: Split, a: Architecture) -> JsonObject:
        """A hub model's config.json cannot tell a ranker from a regression, so the labels do."""
        assert isinstance(split, Packed)
        task = self if _are_relevances(split.labels) else Regression()
        return task.metrics(scores, split, a)


def _are_relevances(targets: np.ndarray) -> bool:
    return bool(((targets >= 0) & (targets <= 1)).all())


def _rank_metrics(scores: np.ndarray, truth: np.ndarray, queries: np.ndarray) -> JsonObject:
    """Returns ROC AUC, average precision and MRR. A text is relevant from 0.5 on.

    A query counts for MRR if it has texts of both kinds.
    """
    from sklearn import metrics

    relevant = truth >= 0.5
    order = np.lexsort((truth, -scores, queries))  # a tie is lost
    lists = np.split(relevant[order], np.flatnonzero(np.diff(queries[order])) + 1)
    reciprocals = [1 / (x.argmax() + 1) for x in lists if x.any() and not x.all()]
    kinds = {"roc_auc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}
    is_mixed = relevant.any() and not relevant.all()
    found = {k: float(x(relevant, scores)) if is_mixed else np.nan for k, x in kinds.items()}
    return found | {"mrr": float(np.mean(reciprocals))}
