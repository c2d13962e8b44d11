"""What an experiment hands to the report: tables, plots, claims and raw results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from sunformer.analysis.plots import new_figure
from sunformer.perf.timing import Timing

Row = dict[str, object]  # by column; a cell is shown by `str`
Rows = Sequence[Mapping[str, object]]
Verdict = Literal["held", "tied", "failed", "no result"]


class Claim(NamedTuple):
    text: str
    measure: str
    result: str
    verdict: Verdict


@dataclasses.dataclass
class Finding:
    title: str
    text: str = ""
    claims: list[Claim] = dataclasses.field(default_factory=list)
    parts: dict[str, Rows | Figure] = dataclasses.field(default_factory=dict)  # by caption
    results: object = None  # raw, and fit for JSON

    def plot(self, caption: str, columns: int = 1) -> list[Axes]:
        self.parts[caption], axes = new_figure(columns)
        for each in axes:
            each.grid(alpha=0.3)
        return axes


def table(title: str, rows: Rows, results: object, text: str = "") -> Finding:
    """A finding that is one table."""
    return Finding(title, text, parts={"": rows}, results=results)


def raw(timings: Mapping[str, Timing]) -> dict[str, list[float]]:
    return {name: timing.rounds for name, timing in timings.items()}


def spread(samples: ArrayLike, spec: str = ".3f") -> str:
    """The mean, and half the range."""
    samples = np.array(samples, float)
    half = f" ±{np.ptp(samples) / 2:{spec.lstrip('+')}}" if samples.size > 1 else ""
    return f"{samples.mean():{spec}}{half}"


def gain(
    text: str, measure: str, samples: ArrayLike, even: float = 1, margin: float = 0.05
) -> Claim:
    """A claim that samples lie above `even`. It ties if they lie on both sides, or close by."""
    gaps = np.array(samples, float) - even
    if np.isnan(gaps).any():
        return Claim(text, measure, "a run stopped, or missed its target", "no result")
    tied = abs(gaps.mean()) <= margin or gaps.min() < 0 < gaps.max()
    verdict: Verdict = "tied" if tied else "held" if gaps.mean() > 0 else "failed"
    return Claim(text, measure, spread(samples, ".2f" if even else "+.3f"), verdict)


def ratio(text: str, measure: str, before: ArrayLike, after: ArrayLike) -> Claim:
    """A claim that bytes, or seconds in the same rounds, are fewer after. Under 5% is a tie."""
    return gain(text, measure, np.divide(before, after))


def loss_saved(text: str, measure: str, before: ArrayLike, after: ArrayLike) -> Claim:
    """A claim that the loss is lower after, seed by seed. Under 0.005 is a tie."""
    return gain(text, measure, np.subtract(before, after), 0, 0.005)


def within(text: str, measure: str, samples: ArrayLike, limit: float) -> Claim:
    """A claim that no sample is above `limit`."""
    verdict: Verdict = "held" if (np.array(samples, float) <= limit).all() else "failed"
    return Claim(text, f"{measure}, at most {limit:g}", spread(samples, ".2g"), verdict)


def dots(axes: Axes, title: str, samples: Mapping[str, ArrayLike]) -> None:
    """A row for each name, with a dot for each seed or round."""
    for row, each in enumerate(samples.values()):
        values = np.array(each, float)
        axes.plot(values, np.full_like(values, row), "o", color="C0", alpha=0.6)
    axes.set(title=title, yticks=range(len(samples)), yticklabels=list(samples))
    axes.invert_yaxis()
    axes.locator_params("x", nbins=4)
    axes.figure.set(figheight=max(3, 1 + 0.27 * len(samples)))
