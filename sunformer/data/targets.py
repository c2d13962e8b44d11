"""From records' labels to what a head is to give, for each task with labels.

A record's label is kept as one string, and a list of labels as JSON.
"""

import json
import re
from collections.abc import Sequence

import numpy as np

from sunformer.data.labels import NO_LABEL, clean_label, label_key, listed, number_of, shown
from sunformer.data.records import Record
from sunformer.data.words import words_of
from sunformer.errors import UserError, argument
from sunformer.models.architecture import Task

ONE_OUTPUT: tuple[Task, ...] = ("regression", "ranking")
_FLAGS = {"0": False, "1": True, "False": False, "True": True}
# For each label: a class, a float for each output, or a class for each word.
Targets = np.ndarray | list[np.ndarray]


def label_of(record: Record, task: Task) -> str:
    """For a task with one label, or one set of them, for a whole text."""
    if task == "multi_label" and record.label is not None:
        return json.dumps(_listed(record, "[,;|]"))
    if record.labels is not None:
        raise UserError(f"the label is a list, and the task {task} takes one; try multi_label")
    if not record.label:
        raise UserError(f"{NO_LABEL}; each record needs one, in the {argument('label_column')}")
    if task in ONE_OUTPUT:
        number_of(record.label)
    return record.label


def tags_of(record: Record) -> tuple[str, ...]:
    if record.label is None:
        raise UserError(f"{NO_LABEL}; each word needs one, in the {argument('label_column')}")
    tags, words = _listed(record, r"\s+"), len(words_of(record).spans)
    if len(tags) != words:
        raise UserError(f"there are {words} words and {len(tags)} labels; each word needs one")
    return tags


def _listed(record: Record, between: str) -> tuple[str, ...]:
    labels = record.labels or tuple(map(clean_label, listed(record.label or "", between)))
    if not all(labels):
        raise UserError(f"the list of labels has an entry that is no label: {shown(labels)}")
    return labels


def classes_in(task: Task, found: Sequence[str]) -> list[list[str]]:
    """The classes that each label names. Lists of 0s and 1s name theirs by place, from 0."""
    if task == "classification":
        return [[label] for label in found]
    lists = [json.loads(label) for label in found]
    if (width := flag_count(task, found)) is None:
        return lists
    if odd := next((x for x in lists if x and len(x) != width), None):
        raise UserError(
            f"most lists of labels have {width} flags, but one has {len(odd)}: {shown(odd)}"
        )
    return [[str(place) for place, flag in enumerate(x) if _FLAGS[flag]] for x in lists]


def flag_count(task: Task, found: Sequence[str]) -> int | None:
    """The usual length, if the lists are flags. Those of the classes 0 and 1 could be shorter."""
    lists = [json.loads(label) for label in found] if task == "multi_label" else []
    lengths = [len(x) for x in lists if x]
    if not (lengths and {x for each in lists for x in each} <= _FLAGS.keys()):
        return None
    are_flags = min(lengths) > 1 or any(len(set(x)) < len(x) for x in lists)
    return int(np.bincount(lengths).argmax()) if are_flags else None


def targets_of(task: Task, found: Sequence[str], labels: Sequence[str]) -> Targets:
    if task in ONE_OUTPUT:
        return np.array([[number_of(label)] for label in found], np.float32)
    lists = classes_in(task, found)
    if (width := flag_count(task, found)) not in (None, len(labels)):
        raise UserError(
            f"the lists of labels have {width} flags, and the model {len(labels)} labels"
        )
    names = list(dict.fromkeys(name for each in lists for name in each))
    numbers = list(map(int, names)) if width else _class_ids(names, labels)
    ids = dict(zip(names, numbers, strict=True))
    classes = [np.array([ids[name] for name in each], np.int32) for each in lists]
    if task == "multi_label":
        return np.array([np.isin(np.arange(len(labels)), each) for each in classes])
    return np.concatenate(classes) if task == "classification" else classes


def in_order(targets: Targets, numbers: np.ndarray) -> np.ndarray:
    """Those of the labels with these numbers, one after the other."""
    if isinstance(targets, list):
        return np.concatenate([targets[number] for number in numbers])
    return targets[numbers]


def are_shares(targets: np.ndarray) -> bool:
    return bool(((targets >= 0) & (targets <= 1)).all())


def are_numbered(labels: Sequence[str]) -> bool:
    """Whether a model's classes have no names but their numbers."""
    return bool(labels) and all(re.fullmatch(r"(LABEL_)?\d+", label) for label in labels)


def class_of(label: str, labels: Sequence[str]) -> int | None:
    """The number of the class that a label spells, exactly or else in just one other way."""
    if label in labels:
        return labels.index(label)
    keys = label_key(label), label_key(f"LABEL_{label}")
    alike = [number for number, name in enumerate(labels) if label_key(name) in keys]
    return alike[0] if len(alike) == 1 else None


def _class_ids(found: Sequence[str], labels: Sequence[str]) -> list[int]:
    exact = {label: number for number, label in enumerate(labels)}
    ids = []
    for label in found:
        number = exact[label] if label in exact else class_of(label, labels)
        if number is None and all(map(str.isdecimal, found)):
            raise UserError(
                f"the labels are numbers, and the model's are names; give the names in the order "
                f"of the numbers, such as {argument('label_names')}={','.join(labels)!r}"
            )
        if number is None:
            raise UserError(f"the label {label!r} is not one of the model's: {', '.join(labels)}")
        ids.append(number)
    return ids


def class_weights(setting: str, task: Task, labels: Sequence[str], truth: np.ndarray) -> np.ndarray:
    """For each class. With several labels or a ranking, that is the weight of its positives."""
    if setting == "balanced" and truth.ndim == 1:
        counts = np.bincount(truth, minlength=len(labels))
        return len(truth) / (np.count_nonzero(counts) * np.maximum(counts, 1))
    if setting == "balanced":
        positives = truth.sum(0, float)
        return np.maximum(len(truth) - positives, 1) / np.maximum(positives, 1)

    names = ["1"] if task == "ranking" else labels  # whose one output is for relevant texts
    weights, places = np.ones(len(names)), {label: number for number, label in enumerate(names)}
    for entry in setting.split(","):
        label, _, weight = map(str.strip, entry.rpartition("="))
        if label not in places or not weight.replace(".", "", 1).isdecimal() or not float(weight):
            raise UserError(
                f"train.class_weights must be balanced, or LABEL=WEIGHT with commas between and "
                f"weights above 0; got {entry!r}, and the labels are {shown(list(places))}"
            )
        weights[places[label]] = float(weight)
    return weights
