"""Tokenizes running text in chunks, as one stream."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from sunformer.data.readers import Notes
from sunformer.data.spelling import count_unknown, without_special_tokens
from sunformer.data.tokenizers import HubTokenizer, Tokenizer

Item = TypeVar("Item")

_PIECE, _CONTEXT = 1 << 15, 16  # characters
# Where a tokenizer starts a new word, best first: before a lone space, then at the start of a line.
_BOUNDARIES = (re.compile(r"(?<=\S) (?=\w)"), re.compile(r"(?<=\S\n)\w"))


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yields lists of `size` items. The last may be shorter."""
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def stream_tokens(
    blocks: Iterable[str], tokenizer: Tokenizer, notes: Notes
) -> Iterator[np.ndarray]:
    """Yields the tokens that a whole text would give, a part at a time."""
    yield np.array(tokenizer.prefix, tokenizer.dtype)
    parts = continued_tokens(blocks, tokenizer, notes, before="")
    for first in itertools.islice(parts, 1):
        yield without_special_tokens(tokenizer, first, at_end=False)
    yield from parts


def continued_tokens(
    blocks: Iterable[str], tokenizer: Tokenizer, notes: Notes, before: str
) -> Iterator[np.ndarray]:
    """Yields the tokens of a text that follows `before`, with no special tokens around them."""
    if not isinstance(tokenizer, HubTokenizer):
        yield from map(tokenizer.encode, blocks)
        return
    # A chunk follows a little of the last one, so that it is not taken for the start of a text.
    for chunks in batched(_chunks(blocks), 16):
        *contexts, before = [before, *(chunk[-_CONTEXT:] for chunk in chunks)]
        joined = tokenizer.encode_all([a + b for a, b in zip(contexts, chunks, strict=True)])
        count_unknown(tokenizer, chunks, joined, notes)
        context_ids = tokenizer.encode_all(contexts)
        for context, tokens, chunk in zip(context_ids, joined, chunks, strict=True):
            clean = np.array_equal(tokens[: len(context)], context)
            yield tokens[len(context) :] if clean else tokenizer.encode(chunk)


def _chunks(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts text into chunks of bounded length, at word boundaries where there are any."""
    rest = ""
    for block in blocks:
        text, start = rest + block, 0
        while len(text) - start > 3 * _PIECE:
            matches = (
                boundary.search(text, start + _PIECE, start + 3 * _PIECE)
                for boundary in _BOUNDARIES
            )
            end = next((found.start() for found in matches if found), start + 3 * _PIECE)
            yield text[start:end]
            start = end
        rest = text[start:]
    yield rest
