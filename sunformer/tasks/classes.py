"""What the classifying tasks share: finding classes, numbering and weighting them, and F1."""

import collections
import logging
import math
import re
from collections.abc import Sequence

import numpy as np

from sunformer.data.labels import (
    clean_label,
    label_key,
    parse_list,
    perhaps_missing,
    shown,
    spellings,
)
from sunformer.data.records import Record
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject

log = logging.getLogger("sunformer")

Counts = collections.Counter[str]  # examples by class
_SHORT = 2  # characters. In labels so short, such as letters or chords, case may be the meaning


def choose_classes(
    each_split: Sequence[Counts],
    known: tuple[str, ...],
    exact: bool,
    fewest: int,
    checks_missing: bool,
) -> tuple[str, ...]:
    """Returns the `known` classes of a pretrained head if they cover the data's, or else those."""
    counts = sum(each_split, Counts())
    if not counts:
        raise UserError("every record's list of labels is empty")
    if counts.keys() <= set(known):
        return known
    classes = counts if exact else merged_classes(counts, "data.exact_labels", checks_missing)
    if not exact and all(class_of(label, known) is not None for label in classes):
        return known
    if len(classes) < fewest:
        raise UserError(f"every record has the label {min(classes)!r}, and a classifier needs two")

    trained = set(map(label_key, each_split[0]))
    validated = each_split[1] if len(each_split) > 1 else None
    if validated and trained.isdisjoint(map(label_key, validated)):
        raise UserError(
            "the validation data has none of the training's classes, only "
            f"{shown(sorted(validated))}; set data.path and data.validation_path to data with the "
            "same labels or class folders"
        )
    unseen = sorted(label for label in classes if label_key(label) not in trained)
    if unseen:
        log.warning(
            "These labels are only in the validation data, so they cannot be learned: %s",
            shown(unseen),
        )
    rare = [label for label, count in classes.items() if count == 1]
    if rare:
        log.warning("%d labels have only one record each, such as %r", len(rare), rare[0])
    if all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in classes):
        return tuple(sorted(sorted(classes), key=int))
    return tuple(sorted(classes))


def merged_classes(counts: Counts, setting: str, checks_missing: bool) -> Counts:
    """Counts each class under its commonest spelling. `setting` is the one that turns this off."""
    marks = perhaps_missing(counts) if checks_missing else []
    if marks:
        raise UserError(
            f"{counts[marks[0]]:,} records have the label {marks[0]!r}, which usually stands for "
            f"none; label or remove them, or set {setting}=true if it is a class"
        )
    classes = Counts()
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


def listed_labels(record: Record, between: str) -> tuple[str, ...]:
    """Returns a record's labels, from a list or from a text with `between` between them."""
    labels = record.labels or tuple(map(clean_label, parse_list(record.label or "", between)))
    if not all(labels):
        raise UserError(f"the list of labels has an entry that is no label: {shown(labels)}")
    return labels


def are_numbered(labels: Sequence[str]) -> bool:
    """Whether a model's classes have no names but their numbers."""
    return bool(labels) and all(re.fullmatch(r"(LABEL_)?\d+", label) for label in labels)


def class_of(label: str, labels: Sequence[str]) -> int | None:
    """Returns the number of the class that a label spells, exactly or in just one other way."""
    if label in labels:
        return labels.index(label)
    keys = label_key(label), label_key(f"LABEL_{label}")
    alike = [number for number, name in enumerate(labels) if label_key(name) in keys]
    return alike[0] if len(alike) == 1 else None


def class_ids(lists: Sequence[Sequence[str]], labels: Sequence[str]) -> list[np.ndarray]:
    """Replaces each name by its number among the model's `labels`, and refuses an unknown one."""
    ids = {label: number for number, label in enumerate(labels)}
    names = list(dict.fromkeys(name for each in lists for name in each))
    for name in names:
        number = ids[name] if name in ids else class_of(name, labels)
        if number is None and all(map(str.isdecimal, names)):
            raise UserError(
                f"the labels are numbers, and the model's are names; give the names in the order "
                f"of the numbers, such as {argument('label_names')}={','.join(labels)!r}"
            )
        if number is None:
            raise UserError(f"the label {name!r} is not one of the model's: {', '.join(labels)}")
        ids[name] = number
    return [np.array([ids[name] for name in each], np.int32) for each in lists]


def named_weights(setting: str, labels: Sequence[str]) -> np.ndarray:
    """Parses `LABEL=WEIGHT,...` into a weight for each label, which is 1 by default."""
    weights = np.ones(len(labels))
    for entry in setting.split(","):
        label, _, weight = map(str.strip, entry.rpartition("="))
        if label not in labels or not weight.replace(".", "", 1).isdecimal() or not float(weight):
            raise UserError(
                f"train.class_weights must be balanced, or LABEL=WEIGHT with commas between and "
                f"weights above 0; got {entry!r}, and the labels are {shown(list(labels))}"
            )
        weights[labels.index(label)] = float(weight)
    return weights


def positive_weights(setting: str, labels: Sequence[str], targets: np.ndarray) -> np.ndarray:
    """Returns the weight of each output's positives, for binary cross-entropy."""
    if setting != "balanced":
        return named_weights(setting, labels)
    positives = targets.sum(0, float)
    return np.maximum(len(targets) - positives, 1) / np.maximum(positives, 1)


def precision_and_recall(guess: np.ndarray, truth: np.ndarray, names: dict[int, str]) -> JsonObject:
    """Returns precision, recall and F1: micro, macro and by class, over the classes in `names`.

    The arguments are each example's class (N,), or whether it has each class (N, classes). They
    are counted here, since scikit-learn takes as long to import as a small job's validation.
    """

    def counts(number: int) -> tuple[int, int, int]:
        guessed, true = (x == number if x.ndim == 1 else x[:, number] for x in (guess, truth))
        return int((guessed & true).sum()), int(guessed.sum()), int(true.sum())

    by_number = {number: counts(number) for number in names}
    by_class = {names[k]: _scores(*x) | {"support": x[2]} for k, x in by_number.items()}
    found: JsonObject = {}
    micro = _scores(*np.sum([(0, 0, 0), *by_number.values()], axis=0).tolist())
    for field, x in micro.items():
        found[f"micro_{field}"] = x if names else math.nan
    for field in micro:
        each = [scores[field] for scores in by_class.values()]
        found[f"macro_{field}"] = float(np.mean(each)) if names else math.nan
    return found | {"by_class": by_class}


def _scores(hits: int, guessed: int, true: int) -> dict[str, float]:
    """Returns precision, recall and F1, each 0 where it has no cases."""
    f1 = 2 * hits / max(guessed + true, 1)
    return {"precision": hits / max(guessed, 1), "recall": hits / max(true, 1), "f1": f1}


def matthews(guess: np.ndarray, truth: np.ndarray) -> float:
    """Returns the Matthews correlation of two arrays of classes, or 0 if either is constant."""
    classes = max(guess.max(), truth.max()) + 1
    guessed, true = (np.bincount(x, minlength=classes).astype(float) for x in (guess, truth))
    total = float(len(truth))
    covariance = (guess == truth).sum() * total - guessed @ true
    variances = (total**2 - guessed @ guessed) * (total**2 - true @ true)
    return float(covariance / math.sqrt(variances)) if variances else 0.0
