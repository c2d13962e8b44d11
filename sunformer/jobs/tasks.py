"""A run's task, and the head that it needs, from the model and the data."""

import collections
import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from sunformer.data.cache import Tokenized
from sunformer.data.labels import shown, warn_of_doubtful
from sunformer.data.pictures import Decoded
from sunformer.data.readers import Notes
from sunformer.data.records import Record, read_records
from sunformer.data.sources import Source
from sunformer.data.targets import ONE_OUTPUT, are_shares, classes_in, flag_count, targets_of
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture, LabelTask, Task

log = logging.getLogger("sunformer")

Labelled = Tokenized | Decoded
_LABEL_TASKS: tuple[LabelTask, ...] = get_args(LabelTask)


def choose_task(asked: Task | Literal["auto"], a: Architecture, source: Source) -> Task:
    """Labels give an encoder a head for them. A decoder gets one if their column is named."""
    own = dataclasses.replace(a, labels=()).task
    if asked == "auto":
        first = None if source.is_plain else next(read_records(source, Notes()), None)
        if first is None or first.label is None or own == "seq2seq":
            return own
        if source.config.label_column or a.labels or not a.causal or first.words:
            return _head_task(first, a)
        log.warning("The labels are not used; to classify, set data.label_column")
        return own
    possible: list[Task] = [own] if own == "seq2seq" else [own, *_LABEL_TASKS]
    if asked not in possible:
        raise UserError(
            f"the {a.family} family cannot do task={asked}, only {' or '.join(possible)}; "
            "change the task, model.family or model.pretrained"
        )
    return asked


def label_task(first: Record) -> LabelTask:
    """What a record's labels are for, by their form alone."""
    if first.labels is None:
        return "classification"
    return "multi_label" if first.words is None else "token_classification"


def _head_task(first: Record, a: Architecture) -> LabelTask:
    """The model's own, if it can read such a label."""
    is_number = re.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?", first.label or "")
    fits = a.task == "multi_label" or (a.task in ONE_OUTPUT and is_number)
    return a.label_task if fits and first.labels is None else label_task(first)


def with_head(a: Architecture, task: Task, parts: Sequence[Labelled]) -> Architecture:
    """A head keeps its own labels, and so its weights, if they cover the data's."""
    if task not in _LABEL_TASKS:
        return dataclasses.replace(a, labels=(), label_task=Architecture.label_task)
    known = a.labels if a.pools == (task != "token_classification") else ()
    if task == "ranking" and not all(are_shares(targets_of(task, x.labels, ())) for x in parts):  # type: ignore[arg-type]
        raise UserError("the labels of a ranking are from 0 to 1; for others, set task=regression")
    if task in ONE_OUTPUT:
        labels: tuple[str, ...] = known if len(known) == 1 else ("score",)
    else:
        labels = _classes(task, parts, known if known[1:] or a.task == task else ())
    return dataclasses.replace(a, labels=labels, label_task=task)  # type: ignore[arg-type]


def _classes(task: Task, parts: Sequence[Labelled], known: tuple[str, ...]) -> tuple[str, ...]:
    if width := flag_count(task, parts[0].labels):
        return known if len(known) == width else tuple(map(str, range(width)))
    counts, *others = (class_counts(task, part) for part in parts)
    if not (found := set(counts).union(*others)):
        raise UserError("every record's list of labels is empty")
    if found <= set(known):
        return known
    if len(found) < 2 and task != "multi_label":
        raise UserError(f"every record has the label {found.pop()!r}, and a classifier needs two")
    warn_of_doubtful(found)
    if unseen := sorted(found.difference(counts)):
        log.warning(
            "These labels are only in data.validation_path, so they cannot be learned: %s",
            shown(unseen),
        )
    if rare := [label for label, count in counts.items() if count == 1]:
        log.warning("%d labels have only one record each, such as %r", len(rare), rare[0])
    if all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in found):
        return tuple(sorted(sorted(found), key=int))
    if all(re.fullmatch(r"-?[0-9]*\.?[0-9]+", label) for label in found):
        log.warning("The labels are taken for classes; to predict a number, set task=regression")
    return tuple(sorted(found))


def class_counts(task: Task, part: Labelled) -> collections.Counter[str]:
    """How many examples have each class."""
    counts, uses = collections.Counter[str](), np.bincount(part.entries["label"]).tolist()
    for classes, count in zip(classes_in(task, part.labels), uses, strict=True):
        counts.update(dict.fromkeys(classes, count))
    return counts
