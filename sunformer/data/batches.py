"""The `Split` protocol, and the simplest split: windows on a stream of tokens."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from sunformer.batch import AnyBatch, Batch
from sunformer.data.shards import Shards

GOLDEN_SHARE = (math.sqrt(5) - 1) / 2  # its multiples spread most evenly, modulo 1


class Work(NamedTuple):
    """A batch's average counts without padding, for FLOPs. A pair is a query and a key it sees."""

    tokens: float
    pairs: float
    predictions: float
    source_tokens: float = 0
    source_pairs: float = 0
    cross_pairs: float = 0


class Split(Protocol):
    """The training or the validation part of a data set.

    `share` is the rows that a process wants. Those past the batch's last are padding.
    """

    @property
    def rows(self) -> int: ...

    @property
    def length(self) -> int: ...

    @property
    def steps_per_epoch(self) -> float: ...

    @property
    def work(self) -> Work: ...

    def get_batch(self, seed: int, step: int, share: range | None = None) -> AnyBatch:
        """Returns a step's batch. Only the seed and step decide it, so a run resumes exactly."""

    def tokens_in(self, seed: int, step: int) -> float:
        """Counts the tokens of that batch without padding, or returns NaN if it has no tokens."""

    def eval_batches(self, rows: int, share: range | None = None) -> Iterator[AnyBatch]:
        """Yields batches of one shape that cover the split once."""

    def opening(self, count: int) -> list[int]:
        """Returns up to `count` of the split's first tokens."""

    def describe(self) -> str: ...


def stream_work(rows: int, length: int) -> Work:
    """Returns the counts for a batch of full rows under causal attention."""
    return Work(rows * length, rows * length * (length + 1) / 2, rows * length)


@functools.lru_cache(2)
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    """Returns an epoch's shuffle: a seeded permutation of `count` indices."""
    return np.random.default_rng([seed, epoch, 0]).permutation(count)


def step_indices(seed: int, step: int, rows: int, count: int) -> np.ndarray:
    """Returns the indices of a step's examples. Epochs are reshuffled, and a step may span two."""
    epochs, positions = np.divmod(step * rows + np.arange(rows), count)
    each = (epoch_order(seed, int(x), count)[positions[epochs == x]] for x in np.unique(epochs))
    return np.concatenate(list(each))


def strided_order(seed: int, epoch: int, count: int, places: range) -> np.ndarray:
    """Returns some places of a seeded permutation that needs no table: a stride, modulo `count`.

    The stride is near the golden section, so any run of places spreads over all the indices.
    """
    rng = np.random.default_rng([seed, epoch, 0])
    first = int(rng.integers(count))
    stride = int(count * (GOLDEN_SHARE + rng.random() / math.sqrt(count)))
    while math.gcd(stride, count) != 1:
        stride += 1
    return np.array([(first + place * stride) % count for place in places], np.int64)


def dropout_keys(rng: np.random.Generator, rows: int) -> np.ndarray:
    return rng.integers(2**32, size=(rows, 2), dtype=np.uint32)


@dataclasses.dataclass(frozen=True)
class Windows:
    """A split of running text, read in windows of `length` tokens.

    Training samples them at random offsets, and evaluation takes consecutive ones. With
    `in_epochs`, training takes the consecutive ones too, reshuffled in each epoch.
    """

    tokens: np.ndarray | Shards
    rows: int
    length: int
    in_epochs: bool = False
    spans: np.ndarray | None = None  # (N, 2): the starts and ends of the only parts that count

    @functools.cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the spans' offsets in `tokens`, and their offsets once concatenated."""
        spans = np.array([[0, len(self.tokens)]]) if self.spans is None else self.spans
        return spans[:, 0], np.append(0, np.cumsum(spans[:, 1] - spans[:, 0]))

    @property
    def size(self) -> int:
        """Returns the number of tokens in the spans."""
        return int(self._bounds[1][-1])

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Gathers the tokens at these positions of the concatenated spans."""
        starts, joined_starts = self._bounds
        span = np.searchsorted(joined_starts, positions, side="right") - 1
        return self.tokens[starts[span] + positions - joined_starts[span]]

    @property
    def steps_per_epoch(self) -> float:
        if self.in_epochs:
            return math.ceil((self.size - 1) / (self.rows * self.length))
        return self.size / (self.rows * self.length)

    @property
    def work(self) -> Work:
        return stream_work(self.rows, self.length)

    def get_batch(self, seed: int, step: int, share: range | None = None) -> Batch:
        rng = np.random.default_rng([seed, step])
        if self.in_epochs:
            starts = self._starts_in_epoch(seed, step)
        else:
            starts = rng.integers(self.size - self.length, size=self.rows)
        return self.at(starts, dropout_keys(rng, self.rows), share)

    def tokens_in(self, seed: int, step: int) -> int:
        if not self.in_epochs:
            return self.rows * self.length
        return int(np.clip(self.size - 1 - self._starts_in_epoch(seed, step), 0, self.length).sum())

    def _starts_in_epoch(self, seed: int, step: int) -> np.ndarray:
        """Returns a step's window offsets, padded to `rows` with the end of the text.

        An epoch's windows are dealt out to its steps in turn, so that none is left with just a few.
        """
        steps = int(self.steps_per_epoch)
        count = math.ceil((self.size - 1) / self.length)
        epoch, turn = divmod(step, steps)
        if isinstance(self.tokens, Shards):  # of which a shuffle's table might not fit in memory
            places = range(turn * count // steps, (turn + 1) * count // steps)
            offsets = strided_order(seed, epoch, count, places) * self.length
        else:
            offsets = epoch_order(seed, epoch, count)[turn::steps] * self.length
        return np.pad(offsets, (0, self.rows - len(offsets)), constant_values=self.size)

    def eval_batches(self, rows: int, share: range | None = None) -> Iterator[Batch]:
        for first in range(0, self.size - 1, rows * self.length):
            yield self.at(first + self.length * np.arange(rows), None, share)

    def opening(self, count: int) -> list[int]:
        return self.take(np.arange(min(count, self.size))).tolist()

    def describe(self) -> str:
        return f"{self.size:,} tokens; a step takes {self.rows} windows of {self.length}"

    def at(
        self, starts: np.ndarray, keys: np.ndarray | None = None, share: range | None = None
    ) -> Batch:
        """Builds the (B, T) batch of the windows at `starts`. Targets past the end weigh 0."""
        keys = np.zeros((1, 2), np.uint32) if keys is None else keys
        rows = np.arange(len(starts)) if share is None else np.array(share)
        starts = np.append(starts, self.size)[np.minimum(rows, len(starts))]
        positions = starts[:, None] + np.arange(self.length + 1)
        windows = self.take(np.minimum(positions, self.size - 1)).astype(np.int32)
        weights = (positions[:, 1:] < self.size).astype(np.float32)
        return Batch(windows[:, :-1], windows[:, 1:], weights, keys[rows % len(keys)])
