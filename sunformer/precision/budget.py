"""Calibration by error: each matmul takes the fastest format that keeps within a budget.

A user's format is simulated and has no speed, so it is taken wherever it keeps within the budget.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping

import jax

from sunformer.errors import UserError
from sunformer.ops import int8, number_formats
from sunformer.precision import costs
from sunformer.precision.error_observers import MEASURED, ErrorObserver, LayerErrors, readings
from sunformer.precision.formats import PRODUCTS
from sunformer.precision.master import upcast
from sunformer.precision.observers import call_with_observers
from sunformer.precision.policy import Policy, columns
from sunformer.trees import Params, Tree

BUDGET = 0.02
_FORMATS = (*MEASURED, "float32")
_AS_FAST = 1.1  # the table of costs is no finer, so within this the smaller error decides


def measure_errors(
    loss_fn: Callable[..., jax.Array],
    params: Params,
    batches: Iterable[Tree],
    layers: Iterable[str],
    formats: tuple[str, ...] = MEASURED,
) -> dict[str, LayerErrors]:
    """Measures the quantization error of each layer's three matmuls, in each format.

    It runs `loss_fn(params, batch, observers)` forward and backward.
    """
    observers = dict.fromkeys(layers, ErrorObserver.blank(formats))
    measure = jax.jit(jax.grad(functools.partial(call_with_observers, loss_fn)))
    cotangents = [measure(observers, upcast(params), batch) for batch in batches]
    if not cotangents:
        raise ValueError("batches is empty; calibration needs at least one")
    measured = readings(cotangents)
    if not measured:
        raise ValueError(
            "no gradient reaches a matmul, or the model passed no scales[path] to Format.linear"
        )
    return measured


def fastest_format(layer: LayerErrors, matmul: str, budget: float) -> str:
    """Returns the fastest format whose error in that matmul is within the budget."""
    errors = layer.errors[matmul] | {"float32": 0.0}
    times = {x: costs.cost(layer.shape, matmul, x) for x in _FORMATS if errors[x] <= budget}
    limit = _AS_FAST * min(times.values())
    return min((x for x in times if times[x] <= limit), key=errors.__getitem__)


def fastest_within(
    measured: Mapping[str, LayerErrors], budget: float, preset: str = "int8"
) -> tuple[Policy, dict[str, str], str]:
    """Returns the fastest policy within the budget, why layers were promoted, and a report.

    `preset` is "int8" or a user's format.
    """
    is_int8 = preset == "int8"
    wanted, formats = (int8.FORMATS, MEASURED) if is_int8 else ((preset,), (preset, *MEASURED))
    rules: dict[str, dict[str, str]] = {}
    reasons: dict[str, list[str]] = {}
    rows: list[tuple[str, ...]] = [("layer", "product", *formats, "chosen")]
    in_float32 = as_chosen = 0.0
    for name, layer in measured.items():
        for matmul in PRODUCTS:
            errors = layer.errors[matmul]
            if not all(map(math.isfinite, errors.values())):
                causes = "in float32" if is_int8 else f"in float32, or {preset} gives NaN"
                raise UserError(f"the model is not finite even {causes}: see {name}")
            if matmul != "forward" and not any(errors.values()):  # a head's, or a frozen weight's
                continue
            least = min(errors[x] for x in wanted)
            best = fastest_format(layer, matmul, budget) if is_int8 or least > budget else preset
            if best != preset:
                rules.setdefault(name, {})[matmul] = best
            if least > budget:
                reasons.setdefault(name, []).append(f"{matmul} is off by {least:.1%}")
            rows.append((name, matmul, *(f"{errors[x]:.2%}" for x in formats), best))
            if is_int8:
                in_float32 += costs.cost(layer.shape, matmul, "float32")
                as_chosen += costs.cost(layer.shape, matmul, best)
    gain = number_formats.simulation_notice(preset)
    if is_int8:
        gain = f"These matmuls should be {in_float32 / as_chosen:.1f}× as fast as in float32"
    why = f"in {preset}, where the budget is {budget:.1%}"
    promoted = {layer: f"{' and '.join(each)} {why}" for layer, each in reasons.items()}
    return Policy(preset, rules), promoted, f"{columns(rows)}\n{gain}"
