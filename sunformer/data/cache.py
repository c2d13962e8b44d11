"""The token cache: tokenizes a source once, into files that are then memory-mapped.

tokens    every token, in the tokenizer's dtype
scored    for records, a byte for each token: as `Example.scored`
index     for records, an entry of INDEX for each example
about     JSON: the labels, the number of documents, where each file of a stream ends,
          and notes on what was passed over or cut
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from tqdm import tqdm

from sunformer.data.encoding import Encoder, Keyed
from sunformer.data.readers import Notes
from sunformer.data.records import Record, read_records
from sunformer.data.scratch import temporary_folder
from sunformer.data.sources import Source
from sunformer.data.spelling import CHARACTERS, UNKNOWN
from sunformer.data.streams import batched, continued_tokens, stream_tokens
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject, cache_folder
from sunformer.perf import cache_keys, disk_cache

T = TypeVar("T")
log = logging.getLogger("sunformer")

MOST_BYTES = 8 << 30  # past which the least recently used entries go
_IN_USE_SECONDS = 600  # an entry that was opened so lately may still be needed
_MANY_UNKNOWN = 0.005  # of the characters
_READING = [f"{x}_column" for x in ("text", "target", "label", "pair")]
_READING += ["template", "ignore_columns", "label_names"]
_ENCODING = [field.name for field in dataclasses.fields(Encoder) if field.name != "tokenizer"]
_Files = dict[str, BinaryIO]
_Writer = Callable[[_Files, tqdm, Notes], JsonObject]  # fills them, and returns most of `about`
INDEX = np.dtype(
    [(x, "<u4") for x in ("length", "source_length", "label", "text_key", "target_key")]
)


class Tokenized(NamedTuple):
    """A tokenized source, whose arrays are mapped from the files in `folder`."""

    tokens: np.ndarray
    scored: np.ndarray
    entries: np.ndarray  # the index, which is empty for running text
    labels: list[str]  # in the order that they came, which the index refers to
    documents: int = 0
    folder: Path = Path()
    file_ends: Sequence[int] = ()  # of running text, in tokens

    def hash_into(self, digest: "hashlib._Hash", *parts: str) -> None:
        """Hashes files by reading them, since mapped pages would stay in memory."""
        for part in parts:
            with (self.folder / part).open("rb") as file:
                hashlib.file_digest(file, lambda: digest)


def tokenize_text(source: Source, tokenizer: Tokenizer) -> Tokenized:
    """Tokenizes plain text as one stream."""

    def write(files: _Files, bar: tqdm, notes: Notes) -> JsonObject:
        file_ends: list[int] = []
        for text in source.texts():
            blocks = _with_progress(text, bar, len, 1)
            if file_ends:
                parts = continued_tokens(blocks, tokenizer, notes, before="\n")
            else:
                parts = stream_tokens(blocks, tokenizer, notes)
            for tokens in parts:
                files["tokens"].write(tokens.astype(tokenizer.dtype, copy=False).data)
            file_ends.append(files["tokens"].tell() // tokenizer.dtype.itemsize)
        return {"labels": [], "documents": len(source.files), "file_ends": file_ends}

    return _tokenize(source, tokenizer, write, "text")


def tokenize_records(
    source: Source,
    encoder: Encoder,
    examples: Callable[[Iterable[Record], Notes], Iterable[Keyed]],
    key: object,
    columns: Sequence[str] = (),
) -> Tokenized:
    """Stores the `examples` of a source's records, which are read with those extra `columns`.

    `key` stands for what `examples` does. With None, the files last only as long as the process.
    """

    def write(files: _Files, bar: tqdm, notes: Notes) -> JsonObject:
        labels: dict[str, int] = {}
        documents = 0

        def size(record: Record) -> int:
            nonlocal documents
            documents += 1
            return len(str(record.text)) + len(record.target or "")

        records = _with_progress(read_records(source, notes, columns), bar, size, 256)
        for group in batched(examples(records, notes), 256):
            files["tokens"].write(np.concatenate([x[0].tokens for x in group]).data)
            files["scored"].write(np.concatenate([x[0].scored for x in group]).data)
            files["index"].write(index_of(group, labels).tobytes())
        return {"labels": list(labels), "documents": documents, "file_ends": []}

    reading = [getattr(source.config, name) for name in _READING]
    options = [getattr(encoder, name) for name in _ENCODING]
    settings = [key, list(columns), reading, options, source.preferred, source.names_classes]
    return _tokenize(source, encoder.tokenizer, write, None if key is None else settings)


def _tokenize(source: Source, tokenizer: Tokenizer, write: _Writer, settings: object) -> Tokenized:
    """Maps a source's entry, which `write` makes if need be. No `settings` means no caching.

    An entry is named by the files' contents, inside a folder that is named by all the rest. So it
    is replaced when the files change.
    """
    locations, contents = _identity(source)
    entry = Path(
        disk_cache.entry_name([locations, settings, tokenizer.to_json()]),
        cache_keys.digest(contents),
    )

    def load_or_make(root: Path) -> tuple[Tokenized, Notes] | None:
        return _load_or_make(root, entry, tokenizer, lambda folder: _write(folder, source, write))

    if settings is None:
        loaded = load_or_make(temporary_folder())
    else:
        try:
            loaded = load_or_make(cache_folder() / "tokens")
        except OSError:  # a full or read-only cache costs only time
            loaded = load_or_make(temporary_folder())
    if loaded is None or not len(loaded[0].tokens):
        raise UserError(f"{source.name} is empty: it has no record with text in it")
    report(source, loaded[1])
    return loaded[0]


def report(source: Source, notes: Notes) -> None:
    """Logs what was passed over or cut in a source, and warns of many unknown tokens."""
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
    """Returns an entry of INDEX for each example, and numbers new labels in `labels`."""
    entries = [
        (len(x.tokens), x.source_length, labels.setdefault(x.label, len(labels)), *keys)
        for x, *keys in examples
    ]
    return np.array(entries, INDEX)


def _load_or_make(
    root: Path, entry: Path, tokenizer: Tokenizer, make: Callable[[Path], None]
) -> tuple[Tokenized, Notes] | None:
    folder = root / entry
    was_there = folder.exists()  # one that appears later is another process's, and whole
    if loaded := _load(folder, tokenizer):
        disk_cache.mark_used(folder.parent)
        return loaded
    for stale in folder.parent.glob("[!.]*"):
        if stale != folder or was_there:
            shutil.rmtree(stale, ignore_errors=True)
    disk_cache.store_folder(folder, make)
    disk_cache.evict(root, MOST_BYTES, _IN_USE_SECONDS)
    return _load(folder, tokenizer)


def _identity(source: Source) -> tuple[object, list[str]]:
    """Returns where a source is, and the hashes of its contents.

    A table in memory has no place, so its hash stands for that too, and it replaces no other.
    """
    if source.table:
        return source.table.sha256, [source.table.sha256]
    paths = [*source.files, *source.targets]
    locations = [str(path.absolute()) for path in paths], list(source.files.values())
    return locations, [_content_hash(path) for path in paths]


def _content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _load(folder: Path, tokenizer: Tokenizer) -> tuple[Tokenized, Notes] | None:
    """Maps an entry's files. Returns None if one is missing, or is not of the recorded size."""

    def mapped(name: str, dtype: DTypeLike) -> np.ndarray:
        size = (folder / name).stat().st_size
        if size != about["bytes"][name]:
            raise ValueError(name)
        return np.asarray(np.memmap(folder / name, dtype, "r")) if size else np.zeros(0, dtype)

    try:
        about = json.loads((folder / "about").read_bytes())
        arrays = (
            mapped("tokens", tokenizer.dtype),
            mapped("scored", bool),
            mapped("index", INDEX),
        )
        data = Tokenized(*arrays, about["labels"], about["documents"], folder, about["file_ends"])
        return data, Notes(about["notes"])
    except (OSError, ValueError, KeyError):
        return None


def _write(folder: Path, source: Source, write: _Writer) -> None:
    """Fills an entry's folder, and records the files' sizes in `about`."""
    notes = Notes()
    with contextlib.ExitStack() as stack:
        names = "tokens", "scored", "index"
        files: _Files = {x: stack.enter_context((folder / x).open("wb")) for x in names}
        about = write(files, stack.enter_context(_progress_bar(source)), notes)
        sizes = {name: file.tell() for name, file in files.items()}
    (folder / "about").write_text(json.dumps(about | {"notes": notes, "bytes": sizes}))


def _with_progress(
    items: Iterable[T], bar: tqdm, size: Callable[[T], int], at_once: int
) -> Iterator[T]:
    for group in batched(items, at_once):
        bar.update(sum(map(size, group)))
        yield from group


def _progress_bar(source: Source) -> tqdm:
    """Makes a bar that counts characters, whose total is only estimated by the files' sizes."""
    paths = [*source.files, *source.targets]
    compressed = any(path.suffix.lower() in (".gz", ".parquet") for path in paths)
    total = None if compressed or source.table else sum(path.stat().st_size for path in paths)
    return tqdm(desc="Tokenizing", total=total, unit="char", unit_scale=True, delay=2, leave=False)
