"""Truncates a text, and lays out two as one input, as their tokenizer would."""

import functools
import json

import numpy as np

from sunformer.data.tokenizer_files import SPEC
from sunformer.data.tokenizers import HubTokenizer, Tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject

Piece = tuple[str | list[int], int]  # "A", "B" or special tokens, and their token type


@functools.lru_cache(4)
def _layout(tokenizer: Tokenizer) -> list[Piece]:
    """Returns the order of two texts and their special tokens, with token type ids.

    It is read from tokenizer.json's post-processor, since `tokenizers` 1.x encodes no pairs.
    """
    stored = json.loads(tokenizer.files()[SPEC]).get("post_processor") or {"type": "ByteLevel"}
    steps = [x for x in stored.get("processors", [stored]) if x.get("type") != "ByteLevel"]
    if not steps:
        return [("A", 0), ("B", 1)]
    if len(steps) == 1 and "pair" in steps[0]:
        return [_piece(steps[0], x) for x in steps[0]["pair"]]
    if [x.get("type") for x in steps] not in (["BertProcessing"], ["RobertaProcessing"]):
        raise UserError(f"the post-processor of {SPEC} has no layout for pairs that is supported")
    first, end = ([steps[0][role][1]] for role in ("cls", "sep"))
    if steps[0]["type"] == "BertProcessing":
        return [(first, 0), ("A", 0), (end, 0), ("B", 1), (end, 1)]
    return [(first, 0), ("A", 0), (end * 2, 0), ("B", 0), (end, 0)]


def _piece(template: JsonObject, entry: JsonObject) -> Piece:
    if "seq" in entry or "ids" in entry:  # tokenizer.json's format 2.0
        return entry.get("seq") or entry["ids"], entry.get("type_id", 0)
    ((kind, fields),) = entry.items()
    if kind == "Sequence":
        return fields["id"], fields["type_id"]
    return template["special_tokens"][fields["id"]]["ids"], fields["type_id"]


def truncates_left(tokenizer: Tokenizer) -> bool:
    """Returns whether truncation drops a text's start, by Transformers' `truncation_side`."""
    settings = tokenizer.settings if isinstance(tokenizer, HubTokenizer) else {}
    return settings.get("truncation_side") == "left"


def truncated(tokenizer: Tokenizer, tokens: np.ndarray, length: int) -> np.ndarray:
    """Cuts tokens to at most `length`, on the tokenizer's side."""
    return tokens[max(len(tokens) - length, 0) :] if truncates_left(tokenizer) else tokens[:length]


def encode_pair(
    tokenizer: Tokenizer, first: np.ndarray, second: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Joins two texts with their special tokens, and truncates them to fit `length`.

    Returns the tokens, a mask of those with token type 0, and whether any were cut. The longer text
    is cut first, as by `truncation="longest_first"`.
    """
    layout = _layout(tokenizer)
    room = length - sum(len(x) for x, _ in layout if isinstance(x, list))
    if room < 2:
        raise UserError(f"a length of {length} leaves no room for two texts; raise model.seq_len")
    texts = {"A": first, "B": second}
    shorter, longer = sorted(texts, key=lambda name: len(texts[name]))
    texts[shorter] = truncated(tokenizer, texts[shorter], room // 2)
    texts[longer] = truncated(tokenizer, texts[longer], room - len(texts[shorter]))
    pieces = [texts[x] if isinstance(x, str) else x for x, _ in layout]
    tokens = np.concatenate(pieces, dtype=tokenizer.dtype, casting="unsafe")
    types = np.repeat([kind for _, kind in layout], list(map(len, pieces)))
    return tokens, types == 0, len(first) + len(second) > room
