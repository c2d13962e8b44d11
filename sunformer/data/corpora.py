"""Corpora that `data.path` can name as `corpus:NAME`."""

import hashlib
import logging
import os
import sysconfig
import tempfile
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from sunformer.errors import UserError
from sunformer.files import cache_folder

PREFIX = "corpus:"
log = logging.getLogger("sunformer")


class Download(NamedTuple):
    file: str  # below SUNFORMER_DATA, or below the cache
    url: str
    sha256: str


DOWNLOADS = {
    "tinyshakespeare": Download(
        "tinyshakespeare/input.txt",
        "https://raw.githubusercontent.com/karpathy/char-rnn/"
        "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    ),
}


def corpus_files(name: str) -> list[Path]:
    if name == "stdlib":  # the top level alone, which leaves out tests and installed packages
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    if name not in DOWNLOADS:
        known = ", ".join(PREFIX + known for known in ("stdlib", *DOWNLOADS))
        raise UserError(f"there is no corpus {name!r}; use a path, or one of {known}")
    return [_fetch(DOWNLOADS[name])]


def _fetch(download: Download) -> Path:
    folder = os.environ.get("SUNFORMER_DATA")
    if folder and (own := Path(folder, download.file)).is_file():
        _check(own.read_bytes(), download, f"{own} (replace it, or name it in data.path)")
        return own

    path = cache_folder() / download.file
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == download.sha256:
        return path
    log.info("Downloading %s to %s", download.url, path)
    try:
        with urllib.request.urlopen(download.url, timeout=60) as response:
            content = response.read()
    except (OSError, HTTPException) as error:
        raise UserError(
            f"could not download {download.url} ({error}); save it as {download.file} in a "
            "folder and set SUNFORMER_DATA to that folder, or set data.path"
        ) from None
    _check(content, download, f"the download from {download.url}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        partial.write(content)
    Path(partial.name).replace(path)
    return path


def _check(content: bytes, download: Download, what: str) -> None:
    if (found := hashlib.sha256(content).hexdigest()) != download.sha256:
        raise UserError(f"wrong sha256 for {what}: expected {download.sha256}, got {found}")
