"""Reads the text in a file, a folder or a named corpus."""

import logging
from pathlib import Path

from sunformer.data import corpora
from sunformer.errors import UserError
from sunformer.files import BinaryFile, decode_file

log = logging.getLogger("sunformer")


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
        except BinaryFile:
            binary.append(str(path))
    if binary:
        shown = ", ".join(binary[:5]) + (", ..." if len(binary) > 5 else "")
        log.warning("Left out %d files that have NUL bytes: %s", len(binary), shown)
    return texts
