"""Tokenizes records, and gives a task the pieces that it makes its examples from."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sunformer.data.pairs import encode_pair, truncated
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.spelling import continued, count_unknown, without_special_tokens
from sunformer.data.templates import TEXT
from sunformer.data.tokenizers import HubTokenizer, Tokenizer
from sunformer.data.words import words_of


class Example(NamedTuple):
    """One training sequence, before it is packed into a row."""

    tokens: np.ndarray
    # The loss mask. Where a whole text has the label, it marks the first text of a pair instead.
    scored: np.ndarray
    source_length: int = 0  # so many of the tokens are an encoder's
    label: str = ""  # a list of them is in JSON


class TextTokens(NamedTuple):
    """A record's tokens, with no special tokens around them."""

    text: np.ndarray
    second: np.ndarray  # of its target or its pair


Keyed = tuple[Example, int, int]  # with hashes of its text and target, which link duplicates


def keyed(example: Example, record: Record) -> Keyed:
    """Adds the hashes that keep a record's duplicates on one side of the validation split."""
    text_key = _key(record.text)
    return example, text_key, _key(record.target) if record.target else text_key


def _key(text: object) -> int:
    """Hashes a text, ignoring case and spacing."""
    return zlib.crc32(" ".join(str(text).casefold().split()).encode())


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A tokenizer with the run's length and template. `Notes` count what it cuts."""

    tokenizer: Tokenizer
    seq_len: int
    template: str = TEXT
    completion_only: bool = True
    date: str | None = None  # what a chat template takes for today, as 2030-12-31
    prompts: tuple[str, str] = ("", "")  # an embedder's, before a query and before a document

    @functools.cached_property
    def prefix(self) -> np.ndarray:
        """Returns the special tokens before a text, such as BOS or [CLS]."""
        return np.array(self.tokenizer.prefix, self.tokenizer.dtype)

    @functools.cached_property
    def suffix(self) -> np.ndarray:
        """Returns the special tokens after a text, such as [SEP]."""
        return np.array(self.tokenizer.suffix, self.tokenizer.dtype)

    @functools.cached_property
    def room(self) -> int:
        """Returns how many tokens of a text fit between the prefix and the suffix."""
        return max(self.seq_len - len(self.prefix) - len(self.suffix), 1)

    def tokens(
        self,
        records: Sequence[Record],
        notes: Notes,
        *,
        shows_label: bool = False,
        continues: bool = False,
    ) -> list[TextTokens]:
        """Tokenizes each record's text in the template, and its target or pair.

        Args:
          shows_label: whether the template may put the label into the text.
          continues: whether the target follows the text directly, and is tokenized so.
        """
        tokenizer = self.tokenizer
        texts = [
            x.filled(self.template, shows_label) if isinstance(x.text, str) else "" for x in records
        ]
        seconds = [
            x.target if x.target and isinstance(x.text, str) else x.pair or "" for x in records
        ]
        text_ids = tokenizer.encode_all(texts)
        count_unknown(tokenizer, texts, text_ids, notes)
        second_ids = [self.prefix[:0]] * len(records)
        if any(seconds):
            second_ids = tokenizer.encode_all(seconds)
            count_unknown(tokenizer, seconds, second_ids, notes)
        pairs = list(zip(text_ids, second_ids, strict=True))
        # Our own tokenizers go by the character, and no text can spell their special tokens.
        if not isinstance(tokenizer, HubTokenizer):
            return [TextTokens(*pair) for pair in pairs]

        if continues:
            wholes = [b and a + b for a, b in zip(texts, seconds, strict=True)]
            joined = tokenizer.encode_all(wholes)
            pairs = [
                continued(tokenizer, target, prompt, both) if target else (prompt, both)
                for target, prompt, both in zip(seconds, text_ids, joined, strict=True)
            ]
        return [
            TextTokens(without_special_tokens(tokenizer, text, at_end=not continues), second)
            for text, second in pairs
        ]

    def prompted(self, texts: Sequence[str], prompt: str, notes: Notes) -> list[np.ndarray]:
        """Tokenizes each text after the prompt, as a whole input. None comes out empty."""
        texts = [prompt + text for text in texts]
        token_ids = self.tokenizer.encode_all(texts)
        count_unknown(self.tokenizer, texts, token_ids, notes)
        start = self.join([self.tokenizer.special_ids.get("bos", 0)])
        wrapped = (self.wrap(tokens, notes) for tokens in token_ids)
        return [tokens if len(tokens) else start for tokens in wrapped]

    def join(self, *parts: np.ndarray | list[int]) -> np.ndarray:
        """Concatenates tokens, in the tokenizer's dtype."""
        return np.concatenate(parts, dtype=self.prefix.dtype, casting="unsafe")

    def wrap(self, tokens: np.ndarray, notes: Notes) -> np.ndarray:
        """Truncates a text's tokens to the length, and adds the special tokens around them."""
        if len(tokens) > self.room:
            notes[f"texts were cut to {self.seq_len} tokens"] += 1
        return self.join(self.prefix, truncated(self.tokenizer, tokens, self.room), self.suffix)

    def missing_end(self, tokens: np.ndarray) -> list[int]:
        """Returns the EOS token as a list, unless the tokens end in it or there is none."""
        end = self.tokenizer.special_ids.get("eos")
        return [] if end is None or tokens[-1:].tolist() == [end] else [end]

    def note_split(self, notes: Notes) -> None:
        """Counts a record that became several examples."""
        notes[f"records were split into parts of {self.seq_len} tokens"] += 1

    def model_input(self, record: Record, tokens: TextTokens, notes: Notes) -> Example:
        """Makes the input of an encoder or a classifier from a record's text and any pair."""
        if record.pair is None:
            wrapped = self.wrap(tokens.text, notes)
            return Example(wrapped, _all_true(len(wrapped)))
        both, of_first_type, was_cut = encode_pair(self.tokenizer, *tokens, self.seq_len)
        if was_cut:
            notes[f"pairs were cut to {self.seq_len} tokens"] += 1
        return Example(both, of_first_type)

    def whole(self, record: Record, notes: Notes) -> Example:
        """Tokenizes one record as `model_input`. An empty text becomes one start token."""
        (tokens,) = self.tokens([record._replace(target=None)], notes)
        example = self.model_input(record, tokens, notes)
        if len(example.tokens):
            return example
        return Example(self.join([self.tokenizer.special_ids.get("bos", 0)]), _all_true(1))

    def by_word(self, record: Record, notes: Notes) -> list[tuple[Example, list[int]]]:
        """Splits a record between words into examples that fit, each with its words' numbers.

        A word's first token is scored. A word that the tokenizer drops whole is in no example.
        """
        pieces = words_of(record).with_spaces()
        words = [x[: self.room] for x in self.tokenizer.encode_all(pieces)]
        count_unknown(self.tokenizer, pieces, words, notes)
        parts: list[list[int]] = []
        room = 0
        for number, word in enumerate(words):
            if not len(word):
                notes["words have no tokens, and so no label"] += 1
                continue
            if len(word) > room:
                parts.append([])
                room = self.room
            parts[-1].append(number)
            room -= len(word)
        if len(parts) > 1:
            self.note_split(notes)

        def example(numbers: list[int]) -> Example:
            pieces = self.prefix, *(words[n] for n in numbers), self.suffix
            tokens = self.join(*pieces)
            word_starts = np.cumsum([len(x) for x in pieces[:-2]])
            return Example(tokens, np.isin(np.arange(len(tokens)), word_starts))

        return [(example(numbers), numbers) for numbers in parts]


@functools.lru_cache(1024)
def _all_true(size: int) -> np.ndarray:
    return np.frombuffer(b"\1" * size, bool)  # read-only, so examples can share it


def runs(flags: np.ndarray) -> list[list[int]]:
    """Returns the start and the end of each stretch of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def highlight_spans(
    tokenizer: Tokenizer, tokens: np.ndarray, spans: Sequence[tuple[int, int, str]]
) -> str:
    """Decodes tokens, with ⟦ ⟧ around each span of them and the span's remark inside."""
    ids = tokens.tolist()
    text = tokenizer.spelled(ids)
    for first, last, remark in reversed(spans):
        # Tokens spell otherwise when they are cut apart, so each place is found from the start.
        start = len(tokenizer.spelled(ids[:first]))
        end = len(tokenizer.spelled(ids[:last]))
        text = f"{text[:start]}⟦{text[start:end]}{remark}⟧{text[end:]}"
    return text
