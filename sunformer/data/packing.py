"""Examples packed side by side into rows, so that little work is spent on padding.

They are packed once, in a seeded order, and each epoch takes the rows in a new order.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from sunformer.batch import Batch, Packing
from sunformer.data.batches import Work, in_turn
from sunformer.data.cache import Tokenized
from sunformer.data.targets import Targets, in_order
from sunformer.data.tokenizers import Tokenizer
from sunformer.models.architecture import Architecture, Task
from sunformer.models.head import OF_EACH_OUTPUT

MASKED_SHARE = 0.15
_OPEN_ROWS = 24  # that an example may still go into
_UNIT = 8  # a row's length is a multiple of this, if the longest that is allowed leaves room


@dataclasses.dataclass(frozen=True)
class Framing:
    """How a task turns examples into inputs and targets."""

    task: Task
    causal: bool = True
    start_token: int = 0  # for seq2seq
    mask_token: int = 0  # these two for masked_token
    vocab_size: int = 0
    outputs: int = 0  # of a head with labels
    has_types: bool = False  # whether the model tells the texts of a pair apart


@dataclasses.dataclass(frozen=True)
class Packed(Framing):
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
    labels: np.ndarray  # for each place that a head with labels reads
    bounds: np.ndarray  # row r has the examples from bounds[r] up to bounds[r + 1]
    rows: int  # in a training batch
    length: int
    source_length: int
    class_weights: np.ndarray | None = None

    @property
    def owners(self) -> np.ndarray:
        """The example of each label, by its place in the rows' order."""
        return np.repeat(np.arange(len(self.members)), np.diff(self.label_bounds))

    @property
    def row_count(self) -> int:
        return len(self.bounds) - 1

    @property
    def steps_per_epoch(self) -> float:
        return self.row_count / self.rows

    @functools.cached_property
    def work(self) -> Work:
        T, S = (
            x[: self.bounds[:10_000][-1]].astype(float) for x in (self.lengths, self.source_lengths)
        )
        predictions = MASKED_SHARE * T if self.task == "masked_token" else T
        predictions = np.diff(self.label_bounds[: len(T) + 1]) if self.outputs else predictions
        pairs = T * (T + 1) / 2 if self.causal else T * T
        per_batch = self.rows / (len(self.bounds[:10_000]) - 1)
        return Work(*(x.sum() * per_batch for x in (T, pairs, predictions, S, S * S, T * S)))

    def get_batch(self, seed: int, step: int, share: range | None = None) -> Batch:
        chosen = in_turn(seed, step, self.rows, self.row_count).tolist()
        rng = np.random.default_rng([seed, step])
        return self._batch(chosen, rng.integers(2**32, size=(self.rows, 2), dtype=np.uint32), share)

    def eval_batches(
        self, rows: int, share: range | None = None, first: int = 0
    ) -> Iterator[Batch]:
        for start in range(first, self.row_count, rows):
            chosen = list(range(start, min(start + rows, self.row_count)))
            keys = np.array([[0, row] for row in chosen], np.uint32)  # so masks are always the same
            yield self._batch(chosen, keys, share or range(rows))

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
    def _places(self) -> int | None:
        """The most positions in a row that the head reads, unless it reads all."""
        if self.outputs:
            return _UNIT * math.ceil(np.diff(self.label_bounds[self.bounds]).max() / _UNIT)
        return math.ceil(MASKED_SHARE * self.length) if self.task == "masked_token" else None

    def _batch(self, chosen: list[int], keys: np.ndarray, share: range | None) -> Batch:
        share = share or range(len(chosen))

        def blank(*shape: int | None, dtype: type = np.int32) -> Any:
            return np.zeros((len(share), *filter(None, shape)), dtype) if all(shape) else None

        predicted = self._places or self.length, *self.labels.shape[1:]
        sizes = self.length, self._places, *[self.source_length] * 2, self.length * self.has_types
        batch = Batch(
            blank(self.length),
            blank(*predicted, dtype=np.float32 if predicted[1:] else np.int32),
            blank(*predicted, dtype=np.float32),
            keys[np.array(share) % len(keys)],
            Packing(*map(blank, sizes)),
        )
        for at, row in enumerate(chosen[share.start : share.stop]):
            self._fill(batch, at, range(*self.bounds[row : row + 2]))
        return batch

    def _fill(self, batch: Batch, at: int, members: range) -> None:
        """Writes one row. Its examples have segment ids from 1 on, and padding has 0."""
        inputs, targets, weights, key = (x[at] for x in batch[:4])
        packing = jax.tree.map(lambda x: x[at], batch.packing)
        segments, places, source, source_segments, types, _ = packing
        marked, own, encoded = np.zeros(self.length, bool), slice(0, 0), slice(0, 0)
        for number, member in enumerate(members):
            T, S = int(self.lengths[member]), int(self.source_lengths[member])
            whole = slice(
                start := int(self.starts[member]), start + S + T + (self.task == "next_token")
            )
            tokens, scored, own = (
                self.tokens[whole],
                self.scored[whole],
                slice(own.stop, own.stop + T),
            )
            segments[own] = number + 1
            if self.task == "next_token":
                inputs[own], targets[own], weights[own] = tokens[:-1], tokens[1:], scored[1:]
            elif self.task == "seq2seq":
                encoded = slice(encoded.stop, encoded.stop + S)
                source[encoded], source_segments[encoded] = tokens[:S], number + 1
                inputs[own] = self.start_token, *tokens[S:-1]
                targets[own], weights[own] = tokens[S:], 1
            else:
                inputs[own], marked[own] = tokens, scored
        if self.has_types:
            types[:] = (segments > 0) & ~marked
        if self.outputs:
            labels = self.labels[slice(*self.label_bounds[[members.start, members.stop]])]
            places[: len(labels)] = self._read_places(members, marked)
            targets[: len(labels)], weights[: len(labels)] = labels, self._weights(labels)
        if self.task == "masked_token":
            rng, count = np.random.default_rng(key), max(round(MASKED_SHARE * marked.sum()), 1)
            hidden = rng.choice(np.flatnonzero(marked), count, replace=False)
            places[:count], targets[:count], weights[:count] = hidden, inputs[hidden], 1
            # BERT's recipe: 8 in 10 are masked, 1 becomes a random token, and 1 stays.
            fate, others = rng.random(count), rng.integers(self.vocab_size, size=count)
            inputs[hidden] = np.select(
                [fate < 0.8, fate < 0.9], [self.mask_token, others], inputs[hidden]
            )

    def _read_places(self, members: range, marked: np.ndarray) -> np.ndarray:
        """Each word's first token, or else the one of each example that sees all its others."""
        if self.task == "token_classification":
            return np.flatnonzero(marked)
        ends = np.cumsum(lengths := self.lengths[members.start : members.stop])
        return ends - 1 if self.causal else ends - lengths

    def _weights(self, labels: np.ndarray) -> np.ndarray | int:
        if (by_class := self.class_weights) is None:
            return 1
        return by_class[labels] if labels.ndim == 1 else 1 + labels * (by_class - 1)


def pack(
    framing: Framing,
    data: Tokenized,
    members: np.ndarray,
    labels: Targets | None,
    batch_size: int,
    seq_len: int,
    *,
    full_rows: bool = False,
) -> Packed:
    """Packs those examples of `data`, in that order.

    `labels` translates those of its index, and without them every target is 0. A batch gets the
    rows that hold `batch_size` examples on average. Unless they are to be full, rows are only as
    long as that and the longest example need, so that few examples fill them.
    """
    whole, source_lengths = (data.entries[name][members] for name in ("length", "source_length"))
    sizes = whole - source_lengths - (framing.task == "next_token"), source_lengths
    rows = max(min(int(batch_size * x.mean() / x.max()) for x in sizes if x.any()), 1)
    needed = (max(x.max(), min(batch_size, len(x)) * x.mean() / rows) for x in sizes)
    limits = [min(seq_len, _UNIT * math.ceil(x / _UNIT)) for x in needed]
    limits = [seq_len if full_rows and x else x for x in limits]
    limits = [max(limit, int(x.max())) for limit, x in zip(limits, sizes, strict=True)]

    homes = _first_fit(sizes, limits, len(members) if full_rows else batch_size)
    order, bounds = np.argsort(homes, kind="stable"), np.append(0, np.cumsum(np.bincount(homes)))
    members, count = members[order], len(bounds) - 1
    offsets = np.cumsum(data.entries["length"], dtype=np.int64) - data.entries["length"]
    counts = np.full(len(members), int(framing.outputs > 0))
    if framing.task == "token_classification":
        counts = np.add.reduceat(data.scored, offsets, dtype=np.int64)[members]
    blank = np.zeros((counts.sum(), *[framing.outputs] * (framing.task in OF_EACH_OUTPUT)), int)
    return Packed(
        **vars(dataclasses.replace(framing, has_types=framing.has_types and not data.scored.all())),
        tokens=data.tokens,
        scored=data.scored,
        starts=offsets[members],
        lengths=sizes[0][order],
        source_lengths=source_lengths[order],
        members=members,
        text_keys=data.entries["text_key"][members],
        label_bounds=np.append(0, np.cumsum(counts)),
        labels=blank if labels is None else in_order(labels, data.entries["label"][members]),
        bounds=bounds,
        rows=min(max(round(batch_size * count / len(members)), 1), count),
        length=limits[0],
        source_length=limits[1],
    )


def _first_fit(sizes: tuple[np.ndarray, np.ndarray], limits: list[int], most: int) -> np.ndarray:
    """Each example's row: the oldest of the open ones that has room, or a new one."""
    homes, count = np.empty(len(sizes[0]), np.int32), 0
    open_rows: list[list[int]] = []  # the room for tokens, source tokens and examples; the number
    for example, (T, S) in enumerate(zip(*(map(int, x) for x in sizes), strict=True)):
        for row in open_rows:
            if row[0] >= T and row[1] >= S and row[2]:
                break
        else:
            row, count = [*limits, most, count], count + 1
            open_rows = [*open_rows[1 - _OPEN_ROWS :], row]
        row[:3], homes[example] = (row[0] - T, row[1] - S, row[2] - 1), row[3]
    return homes


def framing_of(a: Architecture, tokenizer: Tokenizer) -> Framing:
    mask = tokenizer.mark("mask") if a.task == "masked_token" else 0
    has_types = a.pools and a.token_types > 1
    return Framing(a.task, a.causal, a.start_token, mask, tokenizer.size, len(a.labels), has_types)
