"""Sequence packing: examples lie side by side in rows, so that little work goes on padding.

They are packed once, in a seeded order, and each epoch takes the rows in a new order.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from sunformer.batch import Batch, Packing
from sunformer.data.batches import Work, step_indices
from sunformer.data.cache import Tokenized
from sunformer.data.encoding import Example

_OPEN_ROWS = 24  # that an example may still go into
_UNIT = 8  # a row's length is a multiple of this, if the longest that is allowed leaves room
_SAMPLED_ROWS = 10_000
# For each label: a class, a float for each output, or a class for each word.
Targets = np.ndarray | list[np.ndarray]
Row = Any  # a `Batch` of writable NumPy arrays, without the axis B


def gather_targets(targets: Targets, numbers: np.ndarray) -> np.ndarray:
    """Concatenates the targets of the labels with these numbers."""
    if isinstance(targets, list):
        return np.concatenate([targets[number] for number in numbers])
    return targets[numbers]


@dataclasses.dataclass(frozen=True)
class Collator:
    """Turns the examples of one row into inputs and targets. Each task has a subclass."""

    causal: bool
    lookahead: ClassVar[int] = 0  # tokens at an example's end that are only targets

    def fill(self, row: Row, examples: Sequence[Example], targets: np.ndarray) -> None:
        """Writes the examples, and their labels' targets, into a row of zeros."""
        raise NotImplementedError

    def gathered(self, length: int, most_labels: int) -> int | None:
        """Returns how many of a row's positions the head reads, or None for all."""
        return None

    def predictions(self, lengths: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        """Returns how many predictions each example makes on average."""
        return lengths

    def label_counts(self, scored: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Counts the labels of each example, which begins at its entry of `starts`."""
        return np.zeros(len(starts), np.int64)

    def has_token_types(self, scored: np.ndarray) -> bool:
        """Returns whether rows need token type ids."""
        return False


@dataclasses.dataclass(frozen=True)
class Packed:
    """A split of packed examples."""

    collator: Collator
    _: dataclasses.KW_ONLY
    tokens: np.ndarray
    scored: np.ndarray
    # These have an entry for each example, in the order of the rows.
    starts: np.ndarray
    lengths: np.ndarray  # in the model's own row
    source_lengths: np.ndarray
    members: np.ndarray  # its number in the data
    text_keys: np.ndarray  # equal for equal first texts
    label_bounds: np.ndarray  # example n has the labels from label_bounds[n] up to the next
    labels: np.ndarray  # for each position that a head with labels reads
    bounds: np.ndarray  # row r has the examples from bounds[r] up to bounds[r + 1]
    rows: int  # in a training batch
    length: int
    source_length: int
    has_token_types: bool
    class_weights: np.ndarray | None = None

    @property
    def owners(self) -> np.ndarray:
        """Returns the index of each label's example, in packed order."""
        return np.repeat(np.arange(len(self.members)), np.diff(self.label_bounds))

    @property
    def row_count(self) -> int:
        return len(self.bounds) - 1

    @property
    def steps_per_epoch(self) -> float:
        return self.row_count / self.rows

    @functools.cached_property
    def work(self) -> Work:
        bounds = self.bounds[:_SAMPLED_ROWS]
        T = self.lengths[: bounds[-1]].astype(float)
        S = self.source_lengths[: bounds[-1]].astype(float)
        predictions = self.collator.predictions(T, np.diff(self.label_bounds[: len(T) + 1]))
        pairs = T * (T + 1) / 2 if self.collator.causal else T * T
        per_batch = self.rows / (len(bounds) - 1)
        return Work(*(x.sum() * per_batch for x in (T, pairs, predictions, S, S * S, T * S)))

    def get_batch(self, seed: int, step: int, share: range | None = None) -> Batch:
        indices = step_indices(seed, step, self.rows, self.row_count).tolist()
        rng = np.random.default_rng([seed, step])
        keys = rng.integers(2**32, size=(self.rows, 2), dtype=np.uint32)
        return self._batch(indices, keys, share)

    def tokens_in(self, seed: int, step: int) -> int:
        rows = step_indices(seed, step, self.rows, self.row_count)
        examples = np.concatenate([np.arange(*self.bounds[row : row + 2]) for row in rows])
        return int(self.lengths[examples].sum() + self.source_lengths[examples].sum())

    def eval_batches(
        self, rows: int, share: range | None = None, first: int = 0
    ) -> Iterator[Batch]:
        for start in range(first, self.row_count, rows):
            indices = list(range(start, min(start + rows, self.row_count)))
            keys = np.array([[0, row] for row in indices], np.uint32)  # so masks never change
            yield self._batch(indices, keys, share or range(rows))

    def opening(self, count: int) -> list[int]:
        return self.tokens[self.starts[0] :][: min(count, self.lengths[0])].tolist()

    def describe(self) -> str:
        count, tokens = len(self.starts), int(self.lengths.sum() + self.source_lengths.sum())
        full = tokens / (self.row_count * (self.length + self.source_length))
        return (
            f"{count:,} examples of {tokens:,} tokens; a step takes "
            f"{count / self.steps_per_epoch:.1f} of them, in {self.rows} rows of {self.length} "
            f"that are {full:.0%} full"
        )

    @functools.cached_property
    def _gathered(self) -> int | None:
        most_labels = int(np.diff(self.label_bounds[self.bounds]).max())
        return self.collator.gathered(self.length, most_labels)

    def _batch(self, indices: list[int], keys: np.ndarray, share: range | None) -> Batch:
        """Collates the rows `chosen`, or a process's `share` of them, into a batch."""
        share = share or range(len(indices))

        def zeros(*shape: int | None, dtype: type = np.int32) -> Any:
            """Allocates zeros of shape (B, *shape), or returns None if a size is 0 or None."""
            return np.zeros((len(share), *filter(None, shape)), dtype) if all(shape) else None

        predicted = self._gathered or self.length, *self.labels.shape[1:]
        batch = Batch(
            inputs=zeros(self.length),
            targets=zeros(*predicted, dtype=np.float32 if self.labels.ndim > 1 else np.int32),
            weights=zeros(*predicted, dtype=np.float32),
            keys=keys[np.array(share) % len(keys)],
            packing=Packing(
                segments=zeros(self.length),
                gather_positions=zeros(self._gathered),
                source=zeros(self.source_length),
                source_segments=zeros(self.source_length),
                types=zeros(self.length if self.has_token_types else None),
            ),
        )
        for at, row in enumerate(indices[share.start : share.stop]):
            self._fill(jax.tree.map(operator.itemgetter(at), batch), *self.bounds[row : row + 2])
        return batch

    def _fill(self, row: Row, first: int, end: int) -> None:
        """Writes those examples into a row. Their segment ids start at 1, and padding has 0."""
        segments = np.repeat(np.arange(end - first) + 1, self.lengths[first:end])
        row.packing.segments[: len(segments)] = segments
        targets = self.labels[self.label_bounds[first] : self.label_bounds[end]]
        self.collator.fill(row, [self._example(n) for n in range(first, end)], targets)
        if self.class_weights is None:
            return
        if targets.ndim == 1:
            row.weights[: len(targets)] = self.class_weights[targets]
        else:  # the weights are those of the positives
            row.weights[: len(targets)] = 1 + targets * (self.class_weights - 1)

    def _example(self, number: int) -> Example:
        start = int(self.starts[number])
        source_length = int(self.source_lengths[number])
        end = start + source_length + int(self.lengths[number]) + self.collator.lookahead
        return Example(self.tokens[start:end], self.scored[start:end], source_length)


def pack(
    collator: Collator,
    data: Tokenized,
    members: np.ndarray,
    labels: Targets | None,
    batch_size: int,
    seq_len: int,
    *,
    full_rows: bool = False,
    per_row: int = 1,
) -> Packed:
    """Packs the examples `members` of `data` into rows, in that order.

    `labels` has the targets of each label in its index, and without them every target is 0. A batch
    gets the rows that hold `batch_size` examples on average. Unless they are to be full, rows are
    only as long as that, the longest example and `per_row` average ones need.
    """
    source_lengths = data.entries["source_length"][members]
    lengths = data.entries["length"][members] - source_lengths - collator.lookahead
    sizes = lengths, source_lengths
    rows = max(min(int(batch_size * x.mean() / x.max()) for x in sizes if x.any()), 1)
    rows = min(rows, math.ceil(batch_size / per_row))
    needed = (max(x.max(), min(batch_size, len(x)) * x.mean() / rows) for x in sizes)
    limits = [min(seq_len, _UNIT * math.ceil(x / _UNIT)) for x in needed]
    limits = [seq_len if full_rows and x else x for x in limits]
    limits = [max(limit, int(x.max())) for limit, x in zip(limits, sizes, strict=True)]

    row_ids = _first_fit(sizes, limits, len(members) if full_rows else batch_size)
    order = np.argsort(row_ids, kind="stable")
    bounds = np.append(0, np.cumsum(np.bincount(row_ids)))
    row_count = len(bounds) - 1
    members = members[order]
    starts = np.cumsum(data.entries["length"], dtype=np.int64) - data.entries["length"]
    label_counts = collator.label_counts(data.scored, starts)[members]
    if labels is None:
        targets = np.zeros(label_counts.sum(), int)
    else:
        targets = gather_targets(labels, data.entries["label"][members])
    return Packed(
        collator,
        tokens=data.tokens,
        scored=data.scored,
        starts=starts[members],
        lengths=lengths[order],
        source_lengths=source_lengths[order],
        members=members,
        text_keys=data.entries["text_key"][members],
        label_bounds=np.append(0, np.cumsum(label_counts)),
        labels=targets,
        bounds=bounds,
        rows=min(max(round(batch_size * row_count / len(members)), 1), row_count),
        length=limits[0],
        source_length=limits[1],
        has_token_types=collator.has_token_types(data.scored),
    )


def _first_fit(
    sizes: tuple[np.ndarray, np.ndarray], limits: list[int], max_examples: int
) -> np.ndarray:
    """Assigns each example to the oldest open row with room, or a new one (first-fit packing)."""
    row_ids = np.empty(len(sizes[0]), np.int32)
    count = 0
    open_rows: list[list[int]] = []  # the room for tokens, source tokens and examples; the number
    for example, (T, S) in enumerate(zip(*(map(int, x) for x in sizes), strict=True)):
        for row in open_rows:
            if row[0] >= T and row[1] >= S and row[2]:
                break
        else:
            row = [*limits, max_examples, count]
            count += 1
            open_rows = [*open_rows[1 - _OPEN_ROWS :], row]
        row[:3] = row[0] - T, row[1] - S, row[2] - 1
        row_ids[example] = row[3]
    return row_ids
