"""Tells apart what `train` takes as data: paths, records in memory, and dicts of arrays."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from sunformer.data.arrays import Columns
from sunformer.data.in_memory import Records, Table, as_table
from sunformer.data.sources import table_label
from sunformer.errors import UserError
from sunformer.files import PathName

Data: TypeAlias = PathName | Records | Columns


class DataArguments(NamedTuple):
    overrides: dict[str, object]  # with each path, and a label in place of each table
    tables: dict[str, Table]  # by the field whose path they replace
    arrays: tuple[Columns | None, Columns | None]  # for training, and for validation


def split_data_arguments(
    data: Data | None, validation_data: Data | None, overrides: Mapping[str, object] | None
) -> DataArguments:
    """Sorts `train`'s data by its kind. Records may also be the overrides of the paths' fields."""
    changes = dict(overrides or {})
    tables, arrays = {}, {}
    arguments: list[tuple[str, str, Any]] = [
        ("data", "data.path", data),
        ("validation_data", "data.validation_path", validation_data),
    ]
    for name, field, given in arguments:
        if isinstance(given, Mapping) or callable(given):
            arrays[name] = given
            continue
        if given is None:
            given = changes.get(field)
        elif field in changes:
            raise UserError(f"{name} takes the place of {field}; give only one of them")
        if isinstance(given, str | os.PathLike):
            changes[field] = os.fspath(given)
        elif given is not None:
            tables[field] = as_table(given, name)
            changes[field] = table_label(tables[field])
    return DataArguments(changes, tables, (arrays.get("data"), arrays.get("validation_data")))
