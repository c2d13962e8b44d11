"""Reads a CoNLL file as a row for each sentence, and detects its word and tag columns."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sunformer.data.columns import ColumnRequest
from sunformer.data.readers import Cells, Row, lines
from sunformer.errors import UserError

ENTITY_TAG = re.compile(r"O|[BIESLU]([-_].+)?")
_SAMPLED_SENTENCES = 1000
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's numbers for a span of words, or an empty node

Sentence = dict[int, list[str]]  # each word's cells, by the number of its line


def conll_rows(path: Path, wanted: ColumnRequest) -> Iterator[Row]:
    """Yields each sentence's `tokens` and `tags`, and any other column by its number from 1.

    If several columns could be the tags there is no `tags`, and the row has each of them.
    """
    sample = list(itertools.islice(_sentences(path), _SAMPLED_SENTENCES))
    if not sample:
        return
    is_numbered = _is_numbered(sample)
    word_column = 1 if is_numbered else 0
    tag_columns = _tag_columns(sample, word_column)
    if _has_tags_first(sample):
        word_column = 1
        tag_columns = [0]
    if _has_documents_first(sample) and not (wanted.named[0] or wanted.preferred[0]):
        raise UserError(
            f"{path} has a document's name where the words usually are; set text_column and "
            "label_column to the numbers of their columns, from 1"
        )
    for number, sentence in enumerate(_sentences(path), start=1):
        words = _words(sentence) if is_numbered else list(sentence.values())
        columns = list(map(list, zip(*words, strict=True)))
        row: Cells = {"tokens": columns[word_column]}
        if len(tag_columns) == 1:
            row["tags"] = columns[tag_columns[0]]
        for index, column in enumerate(columns):
            if str(index + 1) in wanted.known or (index in tag_columns and "tags" not in row):
                row[str(index + 1)] = column
        yield f"{path}, line {min(sentence)}", number, row


def _sentences(path: Path) -> Iterator[Sentence]:
    """Yields each sentence's cells, without comments and document separators."""
    width = 0
    numbered = ((n, line.strip(" \t\ufeff")) for n, line in enumerate(lines(path), start=1))
    content = (x for x in numbered if not re.match(r"-DOCSTART-|# \S+( id)? = ", x[1]))
    for is_sentence, run in itertools.groupby(content, lambda x: bool(x[1])):
        if not is_sentence:
            continue
        block = dict(run)
        if any("\t" in line for line in block.values()):  # then a comment is a line with no tab
            items = itertools.dropwhile(lambda x: re.fullmatch("#[^\t]*", x[1]), block.items())
            block = dict(items)
        sentence = {n: re.split(r" *\t[ \t]*" if "\t" in x else " +", x) for n, x in block.items()}
        for number, cells in sentence.items():
            width = width or len(cells)
            if len(cells) != width:
                raise UserError(
                    f"{path}, line {number}: {len(cells)} columns, where the first word has "
                    f"{width}; each line needs a word and its tags, with blank lines between "
                    "sentences"
                )
        yield sentence


def _words(sentence: Sentence) -> list[list[str]]:
    """Returns a numbered sentence's word lines, without multiword tokens and empty nodes."""
    return [cells for cells in sentence.values() if not _NOT_A_WORD.fullmatch(cells[0])]


def _is_numbered(sample: Sequence[Sentence]) -> bool:
    """Returns whether the first column numbers each sentence's words, from 0 or 1."""
    for sentence in sample:
        words = _words(sentence)
        counts = ([str(first + n) for n in range(len(words))] for first in (0, 1))
        if not words or len(words[0]) < 2 or [cells[0] for cells in words] not in counts:
            return False
    # Sentences of one word each may just be numbers with their tags.
    return any(len(x) > 1 or len(_words(x)[0]) > 2 for x in sample)


def _has_tags_first(sample: Sequence[Sentence]) -> bool:
    """Returns whether each line is an entity tag and then a word, as in the MIT corpora."""
    lines = [cells for sentence in sample for cells in sentence.values()]
    are_tags = [all(map(ENTITY_TAG.fullmatch, column)) for column in zip(*lines, strict=True)]
    return are_tags == [True, False] and any(len(cells[0]) > 1 for cells in lines)


def _has_documents_first(sample: Sequence[Sentence]) -> bool:
    """Returns whether the first column is constant in each sentence, as in OntoNotes."""
    sentences = [list(x.values()) for x in sample if len(x) > 1]
    are_constant = all(len({cells[0] for cells in x}) == 1 for x in sentences)
    return bool(sentences) and are_constant and len(sentences[0][0]) > 2


def _tag_columns(sample: Sequence[Sentence], word_column: int) -> list[int]:
    """Returns the indices, from 0, of the columns that could hold the tags."""
    lines = [cells for x in sample for cells in (_words(x) if word_column else x.values())]
    values = {n: {cells[n] for cells in lines} for n in range(word_column + 1, len(lines[0]))}
    filled = [n for n, x in values.items() if not x <= {"-", "_"}]
    entities = [n for n in filled if all(map(ENTITY_TAG.fullmatch, values[n]))]
    if word_column:  # the layouts with numbers have no usual place
        return entities or filled
    return filled[-1:]  # as in the shared tasks of 2000 to 2003
