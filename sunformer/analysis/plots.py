"""Draws a run's metrics. Figures are made without pyplot, so no display is needed."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sunformer.train.workdir import Record, read_metrics


def new_figure(columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5.5 * columns, 4 * rows), dpi=90, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def plot_run(workdir: Path) -> None:
    """Writes loss.png."""
    _loss_figure(read_metrics(workdir)).savefig(workdir / "loss.png")


def _loss_figure(records: list[Record]) -> Figure:
    figure, (axes,) = new_figure(1)
    for name, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        known = [record for record in records if record.get(name) is not None]
        axes.plot([r["step"] for r in known], [r[name] for r in known], style, label=label)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
