"""Finds the columns that a task would not read, and refuses those that it may not ignore."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sunformer.data import column_names as names
from sunformer.data.columns import ColumnRoles, column_key
from sunformer.data.conll import ENTITY_TAG
from sunformer.data.readers import Cells, Notes, lines
from sunformer.data.records import choose_columns, column_request, is_chat, read_rows
from sunformer.data.sources import IMAGE, Source
from sunformer.data.splits import is_split_name
from sunformer.errors import UserError

_SAMPLED_FILES, _SAMPLED_ROWS, _SAMPLED_LINES = 16, 10_000, 64
_MAX_CLASSES = 1000


class Columns(NamedTuple):
    """A table's columns: those that are read, and those that are left over."""

    chosen: ColumnRoles
    has_chats: bool
    has_words: bool  # whether a text is a list of them
    unread: list[str]  # without those that are bookkeeping, always empty, or to be ignored
    bookkeeping: list[str]  # identifiers and the like, by their names


def survey(source: Source) -> Columns | None:
    """Finds the columns of a source's first rows. None if it has no table with a row."""
    cells: Cells = {}  # the first of each column that is not empty
    wanted = column_request(source)
    first_location = None
    for path in _sampled_tables(source):
        rows = itertools.islice(read_rows(source, path, wanted, Notes()), _SAMPLED_ROWS)
        for where, _, row in rows:
            first_location = first_location or where
            cells |= {name: x for name, x in row.items() if _is_empty(cells.get(name))}
            if source.files[path] == "parquet":  # whose unused cells were not read
                cells |= {name: "?" for name, x in cells.items() if x is None}
                break
    if first_location is None:
        return None
    try:
        chosen = choose_columns(wanted, cells)
    except UserError as error:
        raise UserError(f"{first_location}: {error}") from None
    text = cells.get(chosen.text or "")
    has_chats = is_chat(chosen.text or "", text)
    has_words = isinstance(text, list) and not has_chats
    if not has_chats:
        chosen = chosen._replace(tools=None, system=None)

    unused = [name for name in cells if name not in chosen.used() and not wanted.ignores(name)]
    unread = [
        name
        for name in unused
        if not (_is_empty(cells[name]) or "*" in wanted.ignored)
        and not any(other.startswith(f"{name}.") for other in cells)  # its fields stand for it
    ]
    bookkeeping = [x for x in unread if x in names.IDENTIFIERS or x in names.BOOKKEEPING]
    unread = [name for name in unread if name not in bookkeeping]
    return Columns(chosen, has_chats, has_words, unread, bookkeeping)


def possible_targets(columns: Columns) -> list[str]:
    """Returns the unread columns that could be what the model is to predict."""
    harmless = [names.WEIGHTS, names.SPLITS, names.MORE_INPUT, names.PREFERENCES]
    return [name for name in columns.unread if not any(name in x for x in harmless)]


def possible_completions(source: Source, columns: Columns) -> list[str]:
    """Returns the unread columns that could be a language model's target, less corpus metadata."""
    if any(name in names.CORPUS for name in columns.unread):
        return []
    candidates = [name for name in possible_targets(columns) if name not in names.PROVENANCE]
    is_prompt = column_key(columns.chosen.text or "") == "prompt"
    return [name for name in candidates if is_prompt or _varies(source, name)]


def could_be_classes(source: Source, column: str) -> bool:
    """Returns whether a top-level column has a few values that repeat."""
    if "." in column:
        return False
    values, count = set[str](), 0
    for cell in _cells(source, column):
        values.add(str(cell))
        count += 1
        if len(values) > _MAX_CLASSES or (count > _SAMPLED_ROWS and len(values) > 1):
            break
    return 1 < len(values) <= min(count / 2, _MAX_CLASSES)


def refuse_unread(source: Source, columns: Columns, *, reads_label: bool) -> None:
    """Refuses an unread column that would change what carries the loss, or what the model sees."""
    chosen, config = columns.chosen, source.config

    def refuse(column: str, cause: str, remedy: str) -> None:
        raise UserError(
            f"{source.name} has a column {column!r}, {cause}; {remedy}, or set "
            f"{source.setting('ignore_columns')}={column!r} to go without it"
        )

    for name in columns.unread:
        if name in names.PREFERENCES and not config.target_column:
            remedy = f"set {source.setting('target_column')} to learn the chosen answers"
            cause = "and preferences are only for training a decoder on 'chosen' and 'rejected'"
            refuse(name, cause, remedy)
        is_input = name in names.MORE_INPUT or (reads_label and name in names.FIRST_OF_PAIR)
        if is_input and not config.text_column:
            remedy = f"name it in {source.setting('template')} or {source.setting('pair_column')}"
            refuse(name, "which the model would not see", remedy)
        if name in names.WEIGHTS and _varies(source, name):
            refuse(name, "and records have no weights here", "leave out the records of weight 0")
        if (name in names.SPLITS or _holds_splits(source, name)) and _varies(source, name):
            refuse(name, "whose splits would be mixed", "save each split as a file of its own")

    label = chosen.label
    has_answers = chosen.target or columns.has_chats
    is_unread = not reads_label and label not in chosen.fields.values()
    if label and is_unread and has_answers and _varies(source, label):
        refuse(label, "which may say that an answer is bad", "keep only the good answers")


def refuse_tables_as_text(source: Source) -> None:
    """Refuses plain text whose files all look like tables under another suffix."""
    if source.config.format != "auto" or source.targets:
        return
    formats = {_likely_format(path) for path in itertools.islice(source.files, _SAMPLED_FILES)}
    if len(formats) == 1 and (likely := formats.pop()):
        raise UserError(
            f"{source.name} is plain text by its suffix, but looks like a table; set "
            f"{source.setting('format')} to {likely}, or to text"
        )


def _likely_format(path: Path) -> str | None:
    """Guesses a table format from a file's first lines, or returns None for prose."""
    try:
        top = [x.strip() for x in itertools.islice(lines(path), _SAMPLED_LINES) if x.strip()]
    except UserError:  # running text may have lines of any length
        return None
    if len(top) < 4:
        return None
    if all(line.startswith("{") and line.endswith("}") for line in top):
        return "jsonl"
    if all(len(x.split()) > 1 and ENTITY_TAG.fullmatch(x.split()[-1]) for x in top):
        return "conll"
    tab_counts = {line.count("\t") for line in top}
    if len(tab_counts) == 1 and tab_counts != {0}:
        return "tsv"
    header = [column_key(name.strip('"')) for name in re.split("[,;|]", top[0])]
    return "csv" if len(header) > 1 and {"text", "label", "prompt"} & set(header) else None


def _sampled_tables(source: Source) -> list[Path]:
    tables = [path for path, format in source.files.items() if format not in ("text", IMAGE)]
    return tables[:: max(len(tables) // _SAMPLED_FILES, 1)]


def _is_empty(cell: object) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def _holds_splits(source: Source, column: str) -> bool:
    cells = itertools.islice(_cells(source, column), _SAMPLED_ROWS)
    return all(isinstance(x, str) and is_split_name(x) for x in cells)


def _varies(source: Source, column: str) -> bool:
    """Returns whether a column has two different values anywhere in the source."""
    values = _cells(source, column)
    first = next(values, None)
    return any(x != first for x in values)


def _cells(source: Source, column: str) -> Iterator[object]:
    """Yields a column's cells that are not empty, from every file."""
    for path, format in source.files.items():
        wanted = column_request(source, [column] if format == "parquet" else [])
        for _, _, row in read_rows(source, path, wanted, Notes()):
            if not _is_empty(row.get(column)):
                yield row[column]
