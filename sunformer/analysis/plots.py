"""Draws a run's metrics. Figures are made without pyplot, so no display is needed."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sunformer.cluster.links import Links
from sunformer.store.workdir import Record, read_metrics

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


def loss_figure(records: list[Record]) -> Figure:
    figure, (axes,) = new_figure(1)
    for name, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        known = [record for record in records if record.get(name) is not None]
        axes.plot([r["step"] for r in known], [r[name] for r in known], style, label=label)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def scales_figure(records: list[Record]) -> Figure:
    """Each branch's scale, overflows and underflow, by step."""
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
        limits: dict[str, Any] = {} if values.any() else {"vmin": 0, "vmax": 1}
        figure.colorbar(
            axes.pcolormesh(steps, range(len(names)), values, shading="nearest", **limits)
        )
        axes.set(title=title, xlabel="step", yticks=[])
        axes.invert_yaxis()
    all_axes[0].set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    return figure


def breakdown_figure(ranks: list[int], seconds: dict[str, np.ndarray]) -> Figure:
    """A bar for each rank, with a piece for each part of its step."""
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
    """Darker is slower."""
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
        for (row, column), x in np.ma.ndenumerate(shown) if len(values) <= _MOST_LABELLED else ():
            colour = "white" if image.to_rgba(x)[1] < 0.4 else "black"
            text = f"{x:,.0f}" if x >= 100 else f"{x:.2g}"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    return figure
