"""What an experiment hands to the report: tables, plots, claims and raw results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import stats

from sunformer.analysis.intervals import Estimate, estimate
from sunformer.analysis.plots import new_figure
from sunformer.analysis.seed_plots import draw_rows
from sunformer.perf.timing import Timing

Row = dict[str, object]  # by column; a cell is shown by `str`
Rows = Sequence[Mapping[str, object]]
Verdict = Literal["held", "tied", "unclear", "failed", "untested", "no result"]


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

    def claim_rows(self) -> Rows:
        columns = ("claim", "measure", "result", "verdict")
        return [dict(zip(columns, claim, strict=True)) for claim in self.claims]


def table(title: str, rows: Rows, results: object, text: str = "") -> Finding:
    """A finding that is one table."""
    return Finding(title, text, parts={"": rows}, results=results)


def raw(timings: Mapping[str, Timing]) -> dict[str, list[float]]:
    return {name: timing.rounds for name, timing in timings.items()}


class Spread(str):
    """The text of a mean, which keeps its 95% interval for the page and the CSV files."""

    estimate: Estimate
    interval: str  # in the format of the mean, and empty with one sample


def spread(samples: ArrayLike, spec: str = ".3f") -> Spread:
    """Formats the mean, and half the range."""
    samples = np.array(samples, float)
    half = f" ±{np.ptp(samples) / 2:{spec.lstrip('+')}}" if samples.size > 1 else ""
    text = Spread(f"{samples.mean():{spec}}{half}")
    text.estimate = estimate(samples)
    text.interval = text.estimate.interval(spec)
    return text


def gain(
    text: str,
    measure: str,
    samples: ArrayLike,
    even: float = 1,
    margin: float = 0.05,
    *,
    exact: bool = False,
) -> Claim:
    """Judges a claim that samples lie above `even`, by a two-sided t-test at 5%.

    It ties if their mean is within `margin`. Past that, it is unclear if the test cannot tell.
    One sample allows no test, unless it is `exact`: a count, which no seed or timing changes.
    """
    gaps = np.array(samples, float).ravel() - even
    if np.isnan(gaps).any():
        return Claim(text, measure, "a run stopped, or missed its target", "no result")
    verdict: Verdict = "held" if gaps.mean() > 0 else "failed"
    if gaps.size < 2 and not exact:
        verdict = "untested"
    elif abs(gaps.mean()) <= margin:
        verdict = "tied"
    elif np.ptp(gaps) and stats.ttest_1samp(gaps, 0).pvalue > 0.05:
        verdict = "unclear"
    return Claim(text, measure, spread(samples, ".2f" if even else "+.3f"), verdict)


def within(
    text: str, measure: str, samples: ArrayLike, limit: float, *, exact: bool = False
) -> Claim:
    """Judges a claim that no sample is further from 0 than `limit`, on either side.

    One sample can refute it, but shows that it holds only if it is `exact`.
    """
    sizes = abs(np.array(samples, float))
    verdict: Verdict = "held"
    if not (sizes <= limit).all():
        verdict = "failed"
    elif sizes.size < 2 and not exact:
        verdict = "untested"
    return Claim(text, f"{measure}, within {limit:g}", spread(samples, ".2g"), verdict)


def dots(axes: Axes, title: str, samples: Mapping[str, ArrayLike]) -> None:
    """Draws a row for each name: a dot for each seed or round, the mean and its 95% interval."""
    draw_rows(axes, samples)
    axes.set_title(title, parse_math=False)
    axes.locator_params("x", nbins=4)
    axes.figure.set(figheight=max(3, 1 + 0.27 * len(samples)))
