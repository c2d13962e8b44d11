"""Examples of several texts that stay in one row, and are each encoded apart.

An example's `scored` marks the first token of each text. Each text has its record's whole target:
one score for a scored pair, and otherwise an id for each text, which equal texts share.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.batch import Batch
from sunformer.data.encoding import Encoder, Example, Keyed, keyed
from sunformer.data.labels import parse_number
from sunformer.data.packing import Collator, Row, Targets
from sunformer.data.readers import Notes
from sunformer.data.records import Record, cell_text
from sunformer.data.streams import batched
from sunformer.errors import UserError

MOST_TEXTS = 1 << 24  # different ones, whose ids float32 targets hold exactly
_RECORDS_AT_ONCE = 256  # for the tokenizer


def examples(records: Iterable[Record], encoder: Encoder, notes: Notes) -> Iterator[Keyed]:
    """Yields an example for each record. Its first text is the query, and the rest documents."""
    for group in batched(records, _RECORDS_AT_ONCE):
        texts, labels = zip(*map(_texts_and_label, group), strict=True)
        columns = [
            encoder.prompted(column, encoder.prompts[number > 0], notes)
            for number, column in enumerate(zip(*texts, strict=True))
        ]
        for record, label, *tokens in zip(group, labels, *columns, strict=True):
            is_first = np.concatenate([np.arange(len(x)) == 0 for x in tokens])
            example = Example(encoder.join(*tokens), is_first, label=label)
            yield keyed(example, record._replace(target=record.pair or record.target))


def _texts_and_label(record: Record) -> tuple[list[str], str]:
    """Returns a record's texts, and its score or else their hashes.

    A blank negative becomes a copy of the positive, and so is never counted.
    """
    second = record.pair or record.target
    try:
        if second is None:
            raise UserError("it has no second text; name that column as the pair_column")
        negatives = [cell_text(name, cell) for name, cell in record.columns.items()]
        texts = [str(record.text), second, *(x if x.strip() else second for x in negatives)]
        if record.label is None:
            return texts, " ".join(map(_hash, texts))
        return texts, repr(parse_number(record.label))
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def _hash(text: str) -> str:
    """Hashes a text, ignoring case and spacing."""
    return hashlib.blake2b(" ".join(text.casefold().split()).encode(), digest_size=8).hexdigest()


def targets(labels: Sequence[str]) -> Targets:
    """Returns for each label its target, once for each text. Ids start at 1."""
    cells = np.array([label.split() for label in labels])
    if cells.shape[1] == 1:
        values = cells.astype(np.float32)
    else:
        distinct, ids = np.unique(cells, return_inverse=True)
        if len(distinct) > MOST_TEXTS:
            raise UserError(f"there are over {MOST_TEXTS:,} different texts; use fewer records")
        values = (ids.reshape(cells.shape) + 1).astype(np.float32)
    return list(np.broadcast_to(values[:, None], (len(values), _size(values), values.shape[1])))


def _size(targets: np.ndarray | jax.Array) -> int:
    """Returns the number of texts in a record, from the width of its targets."""
    return max(targets.shape[-1], 2)


def by_record(batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Returns the targets (N, width) and the weights (N,) of a batch's places for records."""
    size = _size(batch.targets)
    targets = jnp.reshape(batch.targets[:, ::size], (-1, batch.targets.shape[-1]))
    return targets, jnp.ravel(batch.weights[:, ::size, 0])


def texts_of(example: Example) -> list[np.ndarray]:
    return np.split(example.tokens, np.flatnonzero(example.scored)[1:])


@dataclasses.dataclass(frozen=True)
class GroupCollator(Collator):
    """Gives each text a segment, and gathers its first or its last token."""

    gathers_last: bool
    splits_examples: ClassVar[bool] = True

    def label_counts(self, scored: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return np.add.reduceat(scored, starts, dtype=np.int64)

    def gathered(self, length: int, most_labels: int) -> int:
        return most_labels

    def predictions(self, lengths: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        return label_counts

    def fill(self, row: Row, examples: Sequence[Example], targets: np.ndarray) -> None:
        is_first = np.concatenate([x.scored for x in examples])
        row.inputs[: len(is_first)] = np.concatenate([x.tokens for x in examples])
        row.packing.segments[: len(is_first)] = is_first.cumsum()
        is_gathered = np.roll(is_first, -1) if self.gathers_last else is_first
        row.packing.gather_positions[: len(targets)] = np.flatnonzero(is_gathered)
        row.targets[: len(targets)] = targets
        row.weights[: len(targets)] = 1
