"""usage: sunformer predict --model=M --data=PATH --out=FILE [--keep=COLUMN ...]

Writes a label and its probabilities, or an output text, for each row and in their order. FILE is
JSON Lines, unless it ends in .csv or .tsv. Each has the number of its row in PATH, and the columns
named by --keep.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from sunformer.cli.shared import DATA_HELP, MODEL_HELP, POLICY_HELP, SEARCH_HELP, Flags
from sunformer.data.cache import report
from sunformer.data.readers import Notes
from sunformer.data.records import Record, read_records
from sunformer.errors import UserError
from sunformer.files import replacing
from sunformer.infer.prediction import predictions
from sunformer.store.workdir import to_json_text

_OWN_COLUMNS = re.compile(r"file|row|text|label|output|probabilities|probability_.*")
# What a spreadsheet would run: anything that starts like a formula, other than a plain number.
_FORMULA = re.compile(r"(?![-+][0-9]+(\.[0-9]+)?\Z)(\s*[-+=@＋－＝＠]|[\t\r])")


def describe() -> str:
    return f"{__doc__}\n{MODEL_HELP}{POLICY_HELP}{DATA_HELP}{SEARCH_HELP}"


def run(arguments: Sequence[str]) -> None:
    flags = Flags("model", "data", "out").with_data().with_search(128).texts("keep")
    keep = flags.parse(arguments).keep
    model, notes = flags.model(), Notes()
    source, labels = flags.source("data", model), model.architecture.labels
    path = flags.out_file(source)
    if not (count := sum(1 for _ in read_records(source, notes, keep))):  # finds faults first
        raise UserError(f"{source.name} is empty: it has no records")

    def rows() -> Iterator[dict[str, Any]]:
        records, template = read_records(source, Notes(), keep), source.config.template
        for record, found in predictions(model, records, template, notes, **flags.search()):
            row = _origin(record, with_file=len(source.files) > 1) | {"text": record.text}
            if not labels:
                yield row | {"output": found}
                continue
            each = dict(zip(labels, found.tolist(), strict=True))
            yield row | {"label": labels[found.argmax()], "probabilities": each}

    with replacing(path) as file:
        if delimiter := {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower()):
            _write_table(file, rows(), delimiter)
        else:
            file.writelines(_as_json(row) + "\n" for row in rows())
    report(source, notes)
    print(to_json_text({"rows": count, "out": str(path)}))


def _origin(record: Record, with_file: bool) -> dict[str, Any]:
    """What joins a result to its input. A kept column gives way to one of ours of its name."""
    cells: dict[str, Any] = {"row": record.row} | ({"file": record.file} if with_file else {})
    for name, cell in (record.kept or {}).items():
        own = f"input_{name}" if _OWN_COLUMNS.fullmatch(name) else name
        cells[own] = cell if cell == cell else None  # JSON has no NaN
    return cells


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)  # Parquet has dates and decimals


def _write_table(file: IO[str], rows: Iterator[dict[str, Any]], delimiter: str) -> None:
    """The input's text is left out, unless its column is kept."""

    def write(cells: Iterable[object]) -> None:
        # The writer quotes only the line breaks that are in its own line end, so that has both.
        csv.writer(line := io.StringIO(), delimiter=delimiter).writerow(map(_as_cell, cells))
        file.write(line.getvalue().removesuffix("\r\n") + "\n")

    for number, row in enumerate(rows):
        cells = {name: x for name, x in row.items() if name not in ("text", "probabilities")}
        cells |= {f"probability_{k}": x for k, x in row.get("probabilities", {}).items()}
        if not number:
            write(cells.keys())
        write(cells.values())


def _as_cell(value: object) -> object:
    """An apostrophe tells a spreadsheet that a cell is text."""
    if isinstance(value, dict | list):
        return _as_json(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
