"""Reads a Parquet file's rows, with the class names that `datasets` stores in its schema."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sunformer.data.columns import ColumnRequest, tagged_words
from sunformer.data.readers import Row
from sunformer.errors import UserError

if TYPE_CHECKING:
    import pyarrow


def parquet_rows(path: Path, wanted: ColumnRequest, *, names_classes: bool = True) -> Iterator[Row]:
    """Yields the rows. Only the columns that are used are read, and the others hold None."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise UserError(f"{path} needs pyarrow: pip install 'sunformer[parquet]'") from None

    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            schema, numbers = file.schema_arrow, itertools.count(1)
            blank = dict.fromkeys([*schema.empty_table().flatten().column_names, *schema.names])
            try:
                chosen = wanted.choose(list(blank))
            except UserError as error:
                raise UserError(f"{path}: {error}") from None
            words = [x for x in tagged_words(list(blank))[:1] if x and chosen.label]
            used = list(dict.fromkeys([*chosen.used(), *words]))
            nested = list(filter(None, (chosen.text, chosen.tools)))
            label = chosen.label or ""
            classes = stored_class_names(schema.metadata or {}, label) if names_classes else None
            for batch in file.iter_batches(1024, columns=used):
                table = pyarrow.Table.from_batches([batch])
                columns = [
                    python_cells((table if x in schema.names else table.flatten())[x]) for x in used
                ]
                for row in zip(*columns, strict=True):
                    number = next(numbers)
                    values = dict(zip(used, row, strict=True))
                    values |= {name: without_nulls(values[name]) for name in nested}
                    if classes:
                        values[label] = ids_to_names(values[label], classes)
                    yield f"{path}, row {number}", number, blank | values
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def python_cells(column: "pyarrow.Array | pyarrow.ChunkedArray") -> list[object]:
    """Converts an Arrow column to Python's values."""
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):  # such as a time that is finer than Python's
        return column.cast("string").to_pylist()


def column_names(path: Path) -> list[str]:
    """Returns a file's columns, or an empty list if it cannot be read."""
    try:
        from pyarrow import parquet

        return parquet.read_schema(path).names
    except (ImportError, OSError, ValueError):  # reading its rows reports that
        return []


def class_names(path: Path, wanted: ColumnRequest) -> list[str]:
    """Returns the class names that a file stores for its label column, or an empty list."""
    try:
        from pyarrow import parquet

        schema = parquet.read_schema(path)
    except (ImportError, OSError, ValueError):  # reading its rows reports that
        return []
    return stored_class_names(schema.metadata or {}, wanted.label_among(schema.names) or "") or []


def without_nulls(cell: object) -> object:
    """Drops null fields from nested objects.

    Parquet gives an object every field that any row has, such as another call's arguments.
    """
    if isinstance(cell, dict):
        return {key: without_nulls(x) for key, x in cell.items() if x is not None}
    return list(map(without_nulls, cell)) if isinstance(cell, list) else cell


def stored_class_names(metadata: Mapping[bytes, bytes], column: str) -> list[str] | None:
    """Returns the class names of a column of `ClassLabel`s or of lists of them, or else None."""
    try:
        feature = json.loads(metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(map(str, feature["names"]))
    except (LookupError, ValueError, TypeError, AttributeError):  # it has none
        return None


def ids_to_names(cell: object, classes: Sequence[str]) -> object:
    """Maps class ids to names, and others to None: `datasets` writes -1 for no label."""
    if isinstance(cell, list):
        return [ids_to_names(x, classes) for x in cell]
    if not isinstance(cell, int):
        return cell
    return classes[cell] if 0 <= cell < len(classes) else None
