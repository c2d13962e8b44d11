"""Chooses float8 by layer: where it was measured to pay on this GPU, and its error is in budget.

`make gpu` writes the table of times. A run only reads it, so no clock decides its formats.
"""

import functools
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sunformer.files import take_version
from sunformer.ops import cuda
from sunformer.precision.costs import LEAST_SPEEDUP
from sunformer.precision.error_observers import LayerErrors
from sunformer.precision.formats import PRODUCTS
from sunformer.precision.policy import Policy, columns

TABLE = Path(__file__).with_name("float8_times.json")
FORMAT_VERSION = 1
# Rounding alone leaves about 4% in the forward matmul and 6% in the others, whatever the data. An
# error past this comes from values that underflow beside their tensor's amax.
BUDGET = 0.08


class LayerTimes(NamedTuple):
    """The seconds of a linear layer's three matmuls, with all their scaling and casts."""

    rows: int
    inputs: int
    outputs: int
    bfloat16: float
    float8: float


def measured_times() -> list[LayerTimes]:
    """Returns the table's entries for this kind of GPU. There are none for a CPU."""
    gpu = cuda.gpu()
    return _read(TABLE).get(gpu.name, []) if gpu else []


@functools.cache
def _read(path: Path) -> dict[str, list[LayerTimes]]:
    stored = json.loads(path.read_bytes())
    take_version(stored, FORMAT_VERSION)
    return {card: [LayerTimes(**x) for x in times] for card, times in stored["cards"].items()}


def table_with(card: str, times: Iterable[LayerTimes]) -> dict[str, object]:
    """Returns the table as JSON, with these entries in the place of that card's."""
    cards = _read(TABLE) | {card: list(times)}
    listed = {name: [x._asdict() for x in each] for name, each in cards.items()}
    return {"format_version": FORMAT_VERSION, "cards": listed}


def saving(rows: int, inputs: int, outputs: int) -> float:
    """Returns the seconds that float8 saves in a layer's three matmuls, or 0 unless it pays.

    The entry with these very widths, and with the most rows up to `rows`, decides.
    """
    alike = [x for x in measured_times() if (x.inputs, x.outputs) == (inputs, outputs)]
    nearest = max((x for x in alike if x.rows <= rows), default=None)
    if nearest is None or nearest.bfloat16 <= LEAST_SPEEDUP * nearest.float8:
        return 0.0
    return (nearest.bfloat16 - nearest.float8) * rows / nearest.rows


def error(layer: LayerErrors) -> float:
    """Returns the largest float8 error among a layer's matmuls, or NaN if one is not finite."""
    return float(np.max([layer.errors[matmul]["float8"] for matmul in PRODUCTS]))


def is_candidate(layer: str) -> bool:
    """Returns whether the preset float8 gives the layer float8 matmuls."""
    return Policy("float8").format(layer).forward == "float8"


def only_in(chosen: Collection[str], layers: Iterable[str]) -> Policy:
    """Returns the policy with float8 in the `chosen` among `layers`, and bfloat16 in the others."""
    others = (x for x in layers if is_candidate(x) and x not in chosen)
    return Policy("float8", {layer: {"compute": "bfloat16"} for layer in others})


def fastest_within(
    measured: Mapping[str, LayerErrors], budget: float
) -> tuple[Policy, dict[str, str], str]:
    """Returns the fastest policy within the budget, why layers were promoted, and a report."""
    rows: list[tuple[str, ...]] = [("layer", *PRODUCTS, "chosen")]
    chosen, promoted = [], {}
    for name in filter(is_candidate, measured):
        layer = measured[name]
        if not error(layer) <= budget:
            promoted[name] = f"off by {error(layer):.1%} in float8, with a budget of {budget:.1%}"
        elif saving(*layer.shape[:3]):
            chosen.append(name)
        errors = (f"{layer.errors[matmul]['float8']:.2%}" for matmul in PRODUCTS)
        rows.append((name, *errors, "float8" if name in chosen else "bfloat16"))
    note = "A layer takes float8 only at a shape where that was measured to pay on this device"
    return only_in(chosen, measured), promoted, f"{columns(rows)}\n{note}"
