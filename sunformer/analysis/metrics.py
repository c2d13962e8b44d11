"""Draws every metric in a run's log, whoever logged it."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from sunformer.analysis import plots
from sunformer.checkpoints.workdir import Record
from sunformer.trees import by_name

# These are the axes, or have figures of their own.
_ELSEWHERE = {"step", "seconds", "loss", "mean_loss", "val_loss", "scale", "overflows", "flushed"}
_ELSEWHERE |= {"tokens_seen"}
_MOST_CURVES, _MOST_ROWS_NAMED = 10, 120


def curves_by_metric(records: list[Record]) -> dict[str, dict[str, plots.Curve]]:
    """Returns each metric's curves by name: its own, its validation's, or one for each entry."""
    found: dict[str, dict[str, plots.Curve]] = {}
    for record in records:
        for metric in (name for name in record if name not in _ELSEWHERE):
            for name, y in by_name({metric: record[metric]}, lambda x: x is None).items():
                if y is None or isinstance(y, int | float):
                    curve = found.setdefault(metric.removeprefix("val_"), {}).setdefault(name, {})
                    curve[record["step"]] = y if y is not None and math.isfinite(y) else math.nan
    return found


def figures(records: list[Record]) -> Iterator[Figure]:
    """Yields a figure for each metric: curves, or a heat map if it has many entries."""
    for metric, curves in curves_by_metric(records).items():
        labelled = {name.removeprefix(f"{metric}/"): x for name, x in curves.items()}
        if len(curves) <= _MOST_CURVES:
            yield plots.curves_figure(labelled, "step", metric)
        else:
            yield _heat_map(metric, labelled)


def _heat_map(metric: str, curves: dict[str, plots.Curve]) -> Figure:
    steps = sorted({step for curve in curves.values() for step in curve})
    values = [[curve.get(step, math.nan) for step in steps] for curve in curves.values()]
    figure, (axes,) = plots.new_figure(1)
    figure.set_label(f"{metric} by step")
    figure.set_size_inches(9, max(4, 0.17 * min(len(curves), _MOST_ROWS_NAMED)))
    figure.colorbar(axes.pcolormesh(steps, range(len(curves)), np.array(values), shading="nearest"))
    axes.set_title(plots.drawable(metric), parse_math=False)
    axes.set_xlabel("step")
    axes.invert_yaxis()
    if len(curves) <= _MOST_ROWS_NAMED:
        names = [plots.drawable(name, 60) for name in curves]
        axes.set_yticks(range(len(curves)), names, fontsize=8, parse_math=False)
    return figure
