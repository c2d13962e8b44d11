"""Prints a command's result: a short table on a terminal, and one JSON object anywhere else."""

import math
import sys
from collections.abc import Collection

from sunformer.checkpoints.workdir import to_json_text
from sunformer.files import JsonObject, harmless
from sunformer.precision.policy import columns


def print_result(result: JsonObject, left_out: Collection[str] = ()) -> None:
    """Prints the result. The table goes without the names in `left_out`, and without details."""
    if not sys.stdout.isatty():
        print(to_json_text(result))
        return
    print(harmless(as_table({name: x for name, x in result.items() if name not in left_out})))


def as_table(result: JsonObject) -> str:
    """Formats a result's numbers and texts in two columns, and then its commonest confusions."""
    rows = []
    confusions = []
    for name, value in result.items():
        if name.endswith("commonest_confusions"):
            confusions = value
        elif name == "best" and value:
            rows.append((name, ", ".join(f"{k} {_cell(x)}" for k, x in value.items())))
        elif _is_known_scalar(value):
            rows.append((name, _cell(value)))
    if not confusions:
        return columns(rows)
    mistakes = [(str(x["count"]), repr(x["label"]), repr(x["predicted"])) for x in confusions]
    return f"{columns(rows)}\n\n{columns([('mistakes', 'label', 'predicted'), *mistakes])}"


def _is_known_scalar(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int | str)


def _cell(value: object) -> str:
    if isinstance(value, int) or (isinstance(value, float) and abs(value) >= 1000):
        return f"{value:,.0f}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
