"""Reads the text in a file, a folder or a named corpus."""

import codecs
import logging
from pathlib import Path

from sunformer.data import corpora
from sunformer.errors import UserError

log = logging.getLogger("sunformer")

_MARKS = (  # UTF-32 first: its little-endian mark starts like UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)


class _Binary(UserError):
    pass


def decode_file(path: Path) -> str:
    """A file in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark. Line ends become \\n."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for marks, name in _MARKS if content.startswith(marks)), "utf-8")
    if encoding == "utf-8" and b"\0" in content:
        raise _Binary(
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


def read_text(path: str, field: str) -> str:
    """All the text that `path` names, with files in order of name and each starting a new line.

    `field` is the setting that the path came from, for errors.
    """
    if path.startswith(corpora.PREFIX):
        texts = list(map(decode_file, corpora.corpus_files(path.removeprefix(corpora.PREFIX))))
    elif not path or not (place := Path(path).expanduser()).exists():
        raise UserError(f"{field}={path!r} does not exist; give a text file or a folder")
    else:
        texts = _read_folder(place) if place.is_dir() else [decode_file(place)]
    texts = [text for text in texts if text]
    if not texts:
        raise UserError(f"{field}={path!r} is empty; give a file or a folder with text in it")
    return "".join([t if t.endswith("\n") else t + "\n" for t in texts[:-1]] + texts[-1:])


def _read_folder(folder: Path) -> list[str]:
    """Every file below the folder, but for hidden ones. Binary ones are left out and reported."""
    texts, binary = [], []
    for path in sorted(folder.rglob("*")):
        if path.is_dir() or any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        try:
            texts.append(decode_file(path))
        except _Binary:
            binary.append(str(path))
    if binary:
        shown = ", ".join(binary[:5]) + (", ..." if len(binary) > 5 else "")
        log.warning("Left out %d files that have NUL bytes: %s", len(binary), shown)
    return texts
