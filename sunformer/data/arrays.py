"""A dataset of the user's in-memory arrays: a dict of columns, with a row for each example."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
from jax.typing import ArrayLike

from sunformer.batch import Examples
from sunformer.config.fields import DataConfig
from sunformer.data.batches import Work, step_indices
from sunformer.data.dataset import Dataset
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError

Columns = Mapping[str, ArrayLike]
_HASHED_BYTES = 1 << 24  # at once, so that an array that is mapped from a file stays there


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Makes batches from some rows of the user's arrays, reshuffled for each epoch.

    A batch may span two epochs.
    """

    columns: dict[str, np.ndarray]
    members: np.ndarray  # the rows that belong to this split
    rows: int
    length: int

    @property
    def steps_per_epoch(self) -> float:
        return len(self.members) / self.rows

    @property
    def work(self) -> Work:
        return Work(math.nan, math.nan, math.nan)  # only the objective knows what a token is

    def get_batch(self, seed: int, step: int, share: range | None = None) -> Examples:
        indices = step_indices(seed, step, self.rows, len(self.members))
        keys = np.random.default_rng([seed, step]).integers(2**32, size=(self.rows, 2))
        return self._batch(indices, keys, 1, share)

    def tokens_in(self, seed: int, step: int) -> float:
        return math.nan

    def eval_batches(self, rows: int, share: range | None = None) -> Iterator[Examples]:
        """Yields each example once, in batches of `rows`.

        An objective has no padding mask, so the last examples are repeated to fill their batches.
        """
        rng = np.random.default_rng(0)
        start = 0
        while left := len(self.members) - start:
            count = next(n for n in range(min(left, rows), 0, -1) if rows % n == 0)
            indices = np.arange(start, start + count)
            keys = rng.integers(2**32, size=(count, 2))
            repeats = rows // count
            start += count
            yield self._batch(
                np.tile(indices, repeats), np.tile(keys, (repeats, 1)), repeats, share
            )

    def opening(self, count: int) -> list[int]:
        return []

    def describe(self) -> str:
        names = ", ".join(self.columns)
        return f"{len(self.members):,} examples of {names}; a step takes {self.rows}"

    def _batch(
        self, indices: np.ndarray, keys: np.ndarray, repeats: int, share: range | None
    ) -> Examples:
        local = slice(None) if share is None else slice(share.start, share.stop)
        rows = self.members[indices[local]]
        arrays = {name: x[rows] for name, x in self.columns.items()}
        return Examples(arrays, keys[local].astype(np.uint32), np.full(len(rows), repeats, "f"))


def array_dataset(
    data: Columns,
    validation_data: Columns | None,
    config: DataConfig,
    tokenizer: Tokenizer,
    rows: int,
    length: int,
) -> Dataset:
    """Builds a dataset from arrays. Without `validation_data`, a seeded fraction is held out."""
    parts = [_validate_columns(data, "data")]
    count = _count(parts[0])
    members = [np.arange(count)]
    if validation_data is not None:
        parts.append(_validate_columns(validation_data, "validation_data"))
        members.append(np.arange(_count(parts[1])))
        shapes = [{name: x.shape[1:] for name, x in part.items()} for part in parts]
        if shapes[0] != shapes[1]:
            raise UserError(
                f"an example of data is {shapes[0]}, and of validation_data {shapes[1]}"
            )
    elif count < 2:
        raise UserError("data has one example, so none can be held out; give validation_data")
    else:
        held_out = min(math.ceil(config.validation_fraction * count), count - 1)
        order = np.random.default_rng(config.seed).permutation(count)
        members = [np.sort(x) for x in np.split(order, [-held_out])]

    digest = hashlib.sha256(members[1].astype(np.int64).tobytes())
    for name, x in (column for part in parts for column in part.items()):
        digest.update(repr((name, x.shape, x.dtype.name)).encode())
        for piece in np.array_split(x, x.nbytes // _HASHED_BYTES + 1):
            digest.update(piece.tobytes())
    train = Arrays(parts[0], members[0], rows, length)
    validation = Arrays(parts[-1], members[1], rows, length)
    return Dataset(tokenizer, train, validation, digest.hexdigest())


def _count(columns: dict[str, np.ndarray]) -> int:
    return len(next(iter(columns.values())))


def _validate_columns(data: Columns, argument: str) -> dict[str, np.ndarray]:
    """Validates the columns, and returns them as NumPy arrays in order of name."""
    if not isinstance(data, Mapping) or not data:
        raise UserError(
            f"{argument} must be a dict of arrays with a row for each example, got "
            f"{type(data).__name__}; for files, set data.path"
        )
    columns = {name: np.asarray(data[name]) for name in sorted(data)}
    for name, x in columns.items():
        if x.dtype.kind in "OSUMm":
            raise UserError(f"{argument}[{name!r}] holds {x.dtype.name}, and not numbers")
    counts = {name: len(x) if x.ndim else 0 for name, x in columns.items()}
    if len(set(counts.values())) > 1 or not all(counts.values()):
        raise UserError(f"each array of {argument} needs a row for every example; got {counts}")
    return columns
