"""Multi-label classification: any number of classes for each text."""

import itertools
import json
import math
from collections.abc import Sequence

import jax
import numpy as np
import optax
import scipy  # which imports its modules on first use

from sunformer.batch import Batch
from sunformer.data.batches import Split
from sunformer.data.images import ImageSplit
from sunformer.data.labels import shown
from sunformer.data.packing import Packed, Targets
from sunformer.data.records import Record
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture
from sunformer.models.transformer import Transformer
from sunformer.tasks.base import Labelled, Loss, LossContext
from sunformer.tasks.classes import class_ids, listed_labels, positive_weights, precision_and_recall
from sunformer.tasks.classification import Classification
from sunformer.tasks.labelled import LabelTask, single_label
from sunformer.trees import Tree

_FLAGS = {"0": False, "1": True, "False": False, "True": True}


class MultiLabel(Classification):
    """Binary cross-entropy for each class. A label is a list of names, or of 0s and 1s."""

    name = "multi_label"
    problem_type = "multi_label_classification"
    has_softmax = False
    fewest_classes = 1

    def label(self, record: Record) -> str:
        if record.label is None:
            return single_label(record, self)  # which refuses it
        return json.dumps(listed_labels(record, "[,;|]"))

    def classes_in(self, found: Sequence[str]) -> list[list[str]]:
        """Lists of flags name their classes by position, from 0."""
        lists = [json.loads(label) for label in found]
        width = _flag_count(found)
        if width is None:
            return lists
        if odd := next((x for x in lists if x and len(x) != width), None):
            raise UserError(
                f"most lists of labels have {width} flags, but one has {len(odd)}: {shown(odd)}"
            )
        return [[str(number) for number, flag in enumerate(x) if _FLAGS[flag]] for x in lists]

    def output_names(
        self, known: tuple[str, ...], data: Sequence[Labelled], exact_labels: bool
    ) -> tuple[str, ...]:
        if width := _flag_count(data[0].labels):
            return known if len(known) == width else tuple(map(str, range(width)))
        return super().output_names(known, data, exact_labels)

    def targets(self, found: Sequence[str], a: Architecture) -> Targets:
        return self._flags(found, a.labels)

    def _flags(self, found: Sequence[str], labels: Sequence[str]) -> np.ndarray:
        """Returns whether each of the labels that were found has each of the model's classes."""
        lists = self.classes_in(found)
        width = _flag_count(found)
        if width not in (None, len(labels)):
            raise UserError(
                f"the lists of labels have {width} flags, and the model {len(labels)} labels"
            )
        names = tuple(map(str, range(width))) if width else labels
        return np.array([np.isin(np.arange(len(names)), x) for x in class_ids(lists, names)])

    def dummy_targets(self, found: Sequence[str], a: Architecture) -> Targets | None:
        return LabelTask.dummy_targets(self, found, a)

    def class_weights(self, setting: str, a: Architecture, targets: np.ndarray) -> np.ndarray:
        return positive_weights(setting, a.labels, targets)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, targets)

    def loss(self, model: Transformer, batch: Batch, context: LossContext) -> Loss:
        return LabelTask.loss(self, model, batch, context)

    def chance_loss(self, a: Architecture) -> float:
        return math.log(2)

    def mean_loss(self, logits: np.ndarray, targets: np.ndarray) -> float:
        return float((np.logaddexp(0, logits) - targets * logits).mean())

    def split_metrics(
        self, logits: np.ndarray, split: Packed | ImageSplit, labels: Sequence[str]
    ) -> JsonObject:
        guess, truth = logits > 0, split.labels > 0
        names = {n: labels[n] for n in np.flatnonzero((guess | truth).any(0)).tolist()}
        accuracy = float((guess == truth).all(1).mean())
        return {"accuracy": accuracy} | precision_and_recall(guess, truth, names)

    def report(self, scores: list[Tree], split: Split, a: Architecture) -> JsonObject:
        return self.metrics(scores, split, a)

    def answer(self, logits: np.ndarray, labels: Sequence[str]) -> JsonObject:
        probabilities = dict(zip(labels, scipy.special.expit(logits).tolist(), strict=True))
        chosen = [label for label, x in probabilities.items() if x > 0.5]
        return {"labels": chosen, "probabilities": probabilities}

    def expected(self, found: Sequence[str], labels: Sequence[str]) -> list[list[str]]:
        return [list(itertools.compress(labels, each)) for each in self._flags(found, labels)]


def _flag_count(found: Sequence[str]) -> int | None:
    """Returns the lists' usual length if they are flags, and not the classes 0 and 1."""
    lists = [json.loads(label) for label in found]
    lengths = [len(x) for x in lists if x]
    if not (lengths and {x for each in lists for x in each} <= _FLAGS.keys()):
        return None
    are_flags = min(lengths) > 1 or any(len(set(x)) < len(x) for x in lists)
    return int(np.bincount(lengths).argmax()) if are_flags else None
