"""Calibration for int8: each matmul takes the fastest format whose error is within a budget."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping

import jax
import optax

from sunformer.errors import UserError
from sunformer.ops import int8
from sunformer.precision import timing
from sunformer.precision.error_observers import ErrorObserver, LayerErrors, readings
from sunformer.precision.formats import PRODUCTS
from sunformer.precision.master import upcast
from sunformer.precision.observers import call_with_observers
from sunformer.precision.policy import Policy, columns, is_matmul
from sunformer.trees import Params, Tree

BUDGET = 0.02
_FORMATS = (*int8.FORMATS, "bfloat16", "float32")
_AS_FAST = 1.1  # times this close are noise, and then the smaller error decides


def measure_errors(
    loss_fn: Callable[..., jax.Array],
    params: Params,
    batches: Iterable[Tree],
    layers: Iterable[str],
) -> dict[str, LayerErrors]:
    """Measures the quantization error of each layer's three matmuls, in each format.

    It runs `loss_fn(params, batch, observers)` forward and backward.
    """
    blank = ErrorObserver.of(*[_FORMATS[:-1]] * 3)
    observers = dict.fromkeys(filter(is_matmul, layers), blank)
    measure = jax.jit(jax.grad(functools.partial(call_with_observers, loss_fn)))
    cotangents = [measure(observers, upcast(params), batch) for batch in batches]
    if not cotangents:
        raise ValueError("batches is empty; calibration needs at least one")
    measured = readings(functools.reduce(optax.tree.add, cotangents))
    if not measured:
        raise ValueError("the model passed no scales[path] to Format.linear")
    return measured


def fastest_within(
    measured: Mapping[str, LayerErrors], budget: float
) -> tuple[Policy, dict[str, str], str]:
    """Returns the fastest policy within the budget, why layers were promoted, and a report."""
    seconds = functools.cache(lambda shape, matmul: timing.seconds(shape, _FORMATS, matmul))
    rules: dict[str, dict[str, str]] = {}
    reasons: dict[str, list[str]] = {}
    rows: list[tuple[str, ...]] = [("layer", "product", *_FORMATS, "chosen")]
    totals, chosen_total = dict.fromkeys(_FORMATS, 0.0), 0.0
    for layer, (shape, by_matmul) in measured.items():
        for index, matmul in enumerate(PRODUCTS):
            errors = by_matmul[matmul] | {"float32": 0.0}
            times = seconds(shape, index)
            if not all(map(math.isfinite, errors.values())):
                raise UserError(f"the model is not finite even in float32: see {layer}")
            allowed = [x for x in _FORMATS if errors[x] <= budget]
            limit = _AS_FAST * min(times[x] for x in allowed)
            best = min((x for x in allowed if times[x] <= limit), key=errors.__getitem__)
            if best != "int8":
                rules.setdefault(layer, {})[matmul] = best
            if (least := min(errors[x] for x in int8.FORMATS)) > budget:
                reasons.setdefault(layer, []).append(f"{matmul} is off by {least:.1%}")
            cells = (f"{errors[x]:.2%}, {1e3 * times[x]:.1f} ms" for x in _FORMATS)
            rows.append((layer, matmul, *cells, best))
            totals = {x: total + times[x] for x, total in totals.items()}
            chosen_total += times[best]
    rows.append(("all", "", *(f"{1e3 * x:.0f} ms" for x in (*totals.values(), chosen_total))))
    why = f"in int8, where the budget is {budget:.1%}"
    promoted = {layer: f"{' and '.join(each)} {why}" for layer, each in reasons.items()}
    return Policy("int8", rules), promoted, columns(rows)
