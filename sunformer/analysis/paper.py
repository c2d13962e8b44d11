"""Writes a report's figures as SVG and PDF, and its tables as CSV, for a paper."""

import contextlib
import csv
import hashlib
import io
import itertools
import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from sunformer.analysis.page import Rows
from sunformer.checkpoints.workdir import write_json
from sunformer.errors import UserError
from sunformer.files import replacing, spreadsheet_text, take_version, valid_text

FORMAT_VERSION = 1
MANIFEST = ".sunformer-paper.json"  # the SHA-256 of each file that was written, by name
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_LONGEST_STEM = 80


def write(folder: Path, parts: Mapping[str, Figure | Rows]) -> list[str]:
    """Writes each part to files that are named after its caption, and returns their names.

    They take the place of those that an earlier call wrote there. A file that someone else wrote or
    has changed is never replaced or removed.
    """
    files: dict[str, bytes] = {}
    stems: set[str] = set()
    for caption, part in parts.items():
        stem = _unused(file_stem(caption), stems)
        stems.add(stem)
        if isinstance(part, Figure):
            files |= {f"{stem}.{format}": _drawn(part, format) for format in _UNDATED}
        elif part:
            files[f"{stem}.csv"] = csv_text(part).encode()
    try:
        _replace(folder, files)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    return list(files)


def _replace(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    earlier = _read_manifest(folder)
    found = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.iterdir()
        if path.name in files or path.name in earlier
    }
    for name in files:
        if name in found and found[name] not in (earlier.get(name), digests[name]):
            raise UserError(
                f"{folder / name} is not as sunformer wrote it, and would be replaced; "
                "move it, or use another folder"
            )
    for name, digest in found.items():
        if digest == earlier.get(name):
            (folder / name).unlink()
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "files": digests})
    for name, content in files.items():
        with replacing(folder / name, binary=True) as file:
            file.write(content)


def _read_manifest(folder: Path) -> dict[str, str]:
    """Returns the digests of the files that were written before, or none if that is unreadable."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads((folder / MANIFEST).read_bytes())
        take_version(stored, FORMAT_VERSION)
        return dict(stored["files"])
    return {}


def file_stem(caption: str) -> str:
    """Returns a name that any file system and LaTeX take: lower-case ASCII words with hyphens."""
    return "-".join(re.findall(r"[a-z0-9]+", caption.lower()))[:_LONGEST_STEM] or "results"


def _unused(stem: str, taken: Collection[str]) -> str:
    numbered = (f"{stem}-{number}" for number in itertools.count(2))
    return next(x for x in itertools.chain([stem], numbered) if x not in taken)


def _drawn(figure: Figure, format: str) -> bytes:
    image = io.BytesIO()
    # Publishers refuse the default, Type 3 fonts. With a fixed salt and no date, equal figures give
    # equal files.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "sunformer"}):
        figure.savefig(image, format=format, metadata=_UNDATED[format])
    return image.getvalue()


def csv_text(rows: Rows) -> str:
    """Renders rows as CSV, with every digit of a number, and no text that would be a formula."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column, "")) for column in columns] for row in rows)
    return valid_text(text.getvalue())


def _cell(value: object) -> object:
    if value is None or isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, int | float):
        return "" if math.isnan(value) else value
    return spreadsheet_text(str(value))
