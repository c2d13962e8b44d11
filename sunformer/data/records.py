"""Reads a source as records: a text or a chat, perhaps with a pair, a target or labels."""

import datetime
import itertools
import numbers
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from sunformer.data import readers, templates
from sunformer.data.column_names import NEGATIVES
from sunformer.data.columns import CHATS, ColumnRequest, ColumnRoles, column_key, tagged_words
from sunformer.data.conll import conll_rows
from sunformer.data.in_memory import Table
from sunformer.data.labels import clean_label, is_missing
from sunformer.data.messages import Messages, read_messages, read_tools
from sunformer.data.parquet import class_names, ids_to_names, parquet_rows, stored_class_names
from sunformer.data.readers import Notes
from sunformer.data.sources import IMAGE, Source
from sunformer.errors import UserError
from sunformer.files import JsonObject

_NOT_TEXT = (dict, list, bytes)
_SCALARS = (str, numbers.Number, datetime.date, datetime.time, datetime.timedelta, uuid.UUID)
_SEARCHED_ROWS = 256  # for one that has a label
_MAX_KEYS = 1024  # whose spellings are remembered
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    """One row or line of the data, before it is tokenized."""

    where: str  # the file and the line
    text: str | Messages
    target: str | None = None
    label: str | None = None
    cells: dict[str, str | None] | None = None  # for the template's fields; None is the label
    row: int = 0  # from 1 in its file, counting the rows that were passed over
    # The extra cells that `read_records` was asked to keep, as they are in the file.
    columns: Mapping[str, Any] = MappingProxyType({})
    pair: str | None = None
    labels: tuple[str, ...] | None = None  # if the label's cell is a list. `label` is then empty.
    words: tuple[str, ...] | None = None  # if the text's cell is a list. `text` has them joined.
    tools: list[JsonObject] | None = None

    @property
    def file(self) -> str:
        return self.where.rpartition(", ")[0]

    def filled(self, template: str, with_label: bool = False) -> str:
        """Fills the template from this record.

        The label goes in only `with_label`: a model that is to predict it must not be shown it.
        """
        assert isinstance(self.text, str)
        if not self.cells:
            return template.replace(templates.TEXT, self.text)
        label = (self.label or "") if with_label else None
        values = {field: label if cell is None else cell for field, cell in self.cells.items()}
        values = {field: value for field, value in values.items() if value is not None}
        return templates.fill(template, {"text": self.text} | values)  # type: ignore[arg-type]


def read_records(source: Source, notes: Notes, keep: Sequence[str] = ()) -> Iterator[Record]:
    """Yields the records of each file in turn. Plain text has one on each line."""
    if IMAGE in source.files.values():
        yield from _image_records(source, keep)
        return
    config, wanted = source.config, column_request(source, keep)
    names = [name.strip() for name in config.label_names.split(",")] if config.label_names else []
    for number, (path, format) in enumerate(source.files.items()):
        if format == "text":
            refuse_fields(source)
            if keep:
                raise UserError(f"{path} is plain text, and has no column {keep[0]!r} to keep")
            targets = source.targets[number] if source.targets else None
            yield from _line_records(path, targets, notes)
            continue
        rows = read_rows(source, path, wanted, notes)
        if optional := [name for name in keep if name in NEGATIVES and config.pair_column]:
            rows = _with_blanks(rows, optional)
        for record in _table_records(rows, wanted, notes):
            yield _with_names(record, names, source) if names else record


def column_request(source: Source, keep: Sequence[str] = ()) -> ColumnRequest:
    config = source.config
    named = config.text_column, config.target_column, config.label_column
    ignored = tuple(filter(None, map(column_key, (config.ignore_columns or "").split(","))))
    return ColumnRequest(
        named, source.preferred, config.template, tuple(keep), config.pair_column, ignored
    )


def read_rows(
    source: Source, path: Path, wanted: ColumnRequest, notes: Notes
) -> Iterator[readers.Row]:
    """Yields the rows of one of a source's tables."""
    format = source.files[path]
    if source.is_shards:
        raise UserError(f"{source.name} is shards of tokens, and this needs text")
    if format in ("csv", "tsv"):
        delimiter = "," if format == "csv" else "\t"
        return readers.table_rows(path, delimiter, wanted, notes, source.keeps_empty_rows)
    names_classes = source.names_classes and not source.config.label_names
    if format == "parquet":
        return parquet_rows(path, wanted, names_classes=names_classes)
    if format == "conll":
        return conll_rows(path, wanted)
    if source.table is None:
        rows = readers.json_rows(path)
    elif names_classes and source.table.metadata:
        rows = _with_class_names(source.table, wanted)
    else:
        rows = source.table.rows()
    return _with_empty_lists(_with_one_spelling(rows), wanted, notes)


def _stored_classes(table: Table, wanted: ColumnRequest) -> tuple[str, list[str]]:
    """Returns the labels' column, and any names that an Arrow schema has for its classes."""
    _, _, first = next(table.rows())
    column = wanted.label_among(tuple(first)) or ""
    return column, stored_class_names(table.metadata, column) or []


def _with_class_names(table: Table, wanted: ColumnRequest) -> Iterator[readers.Row]:
    column, classes = _stored_classes(table, wanted)
    for where, number, row in table.rows():
        if classes:
            row[column] = ids_to_names(row[column], classes)
        yield where, number, row


def schema_classes(source: Source) -> list[str]:
    """Returns the names that a source's Arrow schema has for its labels' classes, if any."""
    if source.table:
        return _stored_classes(source.table, column_request(source))[1]
    tables = [path for path, format in source.files.items() if format == "parquet"]
    return class_names(tables[0], column_request(source)) if tables else []


def has_class_names(source: Source, labels: Sequence[str]) -> bool:
    """Returns whether a model's labels, even if numeric, are the class names in a schema."""
    names = set(schema_classes(source))
    return bool(names) and (names <= set(labels) or names >= set(labels))


def _image_records(source: Source, keep: Sequence[str]) -> Iterator[Record]:
    """Yields a record for each image: its path as the text, and its top folder as the label."""
    config = source.config
    if column := next(filter(None, [*keep, config.text_column, config.label_column]), None):
        raise UserError(f"{source.name} has pictures, and so no column {column!r}")
    for row, (path, folders) in enumerate(source.folders().items(), start=1):
        label = clean_label(folders[0]) if folders else None
        yield Record(str(path), str(path), label=label, row=row)


def _with_names(record: Record, names: Sequence[str], source: Source) -> Record:
    """Replaces the numbers of classes, from 0, with their names."""

    def named(label: str) -> str:
        if label.isdecimal() and int(label) < len(names):
            return names[int(label)]
        if label and label not in names:
            raise UserError(
                f"{record.where}: the label {label!r:.40} is neither one of the {len(names)} "
                f"{source.setting('label_names')} nor the number of one, from 0"
            )
        return label

    if record.labels is not None:
        return record._replace(labels=tuple(map(named, record.labels)))
    return record._replace(label=record.label and named(record.label))


def refuse_fields(source: Source) -> None:
    """Raises if a plain text source's template lacks {text}, and so needs columns."""
    template = source.config.template
    if templates.TEXT not in template:
        raise UserError(
            f"{source.name} is plain text, and has no columns for the template {template!r}; give "
            f"a table, or a template with {templates.TEXT} in it"
        )


def _with_one_spelling(rows: Iterator[readers.Row]) -> Iterator[readers.Row]:
    """Spells each key as it first came, since records may differ in its case or spaces."""
    spellings: dict[str, str] = {}
    for where, number, row in rows:
        if len(spellings) < _MAX_KEYS:
            for key in row:
                spellings.setdefault(column_key(key), key)
        respelled = {spellings.get(column_key(key), key): cell for key, cell in row.items()}
        yield where, number, respelled if len(respelled) == len(row) else row


def _with_blanks(rows: Iterator[readers.Row], optional: Sequence[str]) -> Iterator[readers.Row]:
    """Gives each row an empty cell in the optional columns that it leaves out."""
    for where, number, row in rows:
        present = set(map(column_key, row))
        yield where, number, row | {x: None for x in optional if column_key(x) not in present}


def _with_empty_lists(
    rows: Iterator[readers.Row], wanted: ColumnRequest, notes: Notes
) -> Iterator[readers.Row]:
    """Fills in an empty list of labels where a JSON row leaves it out, as is common."""
    top, column = list[readers.Row](), None
    for where, number, row in itertools.islice(rows, _SEARCHED_ROWS):
        top.append((where, number, row))
        if column := wanted.label_among(tuple(row)):
            column = column if isinstance(row[column], list) else None
            break
    for where, number, row in itertools.chain(top, rows):
        if column and row.get(column) is None:
            notes[f"records have no {column!r}, which counts as an empty list"] += 1
            row[column] = []
        yield where, number, row


def _table_records(
    rows: Iterator[readers.Row], wanted: ColumnRequest, notes: Notes
) -> Iterator[Record]:
    """Converts rows to records. The first row decides the columns, and the others must agree."""
    first = None
    choices: dict[tuple[str, ...], ColumnRoles] = {}  # a small cache, by a row's column names
    for where, number, row in rows:
        try:
            if first is None:
                first = choose_columns(wanted, row)
                remarks = [first.describe(tuple(row)), *_unfilled(wanted.template, first)]
            columns = tuple(row)
            if (chosen := choices.get(columns)) is None:
                chosen = _check_same_columns(wanted.like(first).choose(columns), first)
                if len(choices) >= 64:
                    choices.clear()
                choices[columns] = chosen
            record = _record(where, number, row, chosen, wanted.template)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if record.label and is_missing(record.label):
            notes[f"records have the label {record.label!r}, which stands for none"] += 1
            record = record._replace(label="")
        for remark in remarks:
            notes[remark] += 1
        yield record


def choose_columns(wanted: ColumnRequest, row: readers.Cells) -> ColumnRoles:
    """Chooses the columns by a file's first row. A label for each word goes with the words."""
    chosen = wanted.choose(tuple(row))
    words, _ = tagged_words(tuple(row))
    if words and chosen.label and not wanted.named[0]:
        cell, labels = row[words], row[chosen.label]
        if isinstance(cell, list) and isinstance(labels, list) and len(cell) == len(labels):
            return chosen._replace(text=words)
    return chosen


def _unfilled(template: str, chosen: ColumnRoles) -> Iterator[str]:
    for field in filter(templates.looks_like_a_name, templates.fields(template)):
        if field not in chosen.fields:
            yield f"records have no input column {field!r}, so {{{field}}} stays in the template"


def _check_same_columns(chosen: ColumnRoles, first: ColumnRoles) -> ColumnRoles:
    """Returns `chosen`, after checking its target and template fields against the first row's."""
    if chosen.target and not first.target:
        raise UserError(f"it has a column {chosen.target!r}, which the first record lacks")
    if odd := sorted(chosen.fields.keys() ^ first.fields.keys()):
        raise UserError(f"the template's column {odd[0]!r} is in only some of the records")
    return chosen


def _record(
    where: str, number: int, row: readers.Cells, chosen: ColumnRoles, template: str
) -> Record:
    column, target, label, fields, extra, pair, tools, system = chosen
    cells = words = labels = None
    if label and isinstance(listed := row[label], list):
        labels = tuple(map(_label, listed))
    if fields:
        cells = {field: None if x == label else cell_text(x, row[x]) for field, x in fields.items()}
    if column is None:
        values = {field: cell for field, cell in (cells or {}).items() if cell is not None}
        is_blank = values and not any(map(str.strip, values.values()))
        text: str | Messages = "" if is_blank else templates.fill(template, values)
    elif isinstance(cell := row[column], list) and _are_words(cell, labels):
        words = tuple(cell_text(column, word) for word in cell)
        text = " ".join(words)
    elif is_chat(column, cell):
        text = cell_chat(cell, cell_text(system, row[system]) if system else "")
    else:
        text = cell_text(column, cell)
    return Record(
        where,
        text,
        None if target is None else _target(target, row[target]),
        None if label is None else _label(row[label]),
        cells,
        number,
        {name: row[name] for name in extra},
        None if pair is None else cell_text(pair, row[pair]),
        labels,
        words,
        read_tools(row[tools]) if tools and isinstance(text, list) else None,
    )


def all_text(sources: list[Source], as_stream: bool) -> Iterator[str]:
    """Yields all the text that could be tokenized, such as for building a character vocabulary."""
    for source in sources:
        if as_stream:
            yield from source.text()
            continue
        yield source.config.template.replace(templates.TEXT, "")
        for record in read_records(source, Notes()):
            yield f"{record.text}{record.target or ''}{record.label or ''}{record.pair or ''}"
            yield from filter(None, (record.cells or {}).values())


def _line_records(path: Path, targets: Path | None, notes: Notes) -> Iterator[Record]:
    """Yields a record for each line that is not blank, with the same line of `targets`, if any."""

    lines = readers.counted_lines(path, notes)
    if targets is None:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                yield Record(f"{path}, line {number}", line, row=number)
        return
    pairs = itertools.zip_longest(lines, readers.counted_lines(targets, notes), fillvalue="")
    for number, (text, target) in enumerate(pairs, start=1):
        if text.strip() and target.strip():
            yield Record(f"{path}, line {number}", text, target, row=number)
        elif text.strip() or target.strip():
            full, blank = (path, targets) if text.strip() else (targets, path)
            raise UserError(
                f"{blank}, line {number}: blank or missing, though {full} has text there; the two "
                "files must match line by line"
            )


def cell_text(column: str, cell: object) -> str:
    """Converts a cell to a validated string. None and NaN become empty."""
    if cell is not None and not isinstance(cell, _SCALARS):
        raise UserError(f"column {column!r} must hold text, and has a {type(cell).__name__}")
    text = "" if cell is None or cell != cell else str(cell)  # NaN is how pandas writes nothing
    if len(text) > readers.MAX_CHARACTERS:
        raise UserError(f"longer than the limit of {readers.MAX_CHARACTERS:,} characters")
    if not text.isascii() and _SURROGATE.search(text):
        raise UserError(f"column {column!r} has half of a surrogate pair, which is no character")
    return text


def _target(column: str, cell: object) -> str:
    """Converts a target cell to text. After a chat, it may be a list of one assistant's message."""
    if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], dict):
        cell = cell[0].get("content") if cell[0].get("role") == "assistant" else cell
    return cell_text(column, cell)


def _label(cell: object) -> str:
    """Converts a cell to a label, or to "" for none, which is an error only where one is needed."""
    if isinstance(cell, float):
        cell = int(cell) if cell.is_integer() else cell
    if isinstance(cell, _NOT_TEXT):
        return ""
    return clean_label(cell_text("label", cell))


def is_chat(column: str, cell: object) -> bool:
    if isinstance(cell, list):
        return not cell or not all(isinstance(x, str) for x in cell)
    return column_key(column) in CHATS


def _are_words(cell: list[object], labels: tuple[str, ...] | None) -> bool:
    return all(isinstance(x, str) for x in cell) and (bool(cell) or labels is not None)


def cell_chat(cell: object, system: str) -> Messages:
    """Converts a cell to validated messages, after `system` unless they have their own."""
    messages = read_messages(cell)
    if system.strip() and not any(x["role"] == "system" for x in messages):
        messages = [{"role": "system", "content": system}, *messages]
    return [x | {"content": cell_text("content", x["content"])} for x in messages]
