"""Regression: a number for each text or pair of texts, in any units."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import numpy as np
import optax

from sunformer.data.labels import parse_number
from sunformer.data.records import Record
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture, ProblemType
from sunformer.tasks.base import Labelled
from sunformer.tasks.labelled import LabelTask, single_label

_SAME_SCALE = 10  # a ratio that fine-tuning a head can still make up for


class ScoreTask(LabelTask):
    """The base of regression and ranking: each label is a number, and the head has one output."""

    reads_class_names = False

    def label(self, record: Record) -> str:
        label = single_label(record, self)
        parse_number(label)  # refuses any other, where the line is known
        return label

    def targets(self, found: Sequence[str], a: Architecture | None) -> np.ndarray:
        return np.array([[parse_number(label)] for label in found], np.float32)

    def output_names(
        self, known: tuple[str, ...], data: Sequence[Labelled], exact_labels: bool
    ) -> tuple[str, ...]:
        return known if len(known) == 1 else ("score",)

    def answer(self, logits: np.ndarray, labels: Sequence[str]) -> JsonObject:
        return {"score": logits.item()}


class Regression(ScoreTask):
    """Squared error. The head learns standardised targets, and gives the user's units."""

    name = "regression"
    problem_type: ClassVar[ProblemType] = "regression"

    def with_new_scale(
        self, a: Architecture, pretrained: Architecture | None, train: Labelled
    ) -> Architecture:
        """A pretrained head keeps its scale, and so its weights, if that is about right."""
        targets = np.array([parse_number(label) for label in train.labels])[train.entries["label"]]
        mean = float(targets.mean())
        std = float(targets.std()) or abs(mean) or 1.0
        if pretrained and pretrained.pools and pretrained.labels == a.labels:
            is_near = abs(mean - a.score_mean) <= _SAME_SCALE * a.score_std
            if is_near and 1 / _SAME_SCALE <= std / a.score_std <= _SAME_SCALE:
                return a
        # Other tools' decoders have no bias in their head, so these are centred only if need be.
        if a.causal and abs(mean) <= _SAME_SCALE * std:
            return dataclasses.replace(a, score_mean=0.0, score_std=math.hypot(mean, std))
        return dataclasses.replace(a, score_mean=mean, score_std=std)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.squared_error(logits, targets)

    def loss_unit(self, a: Architecture | None) -> float:
        return a.score_std**2 if a else 1.0

    def mean_loss(self, logits: np.ndarray, targets: np.ndarray) -> float:
        return float(((logits - targets) ** 2).mean())

    def evaluate(self, logits: np.ndarray, targets: np.ndarray) -> JsonObject:
        errors = abs(logits - targets)
        sizes = {"rmse": np.sqrt((errors**2).mean()), "mae": errors.mean()}
        return sizes | correlations(logits[:, 0], targets[:, 0])


def correlations(scores: np.ndarray, truth: np.ndarray) -> JsonObject:
    """Returns Pearson's and Spearman's correlation, which are NaN for one example."""
    from scipy import stats

    if len(truth) < 2:
        return {"pearson": np.nan, "spearman": np.nan}
    return {
        "pearson": float(stats.pearsonr(scores, truth).statistic),
        "spearman": float(stats.spearmanr(scores, truth).statistic),
    }
