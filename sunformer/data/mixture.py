"""A mixture of corpora: a split that draws its windows from several others, by weight."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from sunformer.batch import Batch
from sunformer.data.batches import GOLDEN_SHARE, Split, Windows, Work, dropout_keys
from sunformer.files import JsonObject

BY_SOURCE = "loss_by_source"


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Windows of one shape from several sources. `weights` add up to 1."""

    names: tuple[str, ...]
    weights: tuple[float, ...]
    parts: tuple[Windows, ...]

    @property
    def rows(self) -> int:
        return self.parts[0].rows

    @property
    def length(self) -> int:
        return self.parts[0].length

    @property
    def steps_per_epoch(self) -> float:
        """Returns the steps that draw as many tokens as all the sources have."""
        return sum(part.steps_per_epoch for part in self.parts)

    @property
    def work(self) -> Work:
        return self.parts[0].work

    def sources_of(self, seed: int, step: int) -> np.ndarray:
        """Returns the source of each of a step's rows, by systematic sampling.

        Each batch has a source's share to within one row. Which way that rounds follows a
        low-discrepancy sequence, so the error of a run's share falls as 1 / steps.
        """
        offset = (np.random.default_rng(seed).random() + step * GOLDEN_SHARE) % 1
        points = (offset + np.arange(self.rows)) / self.rows
        return np.searchsorted(np.cumsum(self.weights)[:-1], points, side="right")

    def get_batch(self, seed: int, step: int, share: range | None = None) -> Batch:
        rng = np.random.default_rng([seed, step])
        sources = self.sources_of(seed, step)
        sizes = np.array([part.size for part in self.parts])
        starts = rng.integers(sizes[sources] - self.length)
        keys = dropout_keys(rng, self.rows)

        rows = np.arange(self.rows) if share is None else np.array(share)
        is_real = rows < self.rows
        rows %= self.rows
        windows = np.zeros((len(rows), self.length + 1), np.int32)
        for source in np.unique(sources[rows[is_real]]):
            chosen = is_real & (sources[rows] == source)
            positions = starts[rows[chosen], None] + np.arange(self.length + 1)
            windows[chosen] = self.parts[source].take(positions)
        weights = np.repeat(is_real[:, None], self.length, axis=1).astype(np.float32)
        return Batch(windows[:, :-1], windows[:, 1:], weights, keys[rows])

    def tokens_in(self, seed: int, step: int) -> int:
        return self.rows * self.length

    def eval_batches(self, rows: int, share: range | None = None) -> Iterator[Batch]:
        return itertools.chain.from_iterable(x.eval_batches(rows, share) for x in self.parts)

    def metrics(self, of_split: Callable[[Split], JsonObject]) -> JsonObject:
        """Returns the sources' metrics averaged by weight, and the loss of each."""
        each = list(map(of_split, self.parts))
        average = functools.partial(np.average, weights=self.weights)
        means = {name: float(average([x[name] for x in each])) for name in each[0]}
        if "perplexity" in means:
            means["perplexity"] = float(np.exp(average([np.log(x["perplexity"]) for x in each])))
        return means | {BY_SOURCE: {k: x["loss"] for k, x in zip(self.names, each, strict=True)}}

    def opening(self, count: int) -> list[int]:
        return self.parts[int(np.argmax(self.weights))].opening(count)

    def describe(self) -> str:
        sources = zip(self.names, self.weights, self.parts, strict=True)
        shares = (f"{weight:.1%} from {k} ({x.size:,} tokens)" for k, weight, x in sources)
        return f"a step takes {self.rows} windows of {self.length}: {', '.join(shares)}"
