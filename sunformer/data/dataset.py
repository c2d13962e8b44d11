"""A token stream, split for validation and cut into batches of windows."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from sunformer.data.text import read_text
from sunformer.data.tokenizers import Tokenizer, fit_tokenizer, tokenizer_from_json
from sunformer.errors import UserError

MAX_HELD_OUT = 1 << 20  # tokens; keeps evaluation short on a large corpus


@dataclasses.dataclass
class DataConfig:
    path: str = "corpus:stdlib"
    validation_path: str | None = None  # default: the end of the text is held out
    validation_fraction: float = 0.1
    tokenizer: Literal["byte", "char"] = "byte"


class Batch(NamedTuple):
    inputs: Any  # int32 (B, T)
    targets: Any  # int32 (B, T)
    weights: Any  # float32 (B, T): 1 for a real token and 0 for padding
    keys: Any  # uint32 (B, 2): each example's dropout key


@dataclasses.dataclass(frozen=True)
class Dataset:
    tokenizer: Tokenizer
    train: np.ndarray
    validation: np.ndarray

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.tokenizer.to_json(), len(self.train))).encode())
        for tokens in (self.train, self.validation):
            digest.update(tokens.data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        np.save(folder / "train.npy", self.train)
        np.save(folder / "validation.npy", self.validation)
        (folder / "tokenizer.json").write_text(json.dumps(self.tokenizer.to_json()))

    @classmethod
    def mapped(cls, folder: Path) -> "Dataset":
        """What `save` wrote. Only the tokens that are used are read."""
        parts = (np.load(folder / f"{x}.npy", mmap_mode="r") for x in ("train", "validation"))
        return cls(tokenizer_from_json(json.loads((folder / "tokenizer.json").read_text())), *parts)


def load_dataset(config: DataConfig, seq_len: int) -> Dataset:
    texts = [read_text(config.path, "data.path")]
    if config.validation_path is not None:
        texts.append(read_text(config.validation_path, "data.validation_path"))
    tokenizer = fit_tokenizer(config.tokenizer, *texts)
    tokens, *separate = map(tokenizer.encode, texts)
    if separate:
        train, validation = tokens, separate[0]
    else:
        held_out = len(tokens) - int(len(tokens) * (1 - config.validation_fraction))
        train, validation = np.split(tokens, [-min(max(held_out, 2), MAX_HELD_OUT)])

    if len(train) <= seq_len:
        raise UserError(
            f"data.path={config.path!r} is too short: it leaves {len(train)} tokens to train on, "
            f"and one window needs {seq_len + 1}; use more text or a lower model.seq_len"
        )
    if len(validation) < 2:
        raise UserError("data.validation_path has only 1 token, and a loss needs 2; use more text")
    return Dataset(tokenizer, train, validation)


def _windows(
    tokens: np.ndarray, starts: np.ndarray, keys: np.ndarray, seq_len: int, share: range | None
) -> Batch:
    """The rows in `share`. Rows past the last start, and places past the text, weigh 0."""
    rows = np.arange(len(starts)) if share is None else np.array(share)
    starts = np.append(starts, len(tokens))[np.minimum(rows, len(starts))]
    places = starts[:, None] + np.arange(seq_len + 1)
    windows = tokens[np.minimum(places, len(tokens) - 1)].astype(np.int32)
    weights = (places[:, 1:] < len(tokens)).astype(np.float32)
    return Batch(windows[:, :-1], windows[:, 1:], weights, keys[rows % len(keys)])


def random_windows(
    tokens: np.ndarray, rows: int, seq_len: int, seed: int, step: int, share: range | None = None
) -> Batch:
    """The batch of one step. It depends on the seed and step alone, so a run resumes exactly."""
    rng = np.random.default_rng([seed, step])
    starts = rng.integers(len(tokens) - seq_len, size=rows)
    keys = rng.integers(2**32, size=(rows, 2), dtype=np.uint32)
    return _windows(tokens, starts, keys, seq_len, share)


def consecutive_windows(
    tokens: np.ndarray, rows: int, seq_len: int, share: range | None = None
) -> Iterator[Batch]:
    """Batches of one shape, in which every token but the first is a target exactly once."""
    for first in range(0, len(tokens) - 1, rows * seq_len):
        starts = first + seq_len * np.arange(rows)
        yield _windows(tokens, starts, np.zeros((rows, 2), np.uint32), seq_len, share)
