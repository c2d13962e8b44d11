"""Draws results that were repeated over seeds: each seed, their mean, and its interval."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from sunformer.analysis import plots
from sunformer.analysis.intervals import Estimate, estimate
from sunformer.analysis.page import cell_text
from sunformer.files import JsonObject

MeanCurve = dict[float, Estimate]  # by x
_MOST_TICKS, _MOST_LINES = 7, 10
_LINEAR_RANGE = 8  # of a field: its highest value over its lowest, from which it is logarithmic
_LEVEL_CHARACTERS = 45  # of all the ticks' labels, above which they are slanted
_DODGE = 0.3  # of the distance between two categories, which the lines' points are spread over


class Outcome(NamedTuple):
    """The results that one choice of settings has, one for each seed."""

    settings: JsonObject
    results: list[float]
    is_whole: bool  # whether every seed finished. If not, it has no mean


def draw_rows(axes: Axes, samples: Mapping[str, ArrayLike]) -> None:
    """Draws a row for each name: a dot for each sample, and the mean with its interval."""
    for row, each in enumerate(samples.values()):
        values = np.array(each, float)
        axes.plot(values, np.full_like(values, row), "o", color="C0", alpha=0.45, mew=0)
        mean, low, high, count = estimate(values)
        if count > 1:
            axes.plot([low, high], [row, row], "-", mean, row, "|", color="black", lw=1, ms=10)
    labels = [plots.drawable(str(name), 60) for name in samples]
    axes.set_yticks(range(len(samples)), labels, parse_math=False)
    axes.invert_yaxis()


def mean_curve(curves: Sequence[plots.Curve], places: Sequence[plots.Curve]) -> MeanCurve:
    """Averages the seeds' curves at the steps that all of them have.

    `places` has each seed's x by step, such as its tokens. A point lies at their mean.
    """
    steps = set.intersection(*map(set, [*curves, *places])) if curves else set()
    return {
        float(np.mean([x[step] for x in places])): estimate([y[step] for y in curves])
        for step in sorted(steps)
    }


def mean_curves_figure(
    curves: Mapping[str, MeanCurve], x: str, y: str, legend_title: str = ""
) -> Figure:
    """Plots each mean as a line, with its interval as a band."""
    means = {name: {k: at.mean for k, at in curve.items()} for name, curve in curves.items()}
    ceiling = plots.loss_ceiling(*means.values()) if y.endswith("loss") else math.inf
    figure = plots.curves_figure(means, x, y, ceiling, legend_title=legend_title, numbered=False)
    (axes,) = figure.axes
    axes.set_ylim(axes.get_ylim())  # two seeds' wide band would flatten the lines
    alpha = min(0.15, 0.5 / max(len(curves), 1))  # bands that overlap must not hide the lines
    for index, curve in enumerate(curves.values()):
        lows, highs = [at.low for at in curve.values()], [at.high for at in curve.values()]
        if np.isfinite(lows).any():
            axes.fill_between(list(curve), lows, highs, color=f"C{index}", alpha=alpha, lw=0)
    return figure


def field_figure(
    outcomes: Sequence[Outcome], field: str, y: str, ceiling: float = math.inf
) -> Figure:
    """Plots each outcome at its value of `field`.

    Outcomes are never pooled, so an interval is over seeds alone. Those that agree in every other
    field share a colour, and a line if the field is a number. A result above `ceiling` is a
    triangle at the top.
    """
    figure, (axes,) = plots.new_figure(1)
    figure.set_label(f"{y} by {field}")
    plots.label_axes(axes, field, y)
    outcomes = [x for x in outcomes if x.results]
    if not outcomes:
        plots.say_empty(axes)
        return figure
    values = [x.settings[field] for x in outcomes]
    is_numeric = all(type(x) in (int, float) for x in values)
    places = _number_axis(axes, values) if is_numeric else _category_axis(axes, values)

    others = [name for name in outcomes[0].settings if name != field]
    lines: dict[str, list[tuple[float, Outcome]]] = {}
    for place, outcome in sorted(zip(places, outcomes, strict=True), key=lambda x: x[0]):
        lines.setdefault(values_label(outcome.settings, others), []).append((place, outcome))
    is_grid = len(lines) <= _MOST_LINES and (len(lines) < len(outcomes) or len(set(places)) == 1)
    if not is_grid:
        lines = {"": [point for line in lines.values() for point in line]}

    handles = []
    for index, line in enumerate(lines.values()):
        shift = 0 if is_numeric else _DODGE * ((index + 0.5) / len(lines) - 0.5)
        colour, style = f"C{index}", "o-" if is_grid and is_numeric else "o"
        whole = [(place + shift, estimate(x.results)) for place, x in line if x.is_whole]
        xs, means = [place for place, _ in whole], [x for _, x in whole]
        handles += axes.plot(xs, [x.mean for x in means], style, color=colour, ms=5)
        axes.vlines(xs, [x.low for x in means], [x.high for x in means], colour, lw=1)
        for is_whole, marker in ((True, "."), (False, "x")):
            seeds = [(at + shift, y) for at, x in line if x.is_whole == is_whole for y in x.results]
            axes.plot(*np.reshape(seeds, (-1, 2)).T, marker, color=colour, alpha=0.5, ms=5)
        above = [at + shift for at, x in line if max(x.results) > ceiling]
        tops = [0.98] * len(above)  # of the axes' height
        axes.plot(above, tops, "^", color=colour, transform=axes.get_xaxis_transform())
    _fit_y(axes, outcomes, ceiling)
    if len(lines) > 1:
        plots.add_legend(figure, handles, list(map(plots.drawable, lines)), fields_label(others))
    return figure


def _fit_y(axes: Axes, outcomes: Sequence[Outcome], ceiling: float) -> None:
    results = [result for x in outcomes for result in x.results]
    inside = [x for x in results if x <= ceiling]
    if len(inside) == len(results):
        plots.scale_y(axes, min(results), max(results))
        return
    means = [estimate(x.results) for x in outcomes if x.is_whole and max(x.results) <= ceiling]
    inside += [end for x in means for end in (x.low, x.high) if math.isfinite(end)]
    margin = 0.1 * (max(inside) - min(inside) or ceiling)
    axes.set_ylim(min(inside) - margin, max(inside) + margin)


def values_label(settings: JsonObject, fields: Sequence[str]) -> str:
    return ", ".join(cell_text(settings.get(name, "")) for name in fields)


def fields_label(fields: Sequence[str]) -> str:
    return ", ".join(name.rpartition(".")[2] for name in fields)


def _number_axis(axes: Axes, values: Sequence[float]) -> list[float]:
    """Sets up the x axis for numbers, and returns where each lies."""
    distinct = sorted(set(values))
    is_log = distinct[0] > 0 and distinct[-1] >= _LINEAR_RANGE * distinct[0]
    if is_log:
        axes.set_xscale("log")
    along = np.log(np.array(distinct, float)) if is_log else np.array(distinct, float)
    if (np.diff(along) > np.ptp(along) / (_MOST_TICKS + 1)).all():  # the labels have room
        axes.set_xticks(distinct, [f"{x:,}" if type(x) is int else f"{x:.3g}" for x in distinct])
        axes.set_xticks([], minor=True)
    return list(values)


def _category_axis(axes: Axes, values: Sequence[object]) -> list[float]:
    """Sets up the x axis for names, and returns where each lies."""
    texts = list(map(cell_text, values))
    names = list(dict.fromkeys(texts))
    labels = list(map(plots.drawable, names))
    ticks = axes.set_xticks(range(len(names)), labels, parse_math=False)
    if len(labels) * max(map(len, labels)) > _LEVEL_CHARACTERS:
        for tick in ticks:
            tick.label1.set(rotation=40, ha="right", rotation_mode="anchor")
        axes.figure.set(figheight=5)
    axes.set_xlim(-0.5, len(names) - 0.5)
    return [names.index(text) for text in texts]
