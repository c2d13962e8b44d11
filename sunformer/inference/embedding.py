"""Embeds texts. They are packed side by side into rows, so none is padded."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from sunformer.batch import Packing
from sunformer.data.packing import first_fit
from sunformer.data.readers import Notes
from sunformer.data.streams import batched
from sunformer.errors import UserError
from sunformer.inference.decoding import NOT_FINITE, bucket
from sunformer.inference.model import Model

TOKENS_AT_ONCE = 1024
_SHORT_ROW, _SHORT_TEXT = 128, 48  # tokens
_TOKENS_PER_TEXT = 4  # a row holds at most its length over this many texts
_TEXTS_AT_ONCE = 8192


def embeddings(
    model: Model, texts: Iterable[str], prompt: str, notes: Notes
) -> Iterator[np.ndarray]:
    """Yields the vectors (N, D) of one group of texts after another, each text after `prompt`."""
    encoder = model.encoder()
    with tqdm(desc="Embedding", unit=" texts", delay=2, leave=False) as bar:
        for group in batched(texts, _TEXTS_AT_ONCE):
            tokens = encoder.prompted(group, prompt, notes)
            vectors = np.empty((len(group), model.architecture.width), np.float32)
            lengths = np.array([_row_length(len(x)) for x in tokens])
            for length in np.unique(lengths).tolist():
                members = np.flatnonzero(lengths == length)
                vectors[members] = _embed_packed(model, [tokens[n] for n in members], length)
                bar.update(len(members))
            if not np.isfinite(vectors).all():
                raise UserError(NOT_FINITE)
            yield vectors


def _row_length(tokens: int) -> int:
    """Returns the length of the rows for such a text: room for several, so that little is left."""
    return _SHORT_ROW if tokens <= _SHORT_TEXT else bucket(tokens, TOKENS_AT_ONCE)


def _embed_packed(model: Model, texts: Sequence[np.ndarray], length: int) -> np.ndarray:
    """Packs tokenized texts into rows of that length, and returns their vectors in order."""
    sizes = np.array([len(x) for x in texts])
    length = min(length, bucket(int(sizes.sum()), 32))
    slots = length // _TOKENS_PER_TEXT
    rows = first_fit((sizes, np.zeros_like(sizes)), [length, 0], slots)

    tokens, segments = np.zeros((2, rows.max() + 1, length), np.int32)
    gathered = np.zeros((len(tokens), slots), np.int32)
    ends, counts = [0] * len(tokens), [0] * len(tokens)
    slot_of = []
    gathers_last = model.architecture.pooling == "lasttoken"
    for text, row in zip(texts, rows.tolist(), strict=True):
        start, slot = ends[row], counts[row]
        ends[row] += len(text)
        counts[row] += 1
        tokens[row, start : ends[row]] = text
        segments[row, start : ends[row]] = slot + 1
        gathered[row, slot] = ends[row] - 1 if gathers_last else start
        slot_of.append(slot)

    # Whole batches, and then single rows, so that two programs serve any number of texts.
    size = max(TOKENS_AT_ONCE // length, 1)
    whole = len(tokens) // size * size
    batches = [slice(n, n + size) for n in range(0, whole, size)]
    batches += [slice(n, n + 1) for n in range(whole, len(tokens))]
    results = [model.embed(tokens[x], Packing(segments[x], gathered[x])) for x in batches]
    return np.concatenate(results)[rows, slot_of]
