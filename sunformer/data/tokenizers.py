"""Text as bytes or as characters."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from sunformer.errors import UserError


class ByteTokenizer:
    """The bytes of the text in UTF-8."""

    size = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def to_json(self) -> dict[str, Any]:
        return {"kind": "byte"}


@dataclasses.dataclass(frozen=True)
class CharTokenizer:
    """Each character's place in a sorted alphabet."""

    alphabet: str

    @property
    def size(self) -> int:
        return len(self.alphabet)

    def encode(self, text: str) -> np.ndarray:
        if unknown := set(text).difference(self.alphabet):
            shown = "".join(sorted(unknown))[:20]
            raise UserError(f"the text has characters that the model never saw: {shown!r}")
        known, points = (np.frombuffer(x.encode("utf-32-le"), "<u4") for x in (self.alphabet, text))
        table = np.zeros(known[-1] + 1, np.min_scalar_type(self.size - 1))
        table[known] = np.arange(self.size)
        return table[points]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "char", "alphabet": self.alphabet}


Tokenizer = ByteTokenizer | CharTokenizer


def fit_tokenizer(kind: str, *texts: str) -> Tokenizer:
    if kind == "byte":
        return ByteTokenizer()
    return CharTokenizer("".join(sorted(set[str]().union(*texts))))


def tokenizer_from_json(stored: dict[str, Any]) -> Tokenizer:
    return ByteTokenizer() if stored["kind"] == "byte" else CharTokenizer(stored["alphabet"])
