"""Corpora that `data.path` can name as `corpus:NAME`."""

import hashlib
import logging
import os
import sysconfig
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from sunformer.data.scratch import temporary_folder
from sunformer.errors import UserError
from sunformer.files import cache_folder, replacing

PREFIX = "corpus:"
log = logging.getLogger("sunformer")


class Download(NamedTuple):
    """A corpus file on the web, pinned by its hash."""

    file: str  # below SUNFORMER_DATA, or below the cache
    url: str
    sha256: str


_GITHUB = "https://raw.githubusercontent.com"
_WIKITEXT = (
    f"{_GITHUB}/pytorch/examples/cf74c81ec00256a9511c054aaf0b3f62cd3aa62d/"
    "word_language_model/data/wikitext-2"
)
_TATOEBA = (
    f"{_GITHUB}/Helsinki-NLP/OPUS-MT-testsets/ac0f19c0be3cb4e0d9450fcb2d7a9847c4bdd180/"
    "testsets/deu-eng"
)
DOWNLOADS = {
    "tinyshakespeare": Download(
        "tinyshakespeare/input.txt",
        f"{_GITHUB}/karpathy/char-rnn/"
        "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    ),
    "wikitext2-valid": Download(
        "wikitext-2-raw/valid.txt",
        f"{_WIKITEXT}/valid.txt",
        "4cd0f6876d07a413aa911261ff6d363c72d757d47f0fdd6015702014c89cb9c7",
    ),
    "wikitext2-test": Download(
        "wikitext-2-raw/test.txt",
        f"{_WIKITEXT}/test.txt",
        "173c87a53759e0201f33e0ccf978e510c2042d7f2cb78229d9a50d79b9e7dd08",
    ),
    "tatoeba-deu": Download(
        "tatoeba-deu-eng/tatoeba-test-v2021-08-07.deu",
        f"{_TATOEBA}/tatoeba-test-v2021-08-07.deu",
        "a06d3300c05158e83bb5c1709a0bf5aecc2e28c895e66f03b1c914a7fdd8c8c6",
    ),
    "tatoeba-eng": Download(
        "tatoeba-deu-eng/tatoeba-test-v2021-08-07.eng",
        f"{_TATOEBA}/tatoeba-test-v2021-08-07.eng",
        "5d0e3169914a5e3f4ca7bdec670880f2025385c5a7e29547d9cbd7992105e77f",
    ),
}


def absolute(path: str) -> str:
    """Returns a data path that does not depend on the working folder."""
    return path if path.startswith(PREFIX) else str(Path(path).expanduser().absolute())


def corpus_files(name: str) -> list[Path]:
    """Returns the files of a named corpus, and downloads them if need be."""
    if name == "stdlib":  # the top level alone, which leaves out tests and installed packages
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    if name not in DOWNLOADS:
        known = ", ".join(PREFIX + known for known in ("stdlib", *DOWNLOADS))
        raise UserError(f"there is no corpus {name!r}; use a path, or one of {known}")
    return [_fetch(DOWNLOADS[name])]


def _fetch(download: Download) -> Path:
    """Returns a verified copy: from SUNFORMER_DATA, from the cache, or else downloaded."""
    folder = os.environ.get("SUNFORMER_DATA", "")
    local = Path(folder, download.file)
    if folder and local.is_file():
        _check(local.read_bytes(), download, f"{local} (replace it, or name it in data.path)")
        return local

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
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, binary=True) as file:
            file.write(content)
    except OSError:  # a full or read-only cache costs only time
        path = temporary_folder() / path.name
        path.write_bytes(content)
    return path


def _check(content: bytes, download: Download, what: str) -> None:
    actual = hashlib.sha256(content).hexdigest()
    if actual != download.sha256:
        raise UserError(f"wrong sha256 for {what}: expected {download.sha256}, got {actual}")
