"""Draws a run's metrics. Figures are made without pyplot, so no display is needed."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import EngFormatter, MaxNLocator

from sunformer.checkpoints.workdir import Record, read_metrics
from sunformer.cluster.links import Links

Curve = dict[float, float]  # y by x. Where y is NaN, the line has a gap.
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")
_MOST_MARKED = 30  # points of a curve
_LONGEST_LABEL = 26
_LINEAR_RANGE = 50  # the highest value over the lowest, from which an axis is logarithmic
_LOSS_CEILING = 1.25  # times the highest first loss
_MOST_LABELLED = 8  # ranks, in a matrix that shows its numbers


def new_figure(columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5.5 * columns, 4 * rows), dpi=90, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def plot_run(workdir: Path) -> None:
    """Writes loss.png, and scales.png if the run has loss scales."""
    records = read_metrics(workdir)
    loss_figure(records).savefig(workdir / "loss.png")
    if records and "scale" in records[-1]:
        scales_figure(records).savefig(workdir / "scales.png")


def series(records: list[Record], *keys: str) -> Curve:
    """Returns a metric by step: the first of `keys` that each record has, or NaN if not finite."""
    points = ((x["step"], x[key]) for key in reversed(keys) for x in records if key in x)
    finite = {step: y if y is not None and math.isfinite(y) else math.nan for step, y in points}
    return dict(sorted(finite.items()))


def training_loss(records: list[Record]) -> Curve:
    return series(records, "mean_loss", "loss")


def loss_figure(records: list[Record]) -> Figure:
    curves = {"training": training_loss(records), "validation": series(records, "val_loss")}
    figure = curves_figure(curves, "step", "loss")
    figure.set_label("Loss")
    return figure


def highest_start(*curves: Curve) -> float:
    starts = (next((y for y in curve.values() if math.isfinite(y)), 0.0) for curve in curves)
    return max(map(abs, starts), default=0) or math.inf


def loss_ceiling(*curves: Curve) -> float:
    """Returns where an axis of losses stops, so that a diverged run does not flatten the rest."""
    return _LOSS_CEILING * highest_start(*curves)


def curves_figure(
    curves: Mapping[str, Curve],
    x: str,
    y: str,
    ceiling: float = math.inf,
    *,
    legend_title: str = "",
    numbered: bool = True,
) -> Figure:
    """Plots named curves on one pair of axes, with labels `x` and `y`, up to `ceiling`.

    A curve's style follows from its index, so a run looks the same in each figure. With more curves
    than colours, a label is its number alone if they are `numbered` elsewhere.
    """
    figure, (axes,) = new_figure(1)
    figure.set_label(f"{y} by {x}")
    label_axes(axes, x, y)
    is_crowded = numbered and len(curves) > _COLOURS
    lines, labels = [], []
    for index, (name, curve) in enumerate(curves.items()):
        if count := np.isfinite(list(curve.values())).sum():
            style = _DASHES[index // _COLOURS % len(_DASHES)]
            if count <= _MOST_MARKED:
                style += "o"
            lines += axes.plot(*zip(*curve.items(), strict=True), style, c=f"C{index}", ms=4)
            labels.append(str(index + 1) if is_crowded else drawable(name))
    if not lines:
        say_empty(axes)
        return figure

    values = np.array([y for curve in curves.values() for y in curve.values()], float)
    low, high = np.nanmin(values), np.nanmax(values[values <= ceiling], initial=-math.inf)
    scale_y(axes, low, high)
    if (values > ceiling).any() and low < ceiling:
        axes.set_ylim(low - 0.05 * min(abs(low), ceiling - low), ceiling)
    if x == "step":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if x == "tokens":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_legend(figure, lines, labels, legend_title, columns=7 if is_crowded else 2)
    return figure


def label_axes(axes: Axes, x: str, y: str) -> None:
    axes.set_xlabel(drawable(x, 2 * _LONGEST_LABEL), parse_math=False)
    axes.set_ylabel(drawable(y, 2 * _LONGEST_LABEL), parse_math=False)
    axes.grid(alpha=0.3)


def say_empty(axes: Axes) -> None:
    axes.text(0.5, 0.5, "none is known", ha="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])


def scale_y(axes: Axes, low: float, high: float) -> None:
    """Makes the y axis logarithmic if its values are positive and far apart."""
    if low > 0 and high > _LINEAR_RANGE * low:
        axes.set_yscale("log")


def add_legend(
    figure: Figure, lines: Sequence[Artist], labels: Sequence[str], title: str, columns: int = 2
) -> None:
    """Puts a legend below the axes, and makes the figure taller by its rows."""
    rows = math.ceil(len(labels) / columns) + bool(title)
    figure.set_figheight(figure.get_figheight() + 0.2 * (rows - 1))
    legend = figure.legend(lines, labels, loc="outside lower center", ncols=columns, fontsize=9)
    legend.set_title(drawable(title, 2 * _LONGEST_LABEL), FontProperties(size=9))
    for text in (legend.get_title(), *legend.get_texts()):
        text.set_parse_math(False)


def drawable(name: str, longest: int = _LONGEST_LABEL) -> str:
    """Shortens a label to one line, with ? for each character that the font lacks."""
    font = get_font(findfont(FontProperties()))
    half = longest // 2
    name = name if len(name) <= longest else f"{name[:half]}…{name[-half:]}"
    return "".join(x if x.isprintable() and font.get_char_index(ord(x)) else "?" for x in name)


def scales_figure(records: list[Record]) -> Figure:
    """Plots each branch's dynamic loss scale, overflows and underflow by step, as heat maps."""
    names = list(records[-1]["scale"])
    records = [record for record in records if list(record.get("scale", ())) == names]
    steps = [record["step"] for record in records]
    scale, overflows, flushed = (
        np.array([[record[field][name] for record in records] for name in names], float)
        for field in ("scale", "overflows", "flushed")
    )
    panels = {
        "log2 of the scale": np.log2(scale),
        "overflows so far": overflows,
        "% of gradient entries flushed to 0": 100 * flushed,
    }
    figure, all_axes = new_figure(3)
    figure.set_figheight(max(4, 0.17 * len(names)))
    for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
        mesh = axes.pcolormesh(steps, range(len(names)), values, shading="nearest")
        if not values.any():
            mesh.set_clim(0, 1)
        figure.colorbar(mesh)
        axes.set(title=title, xlabel="step", yticks=[])
        axes.invert_yaxis()
    all_axes[0].set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    return figure


def breakdown_figure(ranks: list[int], seconds: dict[str, np.ndarray]) -> Figure:
    """Plots the step-time breakdown: a stacked bar for each rank."""
    figure, (axes,) = new_figure(1)
    figure.set_size_inches(9, min(1.3 + 0.3 * len(ranks), 12))
    left = np.zeros(len(ranks))
    for name, part in seconds.items():
        axes.barh(ranks, 1e3 * part, left=left, label=name)
        left = left + 1e3 * part
    axes.set(xlabel="ms a step", ylabel="rank")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(seconds), frameon=False)
    return figure


def links_figure(links: Links) -> Figure:
    """Plots the bandwidth and latency between every two ranks. Darker is slower."""
    figure, all_axes = new_figure(2)
    panels = {
        "bandwidth, MB/s": (links.bandwidth / 1e6, "Reds_r"),
        "delay, ms": (1e3 * links.delay, "Reds"),
    }
    for axes, (title, (values, colours)) in zip(all_axes, panels.items(), strict=True):
        shown = np.ma.masked_where(np.eye(len(values), dtype=bool), values)
        image = axes.imshow(shown, colours, vmin=0)
        figure.colorbar(image)
        axes.set(title=title, xlabel="to rank", ylabel="from rank")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
        if len(values) > _MOST_LABELLED:
            continue
        for (row, column), x in np.ma.ndenumerate(shown):
            colour = "white" if image.to_rgba(x)[1] < 0.4 else "black"
            text = f"{x:,.0f}" if x >= 100 else f"{x:.2g}"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    return figure
