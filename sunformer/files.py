"""Reads users' text files however they were saved, and writes ours whole or not at all."""

import codecs
import os
from pathlib import Path
from typing import Any

from sunformer.errors import UserError

_MARKS = (  # UTF-32 first: its little-endian mark starts like UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)


class BinaryFile(UserError):
    """A file that is not text."""


def decode_file(path: Path) -> str:
    """A file in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark. Line ends become \\n."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for marks, name in _MARKS if content.startswith(marks)), "utf-8")
    if encoding == "utf-8" and b"\0" in content:
        raise BinaryFile(
            f"{path} has NUL bytes, so it is binary, compressed, or UTF-16 with no byte-order "
            "mark; save it as UTF-8 text"
        )
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"{path}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def take_version(stored: dict[str, Any], newest: int) -> None:
    """Removes a file's format_version, which a file written by hand may leave out."""
    version = stored.pop("format_version", newest)
    if type(version) not in (int, float) or version < 1 or version % 1:
        raise UserError(f"format_version must be a whole number such as 1, got {version!r}")
    if version > newest:
        raise UserError(f"format_version {version!r} needs a newer sunformer")


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_folder() -> Path:
    """For downloads, compiled programs and tuning results. Deleting it loses only time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sunformer")
