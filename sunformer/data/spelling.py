"""Handles doubled special tokens, tokens that span a prompt's end, and unknown tokens."""

import collections
import functools
import itertools
import json
from collections.abc import Sequence

import numpy as np

from sunformer.data.readers import Notes
from sunformer.data.tokenizer_files import SPEC
from sunformer.data.tokenizers import HubTokenizer, Tokenizer

# Two notes that are reported together, as a share.
CHARACTERS, UNKNOWN = "characters", "unknown characters"


def continued(
    tokenizer: Tokenizer, completion: str, alone: np.ndarray, joined: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens of a prompt and its completion, which decode to the two texts joined.

    `alone` has the prompt's tokens and `joined` those of both. If a token spans the two, the prompt
    still keeps its own where it can, since those are what the trained model will be given.
    """
    if np.array_equal(joined[: len(alone)], alone):
        return alone, joined[len(alone) :]
    whole = tokenizer.decode(joined.tolist())
    for lead in ("", "\n"):  # after a line break, a completion gets no mark of a word's start
        rest = tokenizer.encode(lead + completion)[len(tokenizer.encode(lead)) :]
        if tokenizer.decode([*alone, *rest]) == whole:
            return alone, rest
    shared = sum(1 for _ in itertools.takewhile(bool, map(np.equal, alone, joined)))
    return joined[:shared], joined[shared:]


def without_special_tokens(
    tokenizer: Tokenizer, tokens: np.ndarray, *, at_end: bool = True
) -> np.ndarray:
    """Strips the tokenizer's prefix and suffix tokens, if the text spelled them itself."""
    prefix, suffix = tokenizer.prefix, tokenizer.suffix
    if prefix and tokens[: len(prefix)].tolist() == prefix:
        tokens = tokens[len(prefix) :]
    if at_end and suffix and tokens[-len(suffix) :].tolist() == suffix:
        tokens = tokens[: -len(suffix)]
    return tokens


@functools.lru_cache(4)
def _unknown_token(tokenizer: HubTokenizer) -> int | None:
    model = json.loads(tokenizer.files()[SPEC])["model"]
    name = model.get("unk_token")
    return tokenizer.fast.token_to_id(name) if name else model.get("unk_id")


def count_unknown(
    tokenizer: Tokenizer, texts: Sequence[str], token_ids: Sequence[np.ndarray], notes: Notes
) -> None:
    """Counts in `notes` the characters that became the unknown token, and all characters.

    Counting tokens would mislead, since one unknown token may stand for a whole sentence.
    """
    if not isinstance(tokenizer, HubTokenizer) or (unknown := _unknown_token(tokenizer)) is None:
        return
    notes[CHARACTERS] += sum(map(len, texts))
    affected = [text for text, tokens in zip(texts, token_ids, strict=True) if unknown in tokens]
    spelled = tokenizer.fast.id_to_token(unknown)
    words = collections.Counter(" ".join(affected).replace(spelled, " ").split())
    # tokenizers 1.x gives no offsets, so a word's loss is what its other tokens do not spell.
    for (word, count), tokens in zip(words.items(), tokenizer.encode_all(list(words)), strict=True):
        if missing := int((tokens == unknown).sum()):
            rest = tokenizer.fast.decode(tokens[tokens != unknown].tolist(), False)
            notes[UNKNOWN] += count * max(len(word) - len("".join(rest.split())), missing)
