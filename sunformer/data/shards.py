"""Shards of tokens, as nanoGPT and llm.c write them or as .npy, read as one stream.

No shard is read whole. A window is mapped when a batch needs it, and unmapped again, so neither
memory nor open files grow with the data. A sample of a fixed size stands for the contents, both to
check them before a run and to know them again.
"""

import dataclasses
import functools
import hashlib
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from sunformer.errors import UserError
from sunformer.files import JsonObject

SUFFIXES = (".bin", ".npy")
# llm.c's header is 256 int32: a magic number, which tells the dtype, a version and the count.
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_HEADER_BYTES = 1024
_SAMPLED_BLOCKS, _BLOCK_TOKENS = 256, 1 << 14  # of all the shards together
_LEAST_BLOCKS, _LEAST_BLOCK_TOKENS = 2, 1 << 10  # of each: its start and its end


class Shard(NamedTuple):
    path: str
    dtype: str
    offset: int  # of the first token, in bytes
    size: int  # in tokens


@dataclasses.dataclass(frozen=True)
class Shards:
    """Shards laid end to end, indexed like an array of int32. Reading a token checks it."""

    files: tuple[Shard, ...]
    vocab_size: int

    @functools.cached_property
    def ends(self) -> np.ndarray:
        return np.cumsum([shard.size for shard in self.files])

    def __len__(self) -> int:
        return int(self.ends[-1])

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        """Gathers tokens, with one read for each stretch of neighbours in one shard."""
        flat = positions.ravel()
        numbers = np.searchsorted(self.ends, flat, side="right")
        steps = np.diff(flat)
        breaks = np.flatnonzero((steps < 0) | (steps > 1) | (np.diff(numbers) != 0)) + 1
        tokens = np.empty(len(flat), np.int32)
        for first, end in zip([0, *breaks], [*breaks, len(flat)], strict=True):
            shard = self.files[numbers[first]]
            start = flat[first] - (self.ends[numbers[first]] - shard.size)
            offsets = flat[first:end] - flat[first]
            tokens[first:end] = self._read(shard, start, offsets[-1] + 1)[offsets]
        return tokens.reshape(positions.shape)

    @functools.cached_property
    def sample_digest(self) -> str:
        """Checks evenly spaced blocks of every shard, and hashes them with the shards' sizes."""
        digest = hashlib.sha256()
        blocks = max(_SAMPLED_BLOCKS // len(self.files), _LEAST_BLOCKS)
        share = _SAMPLED_BLOCKS * _BLOCK_TOKENS // (blocks * len(self.files))
        for shard in self.files:
            digest.update(f"{shard.size},".encode())
            count = min(max(share, _LEAST_BLOCK_TOKENS), shard.size)
            for start in sorted({n * (shard.size - count) // (blocks - 1) for n in range(blocks)}):
                digest.update(self._read(shard, start, count).astype("<i4").data)
        return digest.hexdigest()

    def _read(self, shard: Shard, start: int, count: int) -> np.ndarray:
        offset = shard.offset + int(start) * np.dtype(shard.dtype).itemsize
        try:
            tokens = np.array(np.memmap(shard.path, shard.dtype, "r", offset, (int(count),)))
        except ValueError:
            raise UserError(f"{shard.path} was cut short during the run; restore it") from None
        if tokens.min() < 0 or tokens.max() >= self.vocab_size:
            at = np.flatnonzero((tokens < 0) | (tokens >= self.vocab_size))[0]
            raise UserError(
                f"{shard.path} has the token {tokens[at]} at position {start + at:,}, outside the "
                f"vocabulary of {self.vocab_size}; use the tokenizer that wrote it, or mend it"
            )
        return tokens

    def to_json(self) -> JsonObject:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: JsonObject) -> "Shards":
        return cls(tuple(Shard(*fields) for fields in stored["files"]), stored["vocab_size"])


def open_shards(paths: Iterable[Path], vocab_size: int | None) -> Shards:
    """Reads the shards' headers, and refuses one that is cut short or whose sample is no tokens."""
    files = (_npy(x) if x.suffix.lower() == ".npy" else _bin(x, vocab_size) for x in paths)
    shards = Shards(tuple(files), vocab_size or 2**31)
    for shard in shards.files:
        if not shard.size:
            raise UserError(f"{shard.path} has no tokens; write it again, or move it away")
    _ = shards.sample_digest
    return shards


def _npy(path: Path) -> Shard:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise UserError(
            f"{path} is cut short, or is no .npy array of tokens ({error}); write it again"
        ) from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UserError(f"{path} must hold integers in C order, got {array.dtype} {array.shape}")
    return Shard(str(path.absolute()), array.dtype.str, array.offset, array.size)


def _bin(path: Path, vocab_size: int | None) -> Shard:
    """Describes a shard of llm.c's, or of nanoGPT's, which has no header."""
    size = path.stat().st_size
    header = np.fromfile(path, "<i4", _LLMC_HEADER_BYTES // 4).tolist()
    if header and header[0] in _LLMC_DTYPES:
        dtype, count = _LLMC_DTYPES[header[0]], sum(header[2:3])
        wanted = _LLMC_HEADER_BYTES + count * np.dtype(dtype).itemsize
        if size != wanted:
            fault = "is cut short" if size < wanted else "is too long"
            raise UserError(
                f"{path} {fault}: its header calls for {wanted:,} bytes, and it has {size:,}; "
                "download or write it again"
            )
        return Shard(str(path.absolute()), dtype, _LLMC_HEADER_BYTES, count)

    dtype = "<u4" if vocab_size and vocab_size > 1 << 16 else "<u2"
    count, left_over = divmod(size, np.dtype(dtype).itemsize)
    if left_over:
        raise UserError(f"{path} is cut short, within a token; download or write it again")
    start = np.fromfile(path, dtype, _LEAST_BLOCK_TOKENS)
    if len(start) > 16 and start[::2].any() and not start[1::2].any():
        raise UserError(
            f"every second token of {path} is 0, so its integers are wider than "
            f"{np.dtype(dtype).name}; save it as that, or with numpy.save"
        )
    return Shard(str(path.absolute()), dtype, 0, count)


class _DataUnpickler(pickle.Unpickler):
    """Loads only dicts, lists, numbers and text, and so runs no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def alphabet_beside(shard: Path) -> str | None:
    """Returns the characters in the meta.pkl that nanoGPT writes beside its shards, if any."""
    path = shard.with_name("meta.pkl")
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            characters = _DataUnpickler(file).load()["itos"]
        alphabet = "".join(characters[token] for token in range(len(characters)))
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not nanoGPT's table of characters ({error})") from None
    return alphabet if len(alphabet) == len(characters) else None
