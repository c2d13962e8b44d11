"""Finds a table's two texts, its negatives and its score."""

import dataclasses
import itertools
from collections.abc import Sequence

from sunformer.data import column_names as names
from sunformer.data.columns import column_key
from sunformer.data.parquet import column_names
from sunformer.data.readers import Notes
from sunformer.data.records import column_request, read_rows
from sunformer.data.sources import Source

_IN_A_HEADER = ("query", "anchor", "question", "positive", "negative", "sentence1", "sentence2")
_SEARCHED_ROWS = 10_000


def header(source: Source, rows: int = 1) -> list[str]:
    """Returns the columns of a source's first rows, without ignored ones and bookkeeping."""
    path, format = next(iter(source.files.items()))
    wanted = column_request(source, _IN_A_HEADER)
    if format == "parquet":
        columns = column_names(path)
    elif format in ("text", "conll") or source.is_shards:
        columns = []
    else:
        top = itertools.islice(read_rows(source, path, wanted, Notes()), rows)
        columns = list(dict.fromkeys(name for _, _, row in top for name in row))
    ignored = names.IDENTIFIERS, names.BOOKKEEPING
    return [x for x in columns if not (wanted.ignores(x) or any(x in each for each in ignored))]


def negative_columns(source: Source) -> list[str]:
    """Returns the columns of negatives, which a JSON record may leave out."""
    config, columns = source.config, header(source, _SEARCHED_ROWS)
    named = {column_key(x) for x in (config.text_column, config.pair_column) if x}
    return [x for x in columns if x in names.NEGATIVES and column_key(x) not in named]


def with_pair_columns(source: Source, *, by_position: bool) -> Source | None:
    """Returns the source with its two texts and any score named, or None if they are not found.

    Those that the user named are kept. With `by_position`, any two columns will do, in their order.
    """
    if source.targets:
        return source
    config, columns = source.config, header(source)
    preferred = [_among(columns, name) for name in source.preferred]
    first = config.text_column or preferred[0]
    second = config.pair_column or config.target_column or preferred[1]
    score = config.label_column or preferred[2]
    taken = {column_key(x) for x in (first, second, score) if x}
    left = [x for x in columns if column_key(x) not in taken and x not in names.NEGATIVES]

    score = score or _only(left, names.SCORES)
    left = [x for x in left if x not in names.SCORES]
    first = first or _only(left, names.QUERIES)
    second = second or _only(left, names.POSITIVES) or _only(left, names.DOCUMENTS)
    left = [x for x in left if x not in (first, second)]
    if by_position and len(left) == [first, second].count(None):
        first = first or left.pop(0)
        second = second or left.pop(0)
    if not (first and second):
        return None
    found = dataclasses.replace(
        config, text_column=first, pair_column=second, label_column=score, target_column=None
    )
    return dataclasses.replace(source, config=found)


def _among(columns: Sequence[str], name: str | None) -> str | None:
    return next((x for x in columns if name and column_key(x) == column_key(name)), None)


def _only(columns: Sequence[str], kind: names.Names) -> str | None:
    found = [x for x in columns if x in kind]
    return found[0] if len(found) == 1 else None
