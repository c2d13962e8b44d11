"""Tells from the form of a table's labels which task they are for."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NoReturn

from sunformer.data.labels import parse_list, shown
from sunformer.data.readers import Notes
from sunformer.data.records import Record, read_records
from sunformer.data.sources import Source
from sunformer.errors import UserError, argument
from sunformer.tasks.base import Task
from sunformer.tasks.classification import Classification
from sunformer.tasks.multi_label import MultiLabel
from sunformer.tasks.regression import Regression, ScoreTask
from sunformer.tasks.tagging import Tagging

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WRITTEN_AMOUNT = re.compile(r"[-+]?[$€£¥]?\s?\d[\d.,\s']*[$€£¥%]?")  # as in a spreadsheet
_SEPARATORS = r"\s*[,;|]\s*"
FEW_CLASSES = 10
_SAMPLED_RECORDS = 100_000


def task_setting(source: Source) -> str:
    """Names the setting of the task, for a message."""
    return "task" if source.field.startswith("data.") else argument("task")


def sample(source: Source) -> list[Record]:
    """Reads the first records, from which the choice is made."""
    return list(itertools.islice(read_records(source, Notes()), _SAMPLED_RECORDS))


def task_of_labels(source: Source, head: Task | None) -> Task:
    """Chooses a task by the labels' form. Where that leaves two, the model's own head decides."""
    records = sample(source)
    if records and records[0].labels is not None:
        return MultiLabel() if records[0].words is None else Tagging()
    if isinstance(head, MultiLabel):
        return head
    labels = {record.label for record in records if record.label}
    if _are_tags(records):
        return Tagging()
    are_bracketed = all(label.startswith("[") and label.endswith("]") for label in labels)
    if are_bracketed and any(len(parse_list(label, _SEPARATORS)) > 1 for label in labels):
        return MultiLabel()

    numbers = {label for label in labels if NUMBER.fullmatch(label)}
    if len(numbers) > len(labels) / 2:
        if isinstance(head, ScoreTask):
            return head
        if not all(float(label).is_integer() for label in numbers):
            return Regression()
        if not _are_class_numbers([float(x) for x in numbers], len(records)):
            _refuse_labels(source, numbers, "amounts", Regression)
    elif sum(bool(_WRITTEN_AMOUNT.fullmatch(label)) for label in labels) > len(labels) / 2:
        _refuse_labels(source, labels - numbers, "amounts, if written as 1234.5", Regression)
    if joined := _joined_labels(labels):
        _refuse_labels(source, joined, "several labels each", MultiLabel)
    return Classification()


def _are_tags(records: Sequence[Record]) -> bool:
    """Whether each label's cell has a tag for every word of its text."""
    sizes = set()
    for record in records:
        words, tags = (parse_list(str(x or ""), r"\s+") for x in (record.text, record.label))
        if len(words) != len(tags):
            return False
        sizes.add(len(words))
    return len(sizes) > 1


def _are_class_numbers(numbers: Sequence[float], records: int) -> bool:
    """Whether the numbers count from about 0 with few gaps, or else are few and repeat."""
    count_up = min(numbers) >= -2 and max(numbers) < 2 * len(numbers) + FEW_CLASSES
    return count_up or len(numbers) <= min(FEW_CLASSES, records / 2)


def _joined_labels(labels: set[str]) -> set[str]:
    """Finds labels such as `a,b`, whose every part is in another label too."""
    parts = {label: set(re.split(_SEPARATORS, label)) for label in labels}
    uses = collections.Counter(part for own in parts.values() for part in own)
    return {x for x, own in parts.items() if len(own) > 1 and all(uses[part] > 1 for part in own)}


def _refuse_labels(source: Source, labels: set[str], meaning: str, other: type[Task]) -> NoReturn:
    task = task_setting(source)
    raise UserError(
        f"in {source.name}, labels such as {shown(sorted(labels)[:3])} could be classes or "
        f"{meaning}; set {task}={Classification.name} or {task}={other.name}"
    )
