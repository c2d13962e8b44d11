"""Reads users' text files however they were saved, and writes ours whole or not at all."""

import collections
import contextlib
import functools
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

from sunformer.errors import UserError

PathName: TypeAlias = str | os.PathLike[str]
JsonObject: TypeAlias = dict[str, Any]  # whose keys, and their types, depend on what it is from
T = TypeVar("T")
_BLOCK = 1 << 20  # bytes or characters


def path_text(path: PathName, argument: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{argument} must be a str or a Path, got {path!r:.80}")
    return os.fspath(path)


@contextlib.contextmanager
def _open_text(
    path: Path, newline: str | None = None, errors: str = "strict"
) -> Iterator[io.TextIOWrapper]:
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            encoding = json.detect_encoding(file.peek(4))
            # With no mark, it names a byte order from where the NULs are, as in any binary file.
            encoding = "utf-8" if encoding.endswith(("-le", "-be")) else encoding
            with io.TextIOWrapper(file, encoding, errors, newline) as text:
                yield text
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def text_blocks(path: Path, newline: str | None = None) -> Iterator[str]:
    """A file in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark, and perhaps gzipped.

    `newline` is as for `open`: by default, line ends become \\n.
    """
    binary = UserError(
        f"{path} has NUL bytes, so it is binary, compressed other than by gzip, or UTF-16 with no "
        "byte-order mark; save it as UTF-8 text"
    )
    try:
        with _open_text(path, newline) as file:
            while block := file.read(_BLOCK):
                if file.encoding == "utf-8" and "\0" in block:
                    raise binary
                yield block
    except UnicodeDecodeError as error:
        if is_binary(path):
            raise binary from None
        raise UserError(
            f"{path}, line {_first_invalid_line(path)}: not valid {error.encoding.upper()}; save "
            "the file as UTF-8"
        ) from None


def _first_invalid_line(path: Path) -> int:
    with _open_text(path, errors="replace") as marked, _open_text(path, errors="ignore") as dropped:
        pairs = enumerate(itertools.zip_longest(marked, dropped), start=1)
        return next(number for number, (a, b) in pairs if a != b)


def is_binary(path: Path) -> bool:
    with _open_text(path) as file:
        blocks = iter(lambda: file.buffer.read(_BLOCK), b"")
        return file.encoding == "utf-8" and any(b"\0" in bytes(block) for block in blocks)


def decode_file(path: Path) -> str:
    return "".join(text_blocks(path))


def without_repeats(pairs: list[tuple[str, T]]) -> dict[str, T]:
    """Refuses a repeated key, of which JSON readers would silently keep one."""
    if len(found := dict(pairs)) < len(pairs):
        ((repeated, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise UserError(f"{repeated!r} appears twice; merge the two entries")
    return found


def take_version(stored: JsonObject, newest: int) -> int:
    """Removes and returns a file's format_version, which a file written by hand may leave out."""
    version = stored.pop("format_version", newest)
    if type(version) not in (int, float) or version < 1 or version % 1:
        raise UserError(f"format_version must be a whole number such as 1, got {version!r}")
    if version > newest:
        raise UserError(f"format_version {version!r} needs a newer sunformer")
    return int(version)


@contextlib.contextmanager
def replacing(path: Path, *, binary: bool = False) -> Iterator[IO]:
    """A file that takes the place of `path` once it is whole. Text may hold any file's name."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    as_text = functools.partial(partial.open, "w", encoding="utf-8", errors="backslashreplace")
    try:
        with partial.open("wb") if binary else as_text() as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)


def harmless(text: str) -> str:
    """For a terminal, which would obey control characters."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def valid_text(text: str) -> str:
    """A file's name may have bytes that are no characters, and cannot be encoded or drawn."""
    return text.encode(errors="replace").decode()


def cache_folder() -> Path:
    """For downloads, tokens, compiled programs and tuning results. Deleting it loses only time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sunformer")
