"""Classification: one class for each text, pair of texts or image."""

import collections
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import numpy as np
import optax
import scipy  # which imports its modules on first use

from sunformer.batch import Batch
from sunformer.data.batches import Split
from sunformer.data.images import ImageSplit
from sunformer.data.packing import Packed, Targets
from sunformer.data.records import Record
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture, ProblemType
from sunformer.models.transformer import Transformer
from sunformer.tasks.base import Labelled, Loss, LossContext
from sunformer.tasks.classes import (
    choose_classes,
    class_ids,
    matthews,
    named_weights,
    precision_and_recall,
)
from sunformer.tasks.labelled import LabelTask, joined_logits, single_label
from sunformer.tasks.language import cross_entropy
from sunformer.trees import Tree

_CONFUSIONS_SHOWN = 5


class Classification(LabelTask):
    """Softmax cross-entropy over the classes that the data has."""

    name = "classification"
    problem_type: ClassVar[ProblemType] = "single_label_classification"
    has_classes = True
    has_softmax = True
    fewest_classes = 2
    checks_missing_labels = True

    def label(self, record: Record) -> str:
        return single_label(record, self)

    def classes_in(self, found: Sequence[str]) -> list[list[str]]:
        """Returns the classes that each label names."""
        return [[label] for label in found]

    def class_counts(self, data: Labelled) -> collections.Counter[str]:
        """Counts the examples that have each class."""
        counts = collections.Counter[str]()
        uses = np.bincount(data.entries["label"]).tolist()
        for classes, count in zip(self.classes_in(data.labels), uses, strict=True):
            counts.update(dict.fromkeys(classes, count))
        return counts

    def output_names(
        self, known: tuple[str, ...], data: Sequence[Labelled], exact_labels: bool
    ) -> tuple[str, ...]:
        counts = [self.class_counts(part) for part in data]
        return choose_classes(
            counts, known, exact_labels, self.fewest_classes, self.checks_missing_labels
        )

    def targets(self, found: Sequence[str], a: Architecture) -> Targets:
        return np.concatenate(class_ids(self.classes_in(found), a.labels))

    def dummy_targets(self, found: Sequence[str], a: Architecture) -> Targets | None:
        return np.arange(len(found)) % len(a.labels)

    def class_weights(self, setting: str, a: Architecture, targets: np.ndarray) -> np.ndarray:
        if setting != "balanced":
            return named_weights(setting, a.labels)
        counts = np.bincount(targets, minlength=len(a.labels))
        return len(targets) / (np.count_nonzero(counts) * np.maximum(counts, 1))

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets)

    def loss(self, model: Transformer, batch: Batch, context: LossContext) -> Loss:
        return cross_entropy(model, batch, context)

    def chance_loss(self, a: Architecture) -> float:
        return math.log(len(a.labels))

    def mean_loss(self, logits: np.ndarray, targets: np.ndarray) -> float:
        return float(
            -scipy.special.log_softmax(logits, axis=1)[np.arange(len(targets)), targets].mean()
        )

    def split_metrics(
        self, logits: np.ndarray, split: Packed | ImageSplit, labels: Sequence[str]
    ) -> JsonObject:
        guess, truth = logits.argmax(1), split.labels
        names = {int(number): labels[number] for number in np.union1d(guess, truth)}
        averages = precision_and_recall(guess, truth, names)
        return {
            "accuracy": float((guess == truth).mean()),
            "matthews": matthews(guess, truth),
            **{name: x for name, x in averages.items() if not name.startswith("micro")},
            "commonest_confusions": _commonest_confusions(guess, truth, labels),
        }

    def report(self, scores: list[Tree], split: Split, a: Architecture) -> JsonObject:
        assert isinstance(split, Packed | ImageSplit)
        metrics = self.metrics(scores, split, a)
        if self.per_token:
            return metrics
        counts = np.zeros((len(a.labels),) * 2, int)
        np.add.at(counts, (split.labels, joined_logits(scores).argmax(1)), 1)
        rows = (dict(zip(a.labels, row.tolist(), strict=True)) for row in counts)
        return metrics | {
            "majority_baseline": float(counts.sum(1).max() / counts.sum()),
            "confusions": dict(zip(a.labels, rows, strict=True)),  # by true, then predicted label
        }

    def answer(self, logits: np.ndarray, labels: Sequence[str]) -> JsonObject:
        probabilities = dict(zip(labels, scipy.special.softmax(logits).tolist(), strict=True))
        label = labels[int(logits.argmax())]
        return {"label": label, "probability": probabilities[label], "probabilities": probabilities}

    def expected(self, found: Sequence[str], labels: Sequence[str]) -> Sequence[str | list[str]]:
        """Returns each of a file's labels as a right `answer` would give it."""
        return [labels[number] for (number,) in class_ids(self.classes_in(found), labels)]


def _commonest_confusions(
    guess: np.ndarray, truth: np.ndarray, labels: Sequence[str]
) -> list[JsonObject]:
    wrong = guess != truth
    counts = collections.Counter(zip(truth[wrong].tolist(), guess[wrong].tolist(), strict=True))
    return [
        {"label": labels[label], "predicted": labels[predicted], "count": count}
        for (label, predicted), count in counts.most_common(_CONFUSIONS_SHOWN)
    ]
