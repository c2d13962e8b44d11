"""Streams the rows of JSON, JSON Lines, CSV and TSV files."""

import collections
import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

from sunformer.data.columns import ColumnRequest, column_key
from sunformer.errors import UserError
from sunformer.files import text_blocks, without_repeats

MAX_CHARACTERS = 1 << 24  # in a line, or in a quoted cell
MAX_DEPTH = 64  # of JSON
_TOP_LINES = 30  # among which a header is looked for

Cells = dict[str, object]
# Where it is, its number from 1 among all of its file's rows, and its cells by column.
Row = tuple[str, int, Cells]
Notes = collections.Counter[str]  # what was passed over or changed, and how often

_NOT_SPACE = re.compile(r"\S")
_JSON = json.JSONDecoder(object_pairs_hook=without_repeats)


def lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """Yields a file's lines without their line endings. `newline` is as for `open`."""
    rest, number = "", 1
    for block in text_blocks(path, newline):
        found = (rest + block).split("\n")
        if len(found[0]) > MAX_CHARACTERS:
            raise UserError(
                f"{path}, line {number}: longer than the limit of {MAX_CHARACTERS:,} characters"
            )
        rest = found.pop()
        number += len(found)
        yield from found
    if rest:
        yield rest


def counted_lines(path: Path, notes: Notes) -> Iterator[str]:
    """Yields lines as `wc -l` counts them. A CR ends a line only if no LF separates any."""
    if not any("\n" in block.rstrip("\r\n") for block in text_blocks(path, "\n")):
        yield from lines(path)
        return
    for line in lines(path, "\n"):
        line = line.strip("\r")
        if "\r" in line:
            notes["lines have a CR inside them, which was kept as part of the text"] += 1
        yield line


def is_json_array(path: Path) -> bool:
    return bool(re.match(r"\s*\[\s*\{", next(text_blocks(path), "")))


def json_rows(path: Path) -> Iterator[Row]:
    """Yields the rows of a JSON array of objects, or of a JSON Lines file."""
    name = str(path)
    if is_json_array(path):
        for number, item in enumerate(_json_array(path), start=1):
            yield json_row(f"{name}, item {number}", number, item, may_be_deep=True)
        return
    for number, line in enumerate(lines(path), start=1):
        line = line.lstrip("\ufeff")  # concatenated files bring their byte-order marks along
        if not line.strip():
            continue
        where = f"{name}, line {number}"
        try:
            row = _JSON.decode(line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg} at column {error.colno}"
            raise UserError(f"{where}: not a whole JSON object ({cause})") from None
        except (RecursionError, ValueError) as error:
            raise _json_error(where, error) from None
        yield json_row(where, number, row, line.count("[") + line.count("{") > MAX_DEPTH)


def _json_array(path: Path) -> Iterator[object]:
    """Yields the items of one array, holding little more than an item at a time."""
    blocks = text_blocks(path)
    text = next(blocks)
    at = text.index("[") + 1
    lines_before = 0  # those of the text that has been dropped
    while True:
        try:
            item, end = _JSON.raw_decode(text, _skip_spaces(text, at))
            end = _skip_spaces(text, end)
            if text[end : end + 1] not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        except json.JSONDecodeError as error:
            # The item may only be cut short by the end of a block.
            is_too_long = len(text) - at > MAX_CHARACTERS
            more = None if is_too_long else next(blocks, None)
            if more is None:
                limit = f", or an item of over {MAX_CHARACTERS:,} characters" if is_too_long else ""
                raise UserError(
                    f"{path}, line {lines_before + error.lineno}: not one whole JSON array "
                    f"({error.msg}){limit}"
                ) from None
            lines_before += text.count("\n", 0, at)
            text, at = text[at:] + more, 0
            continue
        except (RecursionError, ValueError) as error:
            raise _json_error(str(path), error) from None
        yield item
        at = end + 1
        if text[end] == "]":
            break
    if any(rest.strip() for rest in itertools.chain([text[at:]], blocks)):
        line = lines_before + text.count("\n", 0, at) + 1
        raise UserError(f"{path}, line {line}: not one whole JSON array (more follows its end)")


def _skip_spaces(text: str, at: int) -> int:
    found = _NOT_SPACE.search(text, at)
    return found.start() if found else len(text)


def _json_error(where: str, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return UserError(f"{where}: nested deeper than the limit of {MAX_DEPTH}")
    return UserError(f"{where}: {error}")


def json_row(where: str, number: int, row: object, may_be_deep: bool) -> Row:
    """Checks that a value is an object, and makes columns of the fields of nested ones."""
    if not isinstance(row, dict):
        raise UserError(f'{where}: must be a JSON object, such as {{"text": "..."}}')
    if may_be_deep and _is_too_deep(row):
        raise _json_error(where, RecursionError())
    return where, number, _flatten(row) if dict in map(type, row.values()) else row


def _is_too_deep(value: Cells) -> bool:
    level: list[Cells | list[object]] = [value]
    for _ in range(MAX_DEPTH):
        if not level:
            break
        inner = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for x in itertools.chain(*inner) if isinstance(x, dict | list)]
    return bool(level)


def _flatten(row: Cells) -> Cells:
    """Adds the fields of a row's nested objects as columns, such as `translation.de`."""
    nested = ((name, cell) for name, cell in row.items() if isinstance(cell, dict))
    return {f"{name}.{key}": x for name, cell in nested for key, x in cell.items()} | row


class _Dialect(TypedDict, total=False):
    delimiter: str
    skipinitialspace: bool
    quoting: Literal[3]  # csv.QUOTE_NONE


class _Layout(NamedTuple):
    skipped: int  # lines above the header, or above the first row if there is none
    names: list[str]
    dialect: _Dialect
    has_header: bool = True


def table_rows(
    path: Path, usual: str, wanted: ColumnRequest, notes: Notes, keeps_empty: bool = False
) -> Iterator[Row]:
    """Yields a CSV or TSV file's rows, by the header and delimiter with most known columns.

    If columns are asked for by number, and no header has them, they are numbered from 1. With
    `keeps_empty`, a row of empty cells counts unless it is at the end, where spreadsheets add them.
    """
    name, known = str(path), wanted.known
    if (found := _find_header(path, usual, known)) is None:
        return
    skipped, header, dialect, has_header = _headerless_layout(path, usual, wanted, found) or found
    if above := sum(bool(x.strip(",;\t ")) for x in itertools.islice(lines(path), skipped)):
        notes["lines above a header were passed over"] += above
    for column, count in collections.Counter(header).items():
        if count > 1 and column_key(column) in known:
            raise UserError(f"{path}, line {skipped + 1}: there are {count} columns {column!r}")
    if dialect["delimiter"] == "\t" and _has_literal_quotes(path, skipped, len(header)):
        dialect["quoting"] = csv.QUOTE_NONE

    width = len(header)
    may_repeat = has_header and width > 1
    below = itertools.islice(_cells(path, skipped, dialect), has_header, None)
    empty: list[Row] = []
    for row, (number, cells) in enumerate(below, start=1):
        where = f"{name}, line {number}"
        if not any(map(str.strip, cells)) and not (cells == [""] and width == 1):
            if keeps_empty and len(cells) == width:
                empty.append((where, row, dict.fromkeys(header, "")))
            continue
        yield from empty
        empty.clear()
        is_alike = may_repeat and header[-1] in cells[-1]  # which spares most rows the comparison
        if is_alike and [cell.lstrip("\ufeff").strip() for cell in cells] == header:
            notes["repeats of a header were passed over"] += 1
            continue
        if len(cells) != width and (
            any(map(str.strip, cells[width:])) or any(header[len(cells) :])
        ):
            raise UserError(
                f"{where}: {len(cells)} cells under a {'header' if has_header else 'first row'} of "
                f"{width}; a cell with {dialect['delimiter']!r} or a line break in it needs double "
                "quotes around it"
            )
        yield where, row, dict(zip(header, cells, strict=False))


def _dialect(line: str, delimiter: str) -> _Dialect:
    spaced = delimiter != "\t" and 0 < line.count(f"{delimiter} ") == line.count(delimiter)
    return {"delimiter": delimiter, "skipinitialspace": spaced}


def _headerless_layout(
    path: Path, usual: str, wanted: ColumnRequest, best: _Layout
) -> _Layout | None:
    """Detects the layout of a headerless table, whose columns are asked for by number.

    `best` is the line that is most like a header. Returns None if it is one, or if columns are
    asked for by name.
    """
    asked = wanted.required or list(filter(None, wanted.preferred[:1]))
    if not asked or not all(re.fullmatch("[0-9]{1,3}", name) for name in asked):
        return None
    if _is_header(best, asked, wanted.known):
        return None
    top = [line[:65536] for line in itertools.islice(lines(path), _TOP_LINES)]
    skipped = int(bool(re.fullmatch('"?sep=."?', top[0])))  # Excel's note of the delimiter
    top = [line for line in top[skipped:] if line.strip(",;\t ")] or [""]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))

    def rated(delimiter: str) -> tuple[tuple[bool, float, bool], _Layout]:
        dialect = _dialect("\n".join([x for x in top if '"' not in x] or top), delimiter)
        widths = list(map(len, csv.reader(top, **dialect)))[: _TOP_LINES // 3]  # whole rows
        names = [str(n + 1) for n in range(widths[0])]
        even = widths.count(widths[0]) / len(widths)
        rank = len(names) >= max(map(int, asked)), even, len(names) > 1
        return rank, _Layout(skipped, names, dialect, has_header=False)

    return max(map(rated, usual + ",;\t|"), key=lambda x: x[0])[1]


def _is_header(line: _Layout, asked: Sequence[str], known: Collection[str]) -> bool:
    """Returns whether a line is a header, though the columns were asked for by number.

    Numbers can be names too, as pandas writes them, and a row of data may hold some.
    """
    keys = [key for key in map(column_key, line.names) if key]
    words = [key for key in keys if key in known and not key.isdecimal()]
    if set(asked) <= set(keys):
        counts_up = keys in ([str(n + first) for n in range(len(keys))] for first in (0, 1))
        are_positions = all(1 <= int(name) <= len(line.names) for name in asked)
        names_all = counts_up or len(set(asked)) > 1
        return (names_all and not line.skipped) or bool(words) or not are_positions
    return len(words) > 1 or (words == keys and not line.skipped)


def _find_header(path: Path, usual: str, known: Collection[str]) -> _Layout | None:
    """Picks the likeliest header line and delimiter, or returns None for a blank file."""
    found = []
    for number, line in enumerate(itertools.islice(lines(path), _TOP_LINES)):
        for delimiter in dict.fromkeys(usual + ",;\t|") if line.strip(",;\t ") else "":
            dialect = _dialect(line, delimiter)
            names = [name.strip() for name in next(csv.reader([line[:65536]], **dialect))]
            matches = len(set(map(column_key, names)).intersection(known))
            rank = matches, matches == len(names), matches and len(names), -number
            found.append((rank, _Layout(number, names, dialect)))
    if not found:
        return None
    (matches, *_), best = max(found, key=lambda x: x[0])
    above = (x for _, x in found if x.skipped < best.skipped)
    titles = (x.names for x in above if x.dialect["delimiter"] == best.dialect["delimiter"])
    # Below rows as full as itself, a line with one known word in it is a record, and not a header.
    if matches == 1 and any(sum(map(bool, x)) >= max(len(best.names), 2) for x in titles):
        return found[0][1]
    return best


def _cells(path: Path, skipped: int, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yields each CSV row's cells, with the number of its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    rest = (line + "\n" for line in itertools.islice(lines(path), skipped, None))
    reader = csv.reader(rest, strict=True, **dialect)
    number = skipped + 1
    try:
        for cells in reader:
            yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: a quoted cell is not closed properly ({error}); inside one, "
            'write a quote as ""'
        ) from None


def _has_literal_quotes(path: Path, skipped: int, width: int) -> bool:
    """Returns whether a TSV file's quotes are ordinary text.

    Spreadsheets quote its cells, and most programs do not. Quotes are only text if every line is a
    whole row, and reading them as quoting fails or joins lines.
    """
    if not any('"' in block for block in text_blocks(path)):
        return False
    rows = (line for line in itertools.islice(lines(path), skipped, None) if line.strip())
    if any(line.count("\t") != width - 1 for line in rows):
        return False
    try:
        cells = (cell for _, row in _cells(path, skipped, {"delimiter": "\t"}) for cell in row)
        return any("\n" in cell and width > 1 for cell in cells)
    except UserError:
        return True
