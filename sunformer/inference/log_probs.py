"""Computes the log-probability of each token of a continuation, after its context."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from sunformer.errors import UserError
from sunformer.inference.decoding import NOT_FINITE, bucket, decoder_prompt
from sunformer.inference.model import Model
from sunformer.inference.prefix_tree import PrefixTree
from sunformer.inference.uncached import padded_length

TokenPair = tuple[np.ndarray, np.ndarray]  # a context, and its continuation

_FEW_ROWS, _ROWS = 32, 128  # whose logits exist at once


class TokenScores(NamedTuple):
    """A continuation's tokens, with what the model makes of each after all that came before it."""

    tokens: np.ndarray
    logprobs: np.ndarray  # natural logarithms, in float64
    is_greedy: np.ndarray  # whether it was the likeliest token


def score_tokens(model: Model, pairs: Sequence[TokenPair]) -> list[TokenScores]:
    """Scores continuations. No context may be empty, and each pair must fit the model's context."""
    counts = [len(continuation) for _, continuation in pairs]
    scored = [pair for pair in pairs if len(pair[1])]
    if not scored:
        return [TokenScores(x, np.zeros(0), np.zeros(0, bool)) for _, x in pairs]
    targets = np.concatenate([continuation for _, continuation in scored])
    if model.supports_kv_cache and not model.architecture.encoder_layers:
        inputs = [_decoder_input(model, *pair) for pair in scored]
        tree = PrefixTree.of(inputs, [len(continuation) for _, continuation in scored])
        nodes, rows = np.unique(np.concatenate(tree.ends), return_inverse=True)
        hidden = _selected(_with_progress(tree.hidden_states(model), tree.size), nodes)
    else:
        rows = np.arange(len(targets))
        hidden = _with_progress((_uncached(model, *pair) for pair in scored), len(rows))
    logprobs, likeliest = _through_head(model, hidden, rows, targets)
    if np.isnan(logprobs).any():
        raise UserError(NOT_FINITE)
    is_greedy = likeliest == targets
    spans = itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *counts])))
    return [TokenScores(targets[x], logprobs[x], is_greedy[x]) for x in spans]


def _decoder_input(model: Model, context: np.ndarray, continuation: np.ndarray) -> np.ndarray:
    return np.concatenate([decoder_prompt(model, context), continuation[:-1]], dtype=np.int32)


def _uncached(model: Model, context: np.ndarray, continuation: np.ndarray) -> np.ndarray:
    """Returns the hidden states that predict a continuation, from a forward pass of its own."""

    def padded(tokens: np.ndarray) -> np.ndarray:
        if model.supports_kv_cache:  # our own layers run at any length
            return np.pad(tokens, (0, bucket(len(tokens), 16) - len(tokens)))[None]
        return np.pad(tokens, (0, padded_length(model, len(tokens)) - len(tokens)))[None]

    tokens = _decoder_input(model, context, continuation)
    if model.architecture.encoder_layers:
        source, mask = padded(context), padded(np.ones_like(context))
        hidden = model.hidden_states(source, mask, decoder_input_ids=padded(tokens))
    else:
        hidden = model.hidden_states(padded(tokens))
    return np.asarray(hidden)[0, len(tokens) - len(continuation) : len(tokens)]


def _with_progress(chunks: Iterable[np.ndarray], total: int) -> Iterator[np.ndarray]:
    with tqdm(desc="Scoring", total=total, unit=" tokens", delay=2, leave=False) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))


def _selected(chunks: Iterable[np.ndarray], rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yields only these rows, which are sorted and counted over all the chunks."""
    start = 0
    for chunk in chunks:
        first, last = np.searchsorted(rows, [start, start + len(chunk)])
        yield chunk[rows[first:last] - start]
        start += len(chunk)


def _blocks(chunks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Regroups rows into blocks of `size`. The last may have fewer."""
    rest = None
    for chunk in chunks:
        rest = chunk if rest is None else np.concatenate([rest, chunk])
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[size:]
    if rest is not None and len(rest):
        yield rest


def _through_head(
    model: Model, hidden: Iterable[np.ndarray], rows: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each target's log-probability, and the likeliest token in its place.

    `rows` has each target's row of the hidden states. A row that several share is projected once.
    """
    vocab_size = model.architecture.vocab_size
    keys, inverse = np.unique(rows.astype(np.int64) * vocab_size + targets, return_inverse=True)
    rows, targets = np.divmod(keys, vocab_size)
    logprobs, likeliest = np.zeros(len(keys)), np.zeros(len(keys), int)
    start = 0
    size = _ROWS if rows[-1] >= 2 * _FEW_ROWS else _FEW_ROWS
    for block in _blocks(hidden, size):
        here = slice(*np.searchsorted(rows, [start, start + len(block)]))
        count = here.stop - here.start
        wanted = np.zeros((2, bucket(count, 8 * size)), np.int32)
        wanted[:, :count] = rows[here] - start, targets[here]
        found = model.log_probs(np.pad(block, [(0, size - len(block)), (0, 0)]), *wanted)
        logprobs[here], likeliest[here] = (np.asarray(x)[:count] for x in found)
        start += len(block)
    return logprobs[inverse], likeliest[inverse]
