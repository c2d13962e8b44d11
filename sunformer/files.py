"""Reads users' text files however they were saved, and writes ours whole or not at all."""

import atexit
import collections
import contextlib
import functools
import gzip
import io
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

from sunformer.cleanup import cleaning_up
from sunformer.errors import UserError

PathName: TypeAlias = str | os.PathLike[str]
JsonObject: TypeAlias = dict[str, Any]  # whose keys, and their types, depend on what it is from
T = TypeVar("T")
_BLOCK = 1 << 20  # bytes or characters
# What a spreadsheet would run: anything that starts like a formula, other than a plain number.
_FORMULA = re.compile(r"(?![-+][0-9]+(\.[0-9]+)?\Z)(\s*[-+=@＋－＝＠]|[\t\r])")


def path_text(path: PathName, argument: str) -> str:
    """Returns a path as a str, or raises a TypeError that names `argument`."""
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
    """Yields a file's text in blocks.

    The file is in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark, and may be gzipped.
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
    """Returns whether a file has NUL bytes and no UTF-16 or UTF-32 byte-order mark."""
    with _open_text(path) as file:
        blocks = iter(lambda: file.buffer.read(_BLOCK), b"")
        return file.encoding == "utf-8" and any(b"\0" in bytes(block) for block in blocks)


def decode_file(path: Path) -> str:
    return "".join(text_blocks(path))


def without_repeats(pairs: list[tuple[str, T]]) -> dict[str, T]:
    """Builds a dict, and refuses a repeated key, of which JSON readers would silently keep one."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((repeated, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise UserError(f"{repeated!r} appears twice; merge the two entries")
    return entries


def take_version(stored: JsonObject, newest: int) -> int:
    """Removes and returns a file's format_version, which a file written by hand may leave out."""
    version = stored.pop("format_version", newest)
    if type(version) not in (int, float) or version < 1 or version % 1:
        raise UserError(f"format_version must be a whole number such as 1, got {version!r}")
    if version > newest:
        raise UserError(f"format_version {version!r} needs a newer sunformer")
    return int(version)


@contextlib.contextmanager
def replacing(path: Path, *, binary: bool = False, private: bool = False) -> Iterator[IO]:
    """Opens a temporary file that atomically replaces `path` when the block ends with no error.

    It gets the permissions of the file that it replaces, or 0600 if it is `private`. Text may hold
    any file's name.
    """
    # Not named by the pid, which processes in different containers share.
    partial = path.with_name(f".{path.name[:40]}.{os.urandom(8).hex()}.partial")
    opener = functools.partial(os.open, mode=0o600 if private else 0o666)
    text = {} if binary else {"encoding": "utf-8", "errors": "backslashreplace"}
    with cleaning_up(lambda: partial.unlink(missing_ok=True)):
        with open(partial, "xb" if binary else "x", opener=opener, **text) as file:  # type: ignore[call-overload]
            if not private:
                with contextlib.suppress(OSError):  # nothing is replaced, or there are no modes
                    partial.chmod(path.stat().st_mode & 0o777)
            yield file
        partial.replace(path)


def write_atomically(path: Path, text: str, *, private: bool = False) -> None:
    with replacing(path, private=private) as file:
        file.write(text)


def harmless(text: str) -> str:
    """Replaces control characters, which a terminal would obey, with U+FFFD."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def spreadsheet_text(text: str) -> str:
    """Puts an apostrophe before a cell's text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def valid_text(text: str) -> str:
    """Replaces lone surrogates, as in a file's name, since they cannot be encoded or drawn."""
    return text.encode(errors="replace").decode()


def cache_folder(*names: str) -> Path:
    """Returns the folder for downloads, tokens, programs and weights, or `names` inside it.

    Only this user can open it: it is made with mode 0700, and a wider one is narrowed. If that
    cannot be done, as in another user's folder, a temporary one stands in. A read-only cache is
    returned as it is, even if it does not exist, so callers must expect writing to fail. Deleting
    it loses only time.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sunformer")
    with contextlib.suppress(OSError):
        root.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not _make_private(root):
        root = _temporary_cache(root)
    folder = root
    for name in names:
        folder /= name
        with contextlib.suppress(OSError):
            folder.mkdir(0o700)
    return folder


def others_can_write(status: os.stat_result) -> bool:
    """Returns whether anyone but this user and root can change the file or folder."""
    return status.st_uid not in (os.geteuid(), 0) or bool(status.st_mode & 0o022)


def _make_private(folder: Path) -> bool:
    """Makes or narrows a folder to 0700. Returns whether others can neither change nor read it."""
    with contextlib.suppress(OSError):
        folder.mkdir(0o700)
    try:
        status = folder.stat()
    except OSError:
        return True
    is_mine = status.st_uid == os.geteuid()
    if is_mine and status.st_mode & 0o077 and folder.is_dir():
        with contextlib.suppress(OSError):
            folder.chmod(status.st_mode & 0o700)
            status = folder.stat()
    if is_mine and not status.st_mode & 0o077:
        return True
    is_writable = folder.is_dir() and os.access(folder, os.W_OK)
    return not is_writable and not others_can_write(status)


@functools.cache
def _temporary_cache(folder: Path) -> Path:
    """Warns, once, and returns a temporary folder to use in place of `folder`."""
    logging.getLogger("sunformer").warning(
        "Nothing is cached between runs, since %s cannot be closed to other users; set "
        "XDG_CACHE_HOME to a folder of your own",
        folder,
    )
    temporary = tempfile.mkdtemp(prefix="sunformer-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)
