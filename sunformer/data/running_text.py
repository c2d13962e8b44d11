"""Makes a run's training and validation splits from running text or shards of tokens."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sunformer.data.batches import Windows
from sunformer.data.cache import Tokenized
from sunformer.data.dataset import MAX_HELD_OUT, Dataset
from sunformer.data.mixture import Mixture
from sunformer.data.shards import Shards, open_shards
from sunformer.data.sources import Source
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError

log = logging.getLogger("sunformer")


class Corpus(NamedTuple):
    """A source as one stream of tokens."""

    source: Source
    tokens: np.ndarray | Shards
    file_ends: np.ndarray
    hash_into: Callable[["hashlib._Hash"], None]


def read_corpus(source: Source, tokenize: Callable[[Source], Tokenized], vocab_size: int) -> Corpus:
    """Opens a source's shards, or else tokenizes it. Records are laid end to end."""
    if source.is_shards:
        shards = open_shards(source.files, vocab_size)
        sample = shards.sample_digest.encode()
        return Corpus(source, shards, shards.ends, lambda digest: digest.update(sample))
    data = tokenize(source)
    if not data.scored.all():
        raise UserError(
            f"{source.name} has prompts that carry no loss, and a mixture reads running text; set "
            "data.completion_only=false, or join the records into one file for data.path"
        )
    ends = np.array(data.file_ends or [len(data.tokens)])
    return Corpus(source, data.tokens, ends, lambda digest: data.hash_into(digest, "tokens"))


def stream_dataset(
    corpora: Sequence[Corpus], tokenizer: Tokenizer, rows: int, seq_len: int, in_epochs: bool
) -> Dataset:
    """Builds a dataset of running text, from the training's corpus and any for validation."""
    first = corpora[0]
    config = first.source.config
    if len(corpora) == 2:
        train = Windows(first.tokens, rows, seq_len, in_epochs)
        validation = _validation_tokens(corpora[1])
    else:
        ends, most = first.file_ends, config.validation_tokens or MAX_HELD_OUT
        cuts = ends - _held_out_counts(ends, config.validation_fraction, most, seq_len)
        spans = np.stack([np.append(0, ends[:-1]), cuts], axis=1)
        train = Windows(first.tokens, rows, seq_len, in_epochs, spans)
        held_out = [np.arange(start, end) for start, end in zip(cuts, ends, strict=True)]
        validation = first.tokens[np.concatenate(held_out)]
    if train.size <= seq_len:
        raise UserError(
            f"{first.source.name} is too short: it leaves {train.size} tokens to train on, "
            f"and one window needs {seq_len + 1}; use more text or a lower model.seq_len"
        )
    if len(validation) < 2:
        raise UserError("data.validation_path has only 1 token, and a loss needs 2; use more text")
    digest = hashlib.sha256(repr((tokenizer.to_json(), train.size)).encode())
    for corpus in corpora:
        corpus.hash_into(digest)
    if train.spans is not None and len(train.spans) > 1:
        digest.update(train.spans.astype("<i8").tobytes())
    if config.validation_tokens:
        digest.update(str(len(validation)).encode())
    return Dataset(tokenizer, train, Windows(validation, rows, seq_len), digest.hexdigest())


def _validation_tokens(corpus: Corpus) -> np.ndarray:
    """Returns a corpus that is only for validation, or its start if that is enough."""
    most = corpus.source.config.validation_tokens
    if not isinstance(corpus.tokens, Shards):
        return corpus.tokens[:most]
    count = min(most or MAX_HELD_OUT, len(corpus.tokens))
    if count < len(corpus.tokens) and not most:
        log.info("Validation reads the first %d tokens, or data.validation_tokens", count)
    return corpus.tokens[np.arange(count)]


def _held_out_counts(file_ends: np.ndarray, fraction: float, most: int, seq_len: int) -> np.ndarray:
    """Returns how many of each file's last tokens are held out, in proportion to its size.

    A share that would not fill a window is put off to the files after it.
    """
    total = int(file_ends[-1])
    held_out = min(max(total - int(total * (1 - fraction)), 2), most)
    counts, taken, start = [], 0, 0
    for end in file_ends.tolist():
        owed = held_out * end // total - taken
        counts.append(min(owed, end - start) if owed > seq_len or end == total else 0)
        taken += counts[-1]
        start = end
    return np.array(counts)


def mixed_dataset(datasets: Mapping[str, Dataset], weights: Sequence[float]) -> Dataset:
    """Mixes datasets of running text by weight. Each is validated apart."""
    names, each = tuple(datasets), list(datasets.values())
    shares = tuple(weight / sum(weights) for weight in weights)
    splits = [
        Mixture(names, shares, tuple(getattr(dataset, split) for dataset in each))
        for split in ("train", "validation")
    ]
    digest = hashlib.sha256(repr((shares, [x.fingerprint for x in each])).encode())
    return dataclasses.replace(
        each[0], train=splits[0], validation=splits[1], fingerprint=digest.hexdigest()
    )
