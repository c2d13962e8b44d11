"""Reads records that are in memory: a list, a pandas DataFrame or an Arrow table.

None of those libraries is imported for this, unless the caller's object needs it.
"""

import collections
import dataclasses
import enum
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

import numpy as np

from sunformer.data import parquet
from sunformer.data.readers import MAX_DEPTH, Cells, Row, json_row
from sunformer.errors import UserError

# A list of strings, chats or dicts, or a DataFrame, an Arrow table or one of their columns.
Records: TypeAlias = Iterable[Any]

_ROWS_AT_ONCE = 1024


@dataclasses.dataclass(frozen=True)
class Table:
    """Records in memory. Each time they are read, their cells become what JSON would hold."""

    name: str  # the argument that they came in
    size: int
    items: Callable[[], Iterator[object]]  # yields the rows, as the caller's objects
    metadata: Mapping[bytes, bytes] = dataclasses.field(default_factory=dict)  # an Arrow schema's

    def rows(self) -> Iterator[Row]:
        for number, item in enumerate(self.items(), start=1):
            where = f"{self.name}, row {number} (from 1)"
            try:
                cells = _cells(item)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            yield json_row(where, number, cells, may_be_deep=False)

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of the contents, by which the token cache knows them."""
        digest = hashlib.sha256(repr(dict(self.metadata)).encode())
        for _, _, cells in self.rows():
            digest.update(ascii(cells).encode())
        return digest.hexdigest()


def as_table(data: Records, name: str) -> Table:
    """Wraps the records that were passed as the argument `name`. A generator is read to its end."""
    table = _wrapped(data, name)
    if not table.size:
        raise UserError(f"{name} is empty: it has no records")
    return table


def refuse_file_names(table: Table) -> None:
    """Refuses a list of files, whose names would be taken for texts."""
    if all(isinstance(x, str | os.PathLike) and os.path.isfile(x) for x in table.items()):  # noqa: PTH113, which raises for a long text
        raise UserError(
            f"{table.name} is a list of files' names; to read the files, give their folder or a "
            'glob, and to take the names for texts, give each as {"text": ...}'
        )


def _wrapped(data: Any, name: str) -> Table:
    if _is_instance(data, "pandas", "DataFrame"):
        return _from_pandas(data, name)
    if _is_instance(data, "datasets", "Dataset"):
        return _from_arrow(data.with_format("arrow")[:], name)
    if hasattr(data, "__arrow_c_stream__") and hasattr(type(data), "schema"):  # Polars' too
        return _from_arrow(data, name)
    if isinstance(data, Mapping):
        raise UserError(
            f"{name} is a dict; give a list with a dict for each record, or a DataFrame of columns"
        )
    if isinstance(data, bytes | Set) or not isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be a path, a list, a DataFrame or an Arrow table, got {data!r:.80}"
        )
    items = data.to_pylist() if hasattr(data, "to_pylist") else list(data)
    return Table(name, len(items), lambda: iter(items))


def _is_instance(value: object, module: str, name: str) -> bool:
    """Is `isinstance`, without importing a module that the caller has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _from_pandas(frame: Any, name: str) -> Table:
    """Wraps a DataFrame. An index with a name counts as a column, and one without is left out."""
    levels = [x for x in frame.index.names if x is not None and x not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    columns = [
        ".".join(str(part) for part in x if part != "") if isinstance(x, tuple) else str(x)
        for x in frame.columns
    ]
    _refuse_repeats(columns, name)

    def items() -> Iterator[object]:
        for row in frame.itertuples(index=False, name=None):
            yield dict(zip(columns, row, strict=True))

    return Table(name, len(frame) if columns else 0, items)


def _from_arrow(data: Any, name: str) -> Table:
    try:
        import pyarrow
    except ImportError:
        raise UserError(f"{name} needs pyarrow: pip install 'sunformer[parquet]'") from None
    table = pyarrow.table(data)
    _refuse_repeats(table.column_names, name)

    def items() -> Iterator[object]:
        for batch in table.to_batches(_ROWS_AT_ONCE):
            for row in zip(*map(parquet.python_cells, batch.columns), strict=True):
                yield dict(zip(table.column_names, map(parquet.without_nulls, row), strict=True))

    return Table(name, table.num_rows, items, table.schema.metadata or {})


def _refuse_repeats(columns: Sequence[str], name: str) -> None:
    for column, count in collections.Counter(columns).items():
        if count > 1:
            raise UserError(f"{name} has {count} columns {column!r}; rename or drop the others")


def _cells(item: object) -> Cells:
    """Converts an item to a row: a string is the column `text`, and a chat is `messages`."""
    value = _plain(item._asdict() if hasattr(item, "_asdict") else item, MAX_DEPTH)
    if isinstance(value, dict):
        return value
    if value is None or isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and all(isinstance(x, dict) for x in value):
        return {"messages": value}
    raise UserError(f'must be a string, a chat or a dict such as {{"text": ...}}, got {item!r:.60}')


def _plain(value: Any, depth: int) -> object:
    """Converts NumPy's and pandas' values to Python's, and each kind of missing value to None."""
    if type(value) in (str, int, bool, type(None)):
        return value
    if isinstance(value, float):
        return None if value != value else float(value)
    if depth < 0:
        raise UserError(f"nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, Mapping):
        return {str(key): _plain(x, depth - 1) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(x, depth - 1) for x in value]
    if isinstance(value, Set):  # whose order differs from one process to the next
        return sorted((_plain(x, depth - 1) for x in value), key=str)
    if isinstance(value, enum.Enum):
        return _plain(value.value, depth - 1)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.datetime64 | np.timedelta64):  # whose `tolist` may give nanoseconds
        return None if np.isnat(value) else str(value)
    if hasattr(value, "tolist"):  # a scalar or an array, as pandas makes of Parquet's lists
        return parquet.without_nulls(_plain(value.tolist(), depth - 1))
    if type(value).__module__.partition(".")[0] == "pandas":
        if sys.modules["pandas"].isna(value) is True:
            return None
        return value if hasattr(value, "to_numpy") else str(value)  # a time stays one
    return value
