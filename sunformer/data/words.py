"""Splits text into words for token classification, and decodes BIO tags into entities (NER)."""

import itertools
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sunformer.data.labels import parse_list
from sunformer.data.records import Record

_TAG = re.compile(r"([BIESLU])(?:-(.+))?")


class Words(NamedTuple):
    """A text, and the start and end of each of its words."""

    text: str
    spans: list[tuple[int, int]]

    def each(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def with_spaces(self) -> list[str]:
        """Returns each word with the space before it, which byte-level BPE takes as part of it."""
        ends = [0, *(end for _, end in self.spans)]
        return [self.text[start:end] for start, end in itertools.pairwise(ends)]


def words_of(record: Record) -> Words:
    """Splits a record into words, unless it lists them.

    A text with labels is split at spaces, and one without as BERT does.
    """
    text = str(record.text)
    words = record.words
    if words is None and (record.label or record.labels):
        words = parse_list(text, r"\s+")
    if words is None:
        return Words(text, list(_spans(text)))
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    return Words(" ".join(words), [(n, n + len(x)) for n, x in zip(starts, words, strict=False)])


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Yields the words' spans as BERT splits them: punctuation and CJK characters stand alone."""

    def kind(position: int) -> int | str:
        letter = text[position]
        is_sign = letter in string.punctuation or unicodedata.category(letter)[0] == "P"
        stands_alone = is_sign or unicodedata.name(letter, "").startswith("CJK")
        if letter.isspace():
            return "space"
        return position if stands_alone else "word"

    for run_kind, run in itertools.groupby(range(len(text)), kind):
        if run_kind != "space":
            positions = list(run)
            yield positions[0], positions[-1] + 1


def are_entity_tags(labels: Sequence[str]) -> bool:
    return "O" in labels and all(x == "O" or _TAG.fullmatch(x) for x in labels)


def entities(tags: Sequence[str | None]) -> list[tuple[str, int, int]]:
    """Decodes tags into (type, first word, end) spans, as conlleval does. None is skipped."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for number, tag in enumerate(tags):
        if tag is None:
            continue
        if not (match := _TAG.fullmatch(tag)):
            is_open = False
            continue
        prefix, kind = match[1], match[2] or "entity"
        continues = is_open and prefix in "IEL" and found[-1][0] == kind
        start = found.pop()[1] if continues else number
        found.append((kind, start, number + 1))
        is_open = prefix in "BI"
    return found
