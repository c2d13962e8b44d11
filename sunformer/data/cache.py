"""Tokenizes a source once, into files that are then mapped. It is done again if the source changes.

tokens    every token, in the tokenizer's dtype
scored    for records, a byte for each token: as `Example.scored`
index     for records, an entry of INDEX for each example
about     JSON: the labels, the number of documents, and notes on what was passed over or cut
"""

import atexit
import contextlib
import dataclasses
import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from tqdm import tqdm

from sunformer.data.encoding import Encoder, Keyed
from sunformer.data.readers import Notes
from sunformer.data.records import read_records
from sunformer.data.sources import Source
from sunformer.data.spelling import CHARACTERS, UNKNOWN
from sunformer.data.streams import in_groups, stream_tokens
from sunformer.errors import UserError
from sunformer.files import cache_folder

T = TypeVar("T")
log = logging.getLogger("sunformer")

_VERSION = 3  # of these files, and of how they are made
_MANY_UNKNOWN = 0.005  # of the characters
INDEX = np.dtype(
    [(x, "<u4") for x in ("length", "source_length", "label", "text_key", "target_key")]
)


class Tokenized(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray
    entries: np.ndarray  # the index, which is empty for running text
    labels: list[str]  # in the order that they came, which the index refers to
    documents: int = 0
    folder: Path = Path()

    def feed(self, digest: "hashlib._Hash", *parts: str) -> None:
        """Hashes files by reading them, since mapped pages would stay in memory."""
        for part in parts:
            with (self.folder / part).open("rb") as file:
                hashlib.file_digest(file, lambda: digest)


def tokenize(source: Source, encoder: Encoder) -> Tokenized:
    """Plain text is one stream if the task is next_token. All else is examples."""
    paths = [*source.files, *source.targets]
    columns = [getattr(source.config, f"{x}_column") for x in ("text", "target", "label")]
    columns += [*source.preferred, source.config.pair_column]
    options = [
        getattr(encoder, x.name) for x in dataclasses.fields(encoder) if x.name != "tokenizer"
    ]
    settings = source.version, _is_stream(source, encoder) or options
    places = [str(path.absolute()) for path in paths], list(source.files.values())
    entry = _root() / _digest([places, columns, settings, encoder.tokenizer.to_json()])
    folder = entry / _digest([_VERSION, *map(_content_hash, paths)])
    if (found := _load(folder, encoder)) is None:
        for stale in entry.glob("[!.]*"):
            shutil.rmtree(stale, ignore_errors=True)
        entry.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=entry) as scratch:
            (partial := Path(scratch, "partial")).mkdir()
            _write(partial, source, encoder)
            with contextlib.suppress(OSError):  # another run was quicker
                partial.rename(folder)
        found = _load(folder, encoder)
    if found is None or not len(found[0].tokens):
        raise UserError(f"{source.name} is empty: it has no record with text in it")
    report(source, found[1])
    return found[0]


def report(source: Source, notes: Notes) -> None:
    if notes[UNKNOWN] > _MANY_UNKNOWN * notes[CHARACTERS]:
        log.warning(
            "In %s, %.1f%% of the characters became the tokenizer's unknown token; choose a model "
            "or a tokenizer that knows this script",
            source.name,
            100 * notes[UNKNOWN] / notes[CHARACTERS],
        )
    for note, count in notes.items():
        if note in (CHARACTERS, UNKNOWN):
            continue
        level = logging.INFO if note.startswith("records were read") else logging.WARNING
        log.log(level, "In %s, %s %s", source.name, f"{count:,}", note)


def index_of(examples: list[Keyed], labels: dict[str, int]) -> np.ndarray:
    """New labels are added to `labels`."""
    entries = [
        (len(x.tokens), x.source_length, labels.setdefault(x.label, len(labels)), *keys)
        for x, *keys in examples
    ]
    return np.array(entries, INDEX)


def _is_stream(source: Source, encoder: Encoder) -> bool:
    return source.is_plain and encoder.task == "next_token"


def _root() -> Path:
    with contextlib.suppress(OSError):
        (root := cache_folder() / "tokens").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
        return root
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    return Path(folder)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _load(folder: Path, encoder: Encoder) -> tuple[Tokenized, Notes] | None:
    """None if the entry is missing or not whole."""

    def mapped(name: str, dtype: DTypeLike) -> np.ndarray:
        if (size := (folder / name).stat().st_size) != about["bytes"][name]:
            raise ValueError(name)
        return np.asarray(np.memmap(folder / name, dtype, "r")) if size else np.zeros(0, dtype)

    try:
        about = json.loads((folder / "about").read_bytes())
        arrays = (
            mapped("tokens", encoder.tokenizer.dtype),
            mapped("scored", bool),
            mapped("index", INDEX),
        )
        return Tokenized(*arrays, about["labels"], about["documents"], folder), Notes(
            about["notes"]
        )
    except (OSError, ValueError, KeyError):
        return None


def _write(folder: Path, source: Source, encoder: Encoder) -> None:
    notes, labels, documents = Notes(), dict[str, int](), 0
    with contextlib.ExitStack() as stack:
        files = {
            x: stack.enter_context((folder / x).open("wb")) for x in ("tokens", "scored", "index")
        }
        bar = stack.enter_context(_progress_bar(source))

        def counted(items: Iterable[T], size: Callable[[T], int], at_once: int) -> Iterator[T]:
            nonlocal documents
            for group in in_groups(items, at_once):
                documents += len(group)
                bar.update(sum(map(size, group)))
                yield from group

        if _is_stream(source, encoder):
            blocks = counted(source.text(), len, 1)
            for tokens in stream_tokens(blocks, encoder.tokenizer, notes, source.version):
                files["tokens"].write(tokens.astype(encoder.tokenizer.dtype, copy=False).data)
            documents = len(source.files)
        else:
            records = counted(
                read_records(source, notes), lambda x: len(str(x.text)) + len(x.target or ""), 256
            )
            for group in in_groups(encoder.examples(records, notes), 256):
                files["tokens"].write(np.concatenate([x[0].tokens for x in group]).data)
                files["scored"].write(np.concatenate([x[0].scored for x in group]).data)
                files["index"].write(index_of(group, labels).tobytes())
        sizes = {name: file.tell() for name, file in files.items()}
    about = {"labels": list(labels), "documents": documents, "notes": notes, "bytes": sizes}
    (folder / "about").write_text(json.dumps(about))


def _progress_bar(source: Source) -> tqdm:
    """It counts characters of text, so the size of the files is only roughly its end."""
    paths = [*source.files, *source.targets]
    packed = any(path.suffix.lower() in (".gz", ".parquet") for path in paths)
    total = None if packed else sum(path.stat().st_size for path in paths)
    return tqdm(desc="Tokenizing", total=total, unit="char", unit_scale=True, delay=2, leave=False)
