"""The mean of repeated runs, and its confidence interval."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval, whose ends are NaN if there is none."""

    mean: float
    low: float
    high: float
    samples: int

    def columns(self, prefix: str = "") -> dict[str, float]:
        """Returns the four numbers as cells of a table."""
        names = ("mean", "95% low", "95% high", "n")
        return {prefix + name: x for name, x in zip(names, self, strict=True)}

    def interval(self, spec: str = ".5g") -> str:
        """Formats the interval, or returns "" if there is none."""
        return "" if math.isnan(self.low) else f"{self.low:{spec}} to {self.high:{spec}}"


def estimate(samples: ArrayLike) -> Estimate:
    """Returns the mean of independent samples, with Student's t interval.

    One sample has no interval. A sample that is not finite leaves no mean either, since a mean of
    the others would hide a run that diverged.
    """
    values = np.array(samples, float).ravel()
    count = values.size
    if not count or not np.isfinite(values).all():
        return Estimate(math.nan, math.nan, math.nan, count)
    with np.errstate(over="ignore"):
        mean = float(values.mean())
        deviation = float(values.std(ddof=1)) if count > 1 else math.nan
    half = _t_quantile(count - 1) * deviation / math.sqrt(count)
    if not math.isfinite(half):
        return Estimate(mean, math.nan, math.nan, count)
    return Estimate(mean, mean - half, mean + half, count)


@functools.cache
def _t_quantile(degrees_of_freedom: int) -> float:
    return float(stdtrit(degrees_of_freedom, 0.975))
