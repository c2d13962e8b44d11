"""`sunformer.predict`, which `sunformer predict` calls, and the files that it writes."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack, overload

from sunformer.data.cache import report
from sunformer.data.in_memory import Records
from sunformer.data.readers import Notes
from sunformer.data.records import Record, read_records
from sunformer.data.sources import IMAGE
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject, PathName, spreadsheet_text
from sunformer.inference.model import Model
from sunformer.inference.prediction import predictions
from sunformer.jobs.inputs import Options, loaded, open_data, split_options
from sunformer.jobs.outputs import inputs_of, out_file, writing
from sunformer.logs import log_shown
from sunformer.precision.policy import Policy
from sunformer.tasks.choice import choose_task
from sunformer.tasks.classification import Classification

_OWN_COLUMNS = re.compile(r"file|row|text|label|output|probabilities|probability_.*")


@overload
def predict(
    model: Model | PathName, data: PathName | Records, out: None = None, **arguments: Any
) -> list[JsonObject]: ...
@overload
def predict(
    model: Model | PathName, data: PathName | Records, out: PathName, **arguments: Any
) -> JsonObject: ...
@log_shown()  # type: ignore[misc]  # the overloads do not list the options
def predict(
    model: Model | PathName,
    data: PathName | Records,
    out: PathName | None = None,
    *,
    keep: str | Sequence[str] = (),
    mistakes: bool = False,
    policy: Policy | str | None = None,
    **options: Unpack[Options],
) -> list[JsonObject] | JsonObject:
    """Predicts labels, a score or an output text for each row, and returns a dict for each.

    With `out` it writes them there, and returns `rows` and `out`.

    Args:
      model: a hub name, a folder in that format, a run's workdir, or from `load_model`.
      data: a file, a folder or a glob, or a list, a DataFrame or an Arrow table.
      out: a file of JSON Lines, unless its name ends in .csv or .tsv. A link, a pipe or
        /dev/stdout is written through.
      keep: the columns of `data` to copy to each result.
      mistakes: gives only the rows whose labels in `data` are not the predicted ones.
      policy: as for `load_model`, unless the model is loaded already.
      options: the columns, `template` and `format` of the data, and `generate`'s settings.
    """
    reading, search = split_options(options)
    model = loaded(model, policy)
    if model.architecture.embeds:
        raise UserError(f"{model.source.name} gives a vector for each text; use `embed`")
    notes = Notes()
    keep = [keep] if isinstance(keep, str) else keep
    source, a = open_data(model, data, reading), model.architecture
    task = _with_classes(model) if mistakes else None
    if task and not a.reads_images:
        _, source = choose_task(model.task.name, a, source)
    path = None if out is None else out_file(out, inputs_of(model.source, source, policy))
    delimiter = None if path is None else {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower())
    count = 0
    found: dict[str, None] = {}  # the different labels, in order
    for record in read_records(source, notes, keep):  # finds faults first
        count += 1
        if task:
            found[_label(task, record)] = None
    if not count:
        raise UserError(f"{source.name} is empty: it has no records")
    answers = dict(zip(found, task.expected(list(found), a.labels), strict=True)) if task else {}
    with_file = len(source.files) > 1 and IMAGE not in source.files.values()

    def rows() -> Iterator[JsonObject]:
        records, template = read_records(source, Notes(), keep), source.config.template
        for record, own in predictions(model, records, template, notes, **search):
            if task:
                own = {"expected": answers[task.label(record)]} | own
            texts = {"text": record.text} | ({} if record.pair is None else {"pair": record.pair})
            texts = {} if delimiter else texts  # a table has them only if their columns are kept
            texts = {"path": record.text} if a.reads_images else texts
            yield _origin(record, texts | own, with_file) | texts | own

    def is_wanted(row: JsonObject) -> bool:
        return not task or row["expected"] != row.get("label", row.get("labels"))

    if path is None:
        results = list(filter(is_wanted, rows()))
        report(source, notes)
        return results
    written = _write(path, rows(), is_wanted, delimiter)
    report(source, notes)
    return {"rows": count} | ({"mistakes": written} if task else {}) | {"out": str(path)}


def _write(
    path: Path,
    rows: Iterable[JsonObject],
    is_wanted: Callable[[JsonObject], bool],
    delimiter: str | None,
) -> int:
    """Writes the wanted rows, and returns their number. A table has its header even with none."""
    written = 0
    with writing(path) as file:
        for number, row in enumerate(rows):
            if delimiter and not number:
                file.write(_table_line(_flat(row).keys(), delimiter))
            if not is_wanted(row):
                continue
            written += 1
            if delimiter:
                file.write(_table_line(_flat(row).values(), delimiter))
            else:
                file.write(_as_json(row) + "\n")
    return written


def _with_classes(model: Model) -> Classification:
    """Returns the model's task, and refuses one whose answers are not right or wrong."""
    if not isinstance(model.task, Classification):
        raise UserError(
            f"{argument('mistakes')} needs classes, and the task {model.task.name} has none"
        )
    return model.task


def _label(task: Classification, record: Record) -> str:
    try:
        return task.label(record)
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def _origin(record: Record, result: JsonObject, with_file: bool) -> JsonObject:
    """Returns the cells that join a result to its input: row, file and the kept columns.

    A kept column whose name is one of ours gets the prefix `input_`.
    """
    cells: JsonObject = {"row": record.row} | ({"file": record.file} if with_file else {})
    for name, cell in record.columns.items():
        own = f"input_{name}" if name in result or _OWN_COLUMNS.fullmatch(name) else name
        cells[own] = cell if cell == cell else None  # JSON has no NaN
    return cells


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)  # Parquet has dates and decimals


def _flat(row: JsonObject) -> JsonObject:
    """Returns the row with a column for each class's probability."""
    cells = {name: x for name, x in row.items() if name != "probabilities"}
    return cells | {f"probability_{k}": x for k, x in row.get("probabilities", {}).items()}


def _table_line(cells: Iterable[object], delimiter: str) -> str:
    # The writer quotes only the line breaks that are in its own line end, so that has both.
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(map(_as_cell, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _as_cell(value: object) -> object:
    """Formats a CSV cell. What a spreadsheet would run as a formula gets an apostrophe first."""
    if isinstance(value, dict | list):
        return _as_json(value)
    return spreadsheet_text(value) if isinstance(value, str) else value
