"""Chooses the task from the model and the data, and refuses data that could mean another one."""

import collections
import dataclasses
import itertools
import logging
import re
from collections.abc import Sequence
from typing import Literal, NoReturn, get_args

from sunformer.data import column_names
from sunformer.data.labels import listed, shown
from sunformer.data.readers import Notes
from sunformer.data.records import Record, read_records
from sunformer.data.sources import Source
from sunformer.data.targets import ONE_OUTPUT
from sunformer.data.unread import (
    Columns,
    could_be_classes,
    possible_completions,
    possible_targets,
    refuse_tables_as_text,
    refuse_unread,
    survey,
)
from sunformer.errors import UserError, argument
from sunformer.models.architecture import Architecture, LabelTask, Task

log = logging.getLogger("sunformer")

LABEL_TASKS: tuple[LabelTask, ...] = get_args(LabelTask)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WRITTEN_AMOUNT = re.compile(r"[-+]?[$€£¥]?\s?\d[\d.,\s']*[$€£¥%]?")  # as in a spreadsheet
_SEPARATORS = r"\s*[,;|]\s*"
_FEW_CLASSES = 10
_SAMPLED_RECORDS = 100_000
_LONGEST_LABEL = 100  # characters


def choose_task(
    asked: Task | Literal["auto"], a: Architecture, source: Source
) -> tuple[Task, Source]:
    """Returns the task, and the source with its column of labels named if that had to be found."""
    own = dataclasses.replace(a, labels=()).task
    possible: list[Task] = [own] if own == "seq2seq" else [own, *LABEL_TASKS]
    if asked not in ("auto", *possible):
        raise UserError(
            f"the {a.family} family cannot do task={asked}, only {' or '.join(possible)}; "
            "change the task, model.family or model.pretrained"
        )
    return task_for(asked, own, a.label_task if a.labels else None, source)


def task_for(
    asked: Task | Literal["auto"], own: Task, head: LabelTask | None, source: Source
) -> tuple[Task, Source]:
    """As `choose_task`, for a model whose family's task is `own`, and whose head is for `head`."""
    columns = survey(source)
    if columns is None:
        task = own if asked == "auto" else asked
        _check_plain_text(source, task, is_asked=asked != "auto")
        return task, source

    if asked in LABEL_TASKS or (asked == "auto" and _is_labelled(source, columns, own, head)):
        source = _with_label_column(source, columns, own if asked == "auto" else None)
        task = _task_of_labels(source, head) if asked == "auto" else asked
        columns = survey(source) or columns
    else:
        task = own
        _refuse_unread_target(source, columns, task, is_asked=asked != "auto")
    reads_label = task in LABEL_TASKS or (task == "seq2seq" and not columns.chosen.target)
    refuse_unread(source, columns, reads_label=reads_label)
    return task, source


def found_label_column(source: Source, columns: Columns) -> str | None:
    """Finds the one column that is likely the labels: it holds fractions or values that repeat."""
    candidates = [columns.chosen.target] if columns.chosen.target else possible_targets(columns)
    if named := [name for name in candidates if name in column_names.LABELS]:
        others = [x for x in candidates if x not in named and x not in column_names.PROVENANCE]
        candidates = named + [name for name in others if could_be_classes(source, name)]
    if len(candidates) != 1 or candidates[0] in column_names.PROVENANCE or columns.has_chats:
        return None
    records = _sample(_labelled_by(source, candidates[0]))
    labels = {record.label for record in records if record.label}
    if not labels:
        return candidates[0] if any(record.labels for record in records) else None
    repeat = len(labels) <= max(len(records) / 2, min(len(records) - 1, _FEW_CLASSES))
    are_short = max(map(len, labels)) <= _LONGEST_LABEL
    are_numbers = all(map(_NUMBER.fullmatch, labels)) and not all(map(str.isdecimal, labels))
    return candidates[0] if (repeat and are_short) or are_numbers else None


def _is_labelled(source: Source, columns: Columns, own: Task, head: LabelTask | None) -> bool:
    """An encoder learns any target as a label. A decoder does if it is told to, or has a head."""
    chosen = columns.chosen
    if own == "seq2seq":
        return False
    if source.config.label_column or columns.has_words:
        return True
    if own == "masked_token":
        return bool(chosen.label or chosen.target or possible_targets(columns))
    has_answers = chosen.target or columns.has_chats
    return bool(head and (chosen.label or (possible_targets(columns) and not has_answers)))


def _with_label_column(source: Source, columns: Columns, otherwise: Task | None) -> Source:
    """`otherwise` is the task that the user may have meant, with no labels."""
    candidates = [columns.chosen.target] if columns.chosen.target else possible_targets(columns)
    if columns.chosen.label or not candidates:  # without one, the first record is refused
        return source
    if source.config.target_column:
        raise UserError(
            f"this model has no decoder for {source.setting('target_column')}; if the column holds "
            f"labels, make it the {source.setting('label_column')}"
        )
    if column := found_label_column(source, columns):
        log.info("Taking the column %r for the labels", column)
        return _labelled_by(source, column)
    settings = source.setting("label_column")
    if otherwise:
        settings += f", or {_task_setting(source)}={otherwise} to learn from the text alone"
    raise _undecided(source, candidates, settings)


def _labelled_by(source: Source, column: str) -> Source:
    config = dataclasses.replace(source.config, label_column=column)
    return dataclasses.replace(source, config=config)


def _undecided(source: Source, candidates: Sequence[str], settings: str) -> UserError:
    return UserError(
        f"{source.name} has {shown(candidates)} beside its text, which could be what to predict; "
        f"set {settings}"
    )


def _refuse_unread_target(source: Source, columns: Columns, task: Task, is_asked: bool) -> None:
    """For a task without labels. One that was asked for by name may take a text alone."""
    chosen, config = columns.chosen, source.config
    label = None if chosen.label in chosen.fields.values() else chosen.label
    if config.label_column and label and (task != "seq2seq" or chosen.target):
        raise UserError(
            f"the task {task} would not use {source.setting('label_column')}={label!r}; leave that "
            f"unset, or make it the {source.setting('target_column')}"
        )
    if config.target_column and task == "masked_token":
        raise UserError(f"the task {task} has no use for {source.setting('target_column')}")
    if task == "masked_token" and not is_asked:
        classes = [name for name in columns.bookkeeping if could_be_classes(source, name)]
        if classes:
            alone = f"{_task_setting(source)}={task} to learn from the text alone"
            raise _undecided(source, classes, f"{source.setting('label_column')}, or {alone}")
    if task == "masked_token" or chosen.target or columns.has_chats:
        return
    if task == "seq2seq":
        candidates = possible_completions(source, columns) if label else possible_targets(columns)
        if candidates and not config.label_column:
            ignore = source.setting("ignore_columns")
            raise _undecided(source, candidates, f"{source.setting('target_column')}, or {ignore}")
        return
    candidates = [*filter(None, [label]), *possible_completions(source, columns)]
    is_prompt = (chosen.text or "").strip().lower() == "prompt" and not config.text_column
    if candidates and (is_prompt or not is_asked):
        alone = source.setting("ignore_columns") if is_prompt else f"{_task_setting(source)}={task}"
        raise _undecided(
            source,
            candidates,
            f"{source.setting('target_column')} to generate it, {source.setting('label_column')} "
            f"to classify, or {alone} to learn the text alone",
        )


def _check_plain_text(source: Source, task: Task, is_asked: bool) -> None:
    refuse_tables_as_text(source)
    if source.targets and task not in ("next_token", "seq2seq"):
        raise UserError(
            f"the task {task} has no use for {source.setting('target_path')}; save the texts and "
            "their labels as one table, or choose a model that generates"
        )
    levels = itertools.zip_longest(*set(source.folders().values()), fillvalue="")
    siblings = (sorted(set(level) - {""}) for level in levels)
    folders = next((names for names in siblings if len(names) > 1), None)
    if task == "masked_token" and not is_asked and folders:
        raise UserError(
            f"the folders of {source.name}, {shown(folders)}, could be classes; give a table with "
            f"text and label, or set {_task_setting(source)}={task} to learn from the text alone"
        )


def _task_setting(source: Source) -> str:
    return "task" if source.field.startswith("data.") else argument("task")


def _sample(source: Source) -> list[Record]:
    return list(itertools.islice(read_records(source, Notes()), _SAMPLED_RECORDS))


def _task_of_labels(source: Source, head: LabelTask | None) -> LabelTask:
    """What the labels are for, by their form. A model's own head decides where that leaves two."""
    records = _sample(source)
    if records and records[0].labels is not None:
        return "multi_label" if records[0].words is None else "token_classification"
    if head == "multi_label":
        return head
    labels = {record.label for record in records if record.label}
    if _are_tags(records):
        return "token_classification"
    are_bracketed = all(label.startswith("[") and label.endswith("]") for label in labels)
    if are_bracketed and any(len(listed(label, _SEPARATORS)) > 1 for label in labels):
        return "multi_label"

    numbers = {label for label in labels if _NUMBER.fullmatch(label)}
    if len(numbers) > len(labels) / 2:
        if head in ONE_OUTPUT:
            return head
        if not all(float(label).is_integer() for label in numbers):
            return "regression"
        if not _are_class_numbers([float(x) for x in numbers], len(records)):
            _refuse_labels(source, numbers, "amounts", "regression")
    elif sum(bool(_WRITTEN_AMOUNT.fullmatch(label)) for label in labels) > len(labels) / 2:
        _refuse_labels(source, labels - numbers, "amounts, if written as 1234.5", "regression")
    if joined := _joined_labels(labels):
        _refuse_labels(source, joined, "several labels each", "multi_label")
    return "classification"


def _are_tags(records: Sequence[Record]) -> bool:
    """Whether each label's cell has a tag for every word of its text."""
    sizes = set()
    for record in records:
        words, tags = (listed(str(x or ""), r"\s+") for x in (record.text, record.label))
        if len(words) != len(tags):
            return False
        sizes.add(len(words))
    return len(sizes) > 1


def _are_class_numbers(numbers: Sequence[float], records: int) -> bool:
    """Classes are counted from about 0 with few gaps, or else are few and repeat."""
    count_up = min(numbers) >= -2 and max(numbers) < 2 * len(numbers) + _FEW_CLASSES
    return count_up or len(numbers) <= min(_FEW_CLASSES, records / 2)


def _joined_labels(labels: set[str]) -> set[str]:
    """Those such as `a,b`, whose every part is in another label too."""
    parts = {label: set(re.split(_SEPARATORS, label)) for label in labels}
    uses = collections.Counter(part for own in parts.values() for part in own)
    return {x for x, own in parts.items() if len(own) > 1 and all(uses[part] > 1 for part in own)}


def _refuse_labels(source: Source, labels: set[str], meaning: str, other: Task) -> NoReturn:
    task = _task_setting(source)
    raise UserError(
        f"in {source.name}, labels such as {shown(sorted(labels)[:3])} could be classes or "
        f"{meaning}; set {task}=classification or {task}={other}"
    )
