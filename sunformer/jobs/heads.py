"""The head that a task needs: its classes, or the scale of its scores."""

import collections
import dataclasses
import logging
import math
import re
from collections.abc import Sequence
from typing import get_args

import numpy as np

from sunformer.data.cache import Tokenized
from sunformer.data.images import Decoded
from sunformer.data.labels import label_key, number_of, perhaps_missing, shown, spellings
from sunformer.data.targets import (
    ONE_OUTPUT,
    are_shares,
    class_of,
    classes_in,
    flag_count,
    targets_of,
)
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture, LabelTask, Task

log = logging.getLogger("sunformer")

Labelled = Tokenized | Decoded
_SAME_SCALE = 10  # a ratio that fine-tuning a head can still make up for
_SHORT = 2  # characters. In labels so short, such as letters or chords, case may be the meaning


def with_head(
    a: Architecture, task: Task, parts: Sequence[Labelled], exact_labels: bool
) -> Architecture:
    """Gives a model the head for this data. It keeps its own, if that covers the data's labels."""
    if task != "regression":
        a = dataclasses.replace(a, score_mean=0.0, score_std=1.0)
    if task not in get_args(LabelTask):
        return dataclasses.replace(a, labels=(), label_task=Architecture.label_task)
    known = a.labels if a.pools == (task != "token_classification") else ()
    if task == "ranking" and not all(are_shares(targets_of(task, x.labels, ())) for x in parts):  # type: ignore[arg-type]
        raise UserError("the labels of a ranking are from 0 to 1; for others, set task=regression")
    if task in ONE_OUTPUT:
        labels: tuple[str, ...] = known if len(known) == 1 else ("score",)
    else:
        known = known if known[1:] or a.task == task else ()
        labels = _classes(task, parts, known, exact_labels)
    return dataclasses.replace(a, labels=labels, label_task=task)  # type: ignore[arg-type]


def with_score_scale(
    a: Architecture, pretrained: Architecture | None, train: Tokenized
) -> Architecture:
    """Scales a new run's regression head to its targets, unless a pretrained one has about that.

    Other tools' decoders have no bias in their head. So a decoder's targets are centred only if
    they could not be learned otherwise.
    """
    targets = np.array([number_of(label) for label in train.labels])[train.entries["label"]]
    mean = float(targets.mean())
    std = float(targets.std()) or abs(mean) or 1.0
    if pretrained and pretrained.pools and pretrained.labels == a.labels:
        is_near = abs(mean - a.score_mean) <= _SAME_SCALE * a.score_std
        if is_near and 1 / _SAME_SCALE <= std / a.score_std <= _SAME_SCALE:
            return a
    if a.causal and abs(mean) <= _SAME_SCALE * std:
        return dataclasses.replace(a, score_mean=0.0, score_std=math.hypot(mean, std))
    return dataclasses.replace(a, score_mean=mean, score_std=std)


def _classes(
    task: Task, parts: Sequence[Labelled], known: tuple[str, ...], exact: bool
) -> tuple[str, ...]:
    if width := flag_count(task, parts[0].labels):
        return known if len(known) == width else tuple(map(str, range(width)))
    each = [class_counts(task, part) for part in parts]
    counts = sum(each, collections.Counter[str]())
    if not counts:
        raise UserError("every record's list of labels is empty")
    if counts.keys() <= set(known):
        return known
    classes = counts if exact else merged_classes(task, counts, "data.exact_labels")
    if not exact and all(class_of(label, known) is not None for label in classes):
        return known
    if len(classes) < 2 and task != "multi_label":
        raise UserError(f"every record has the label {min(classes)!r}, and a classifier needs two")

    trained = set(map(label_key, each[0]))
    if each[1:] and each[1] and trained.isdisjoint(map(label_key, each[1])):
        raise UserError(
            f"the validation data has none of the training's classes, only {shown(sorted(each[1]))}"
            "; set data.path and data.validation_path to data with the same labels or class folders"
        )
    if unseen := sorted(label for label in classes if label_key(label) not in trained):
        log.warning(
            "These labels are only in the validation data, so they cannot be learned: %s",
            shown(unseen),
        )
    if rare := [label for label, count in classes.items() if count == 1]:
        log.warning("%d labels have only one record each, such as %r", len(rare), rare[0])
    if all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in classes):
        return tuple(sorted(sorted(classes), key=int))
    return tuple(sorted(classes))


def merged_classes(
    task: Task, counts: collections.Counter[str], setting: str
) -> collections.Counter[str]:
    """Counts each class under its commonest spelling. `setting` is the one that turns this off."""
    marks = [] if task == "token_classification" else perhaps_missing(counts)
    if marks:
        raise UserError(
            f"{counts[marks[0]]:,} records have the label {marks[0]!r}, which usually stands for "
            f"none; label or remove them, or set {setting}=true if it is a class"
        )
    classes = collections.Counter[str]()
    are_short = all(len(label) <= _SHORT for label in counts)
    for group in spellings(counts):
        if group[1:] and (are_short or len(label_key(group[0])) == 1):
            raise UserError(
                f"the labels {shown(group)} may be one class or several; spell them alike, or set "
                f"{setting}=true to keep them apart"
            )
        if group[1:]:
            log.info("The labels %s are one class, unless %s=true", shown(group), setting)
        classes[group[0]] = sum(counts[label] for label in group)
    return classes


def class_counts(task: Task, part: Labelled) -> collections.Counter[str]:
    """How many examples have each class."""
    counts, uses = collections.Counter[str](), np.bincount(part.entries["label"]).tolist()
    for classes, count in zip(classes_in(task, part.labels), uses, strict=True):
        counts.update(dict.fromkeys(classes, count))
    return counts
