"""Draws a run's metrics. Figures are made without pyplot, so no display is needed."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sunformer.train.workdir import Record, read_metrics


def new_figure(columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5.5 * columns, 4 * rows), dpi=90, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def plot_run(workdir: Path) -> None:
    """Writes loss.png, and scales.png if the run has loss scales."""
    records = read_metrics(workdir)
    _loss_figure(records).savefig(workdir / "loss.png")
    if records and "scale" in records[-1]:
        scales_figure(records).savefig(workdir / "scales.png")


def _loss_figure(records: list[Record]) -> Figure:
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
