"""Measures each layer's range, to choose a policy or to find where a forward pass overflows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sunformer.errors import UserError
from sunformer.ops import number_formats
from sunformer.ops.dtypes import dtype_of
from sunformer.precision import float8_layers
from sunformer.precision.budget import BUDGET, fastest_within, measure_errors
from sunformer.precision.error_observers import MEASURED
from sunformer.precision.formats import FLOAT8, Format
from sunformer.precision.master import upcast
from sunformer.precision.observers import GLOBAL, RangeObserver, call_with_observers
from sunformer.precision.observing import with_observers
from sunformer.precision.policy import (
    Policy,
    columns,
    is_matmul,
    layer_of,
    linear_layer_of,
    rule_line,
)
from sunformer.precision.scaling import LOG2_CEILING, LOG2_FLOOR
from sunformer.scalars import plain
from sunformer.trees import Params, Tree, by_name

DTYPES = ("float16", "bfloat16", *FLOAT8, "int8")
_MARGIN = 2  # doublings of room for values larger than those of a few batches
_MAX_UNDERFLOW = 1e-3  # of a tensor's sum of squares, to values below a format's normal range


class Histogram(NamedTuple):
    """Counts of a tensor's values, by their binary exponent."""

    counts: np.ndarray  # by float32's exponent field

    @classmethod
    def of(cls, arrays: Iterable[ArrayLike]) -> "Histogram":
        fields = [np.asarray(x, np.float32).view(np.int32).ravel() >> 23 & 0xFF for x in arrays]
        return cls(sum((np.bincount(x, minlength=256) for x in fields), np.zeros(256)))

    @property
    def finite(self) -> bool:
        return not self.counts[255]

    @property
    def log2_max(self) -> float:
        """Returns the least n with every finite magnitude below 2**n, or -inf if all are 0."""
        return float(max(np.flatnonzero(self.counts[1:255]) + 1 - 126, default=-math.inf))

    def share_below(self, power: float) -> float:
        """Returns the share of the sum of squares that lies in magnitudes below 2**power."""
        powers = np.arange(1, 255) - 127
        squares = self.counts[1:255] * 4.0**powers
        return float(squares[powers < power].sum() / squares.sum()) if squares.any() else 0.0


class Ranges(NamedTuple):
    input: Histogram
    output: Histogram
    gradient: Histogram
    weights: Histogram


def measure_ranges(
    loss_fn: Callable[..., jax.Array],
    params: Params,
    batches: Iterable[Tree],
    layers: Iterable[str],
) -> dict[str, Ranges]:
    """Measures the exponents of each layer's input, output, gradient and weights.

    It runs `loss_fn(params, batch, observers)` forward and backward.
    """
    observers = {layer: RangeObserver.blank() for layer in layers}
    params = upcast(params)
    measure = jax.jit(jax.grad(functools.partial(call_with_observers, loss_fn)))
    readings = [jax.device_get(measure(observers, params, batch)) for batch in batches]
    if not readings:
        raise ValueError("batches is empty; calibration needs at least one")
    named = by_name(params)

    def ranges(layer: str) -> Ranges:
        counts = np.array([reading[layer].counts for reading in readings], np.float64).sum(0)
        weights = Histogram.of(
            x for name, x in named.items() if layer in (layer_of(name), linear_layer_of(name))
        )
        return Ranges._make([*map(Histogram, counts), weights])

    return {layer: ranges(layer) for layer in observers}


def explain_forward_fault(
    ranges: Mapping[str, Ranges], formats: Mapping[str, Format]
) -> str | None:
    """Returns a message that names the first layer to overflow and the fix, or None."""
    layer = next((k for k, r in ranges.items() if r.input.finite and not r.output.finite), None)
    if layer is None:
        return None
    format = formats[layer]
    forward_fields = ("compute", "weights", "forward", "activations")
    fix = {name: "float32" for name in forward_fields if getattr(format, name) == "float16"}
    if not fix:
        cause = (
            "its output passes float32's range"
            if ranges[layer].weights.finite
            else "its weights are not finite"
        )
        return f"forward overflow in {layer}: {cause}; try a lower learning rate"
    return (
        f"forward overflow in {layer}: it passes float16's range, which no loss scale can cure; "
        f'add {rule_line(layer, **fix)} to the "rules" of a policy file'
    )


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The result of `calibrate`. `str` gives a table of what was measured."""

    policy: Policy
    promoted: dict[str, str]  # layers that need a wider format than was asked for, and why
    _report: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self._report


def _with_range_report(
    policy: Policy, promoted: dict[str, str], ranges: dict[str, Ranges]
) -> Calibration:
    rows: list[tuple[str, ...]] = [("layer", *Ranges._fields, "compute", "gradients", "reason")]
    for layer, histograms in ranges.items():
        format = policy.format(layer)
        maxima = (f"< 2^{x.log2_max:.0f}" if x.log2_max > -math.inf else "-" for x in histograms)
        reason = promoted.get(layer, "" if is_matmul(layer) else "wide by its type")
        rows.append((layer, *maxima, format.compute, format.gradients, reason))
    return Calibration(policy, promoted, columns(rows))


def _exponent_range(name: str) -> tuple[int, int]:
    """Returns the powers of two between which a format's numbers are normal."""
    info = jnp.finfo(dtype_of(name))
    return int(info.minexp), round(math.log2(float(info.max))) - (name in FLOAT8)


def _reason_to_promote(ranges: Ranges, dtype: str) -> str | None:
    low, high = _exponent_range(dtype)
    for name in ("weights", "input", "output"):
        histogram = getattr(ranges, name)
        if histogram.log2_max + _MARGIN > high:
            reach = f"{name} up to 2^{histogram.log2_max:.0f}"
            return f"{reach}, and {dtype} is safe to 2^{high - _MARGIN}"
        if (lost := histogram.share_below(low)) > _MAX_UNDERFLOW:
            return f"{lost:.1%} of the {name} (by squares) is below {dtype}'s normal range"
    return None


def _log2_scale(ranges: Iterable[Ranges], dtype: str) -> float:
    """Returns the log2 of the largest loss scale that leaves these gradients their margin."""
    log2_max = max((r.gradient.log2_max for r in ranges), default=-math.inf)
    room = _exponent_range(dtype)[1] - _MARGIN - log2_max
    return min(max(room, LOG2_FLOOR), LOG2_CEILING) if log2_max > -math.inf else 0.0


def calibrate(
    loss_fn: Callable[..., Tree],
    params: Params,
    batches: Iterable[Tree],
    *,
    layers: Iterable[str] | None = None,
    branches: Iterable[str] = (),
    dtype: str = "float16",
    budget: float | None = None,
    optional_layers: Collection[str] = (),
) -> Calibration:
    """Returns the narrowest policy that is safe for these batches, with starting loss scales.

    For int8 and float8 it is the fastest on this machine that keeps each matmul's error within the
    budget. float8 goes by the batches' shapes, so give them at the size that you train on.

    Args:
      loss_fn: `loss_fn(params, batch)`, as `accelerate` takes it. If it has more parameters, each
        batch is a tuple of them.
      layers: only for a `loss_fn(params, batch, scales)` in float32 that hands `scales[its path]`
        to `Format.linear` or `Format.output` in each layer: the paths of those layers.
      branches: paths that get a scale for the layers below them. Other layers share a global one.
      dtype: for the matmuls: float16, bfloat16, int8 or float8, or float8_e4m3 or float8_e5m2 for
        gradients beside float16 operands, or a format of your own.
      budget: for int8, float8 or your own format, the relative error that a matmul may have. The
        default is 0.02, or 0.08 for float8.
      optional_layers: those of `layers` that are passed over if they report nothing.
    """
    custom_formats = number_formats.custom_among([dtype])
    if dtype not in (*DTYPES, "float8") and not custom_formats:
        raise UserError(
            f"dtype must be one of {', '.join(DTYPES)}, float8, or a format that register_format "
            f"has added; got {dtype!r}"
        )
    is_quantized = number_formats.is_quantized(dtype) or dtype == "float8"
    if is_quantized:
        usual = float8_layers.BUDGET if dtype == "float8" else BUDGET
        budget = usual if budget is None else plain(budget)
        if not 0 < budget < 1:
            raise UserError(f"budget must be above 0 and below 1, such as {BUDGET}; got {budget}")
    elif budget is not None:
        raise UserError(f"a budget is for dtype=int8, and {dtype} goes by range; leave it out")

    found: list[str] = []  # the layers of a function that names none
    if layers is None:
        loss_fn, params, batches, found = with_observers(loss_fn, params, batches)
        layers = optional_layers = found
    elif is_quantized:
        layers = filter(is_matmul, layers)

    if dtype == "float8":
        errors = measure_errors(loss_fn, params, batches, layers, (dtype,))
        result = Calibration(*float8_layers.fastest_within(errors, budget or float8_layers.BUDGET))
        return _for_accelerate(result, found, errors)
    if is_quantized:
        errors = measure_errors(loss_fn, params, batches, layers, (*custom_formats, *MEASURED))
        result = Calibration(*fastest_within(errors, budget or BUDGET, dtype))
        return _for_accelerate(result, found, errors)
    ranges = measure_ranges(loss_fn, params, batches, layers)
    unseen = [layer for layer, r in ranges.items() if not r.output.counts.any()]
    if missing := [layer for layer in unseen if layer not in optional_layers]:
        raise ValueError(f"the model passed no scales[path] to Format's methods for {missing}")
    seen = {k: r for k, r in ranges.items() if k not in unseen}
    return _for_accelerate(_by_range(seen, list(branches), dtype), found, seen)


def _for_accelerate(
    result: Calibration, layers: list[str], measured: Collection[str]
) -> Calibration:
    """Keeps in float32 the layers that were not measured: observers report with the gradient."""
    unmeasured = [layer for layer in layers if layer not in measured]
    reason = "no gradient reaches it, so it was not measured"
    rules = {**result.policy.rules, **{layer: {"compute": "float32"} for layer in unmeasured}}
    policy = dataclasses.replace(result.policy, rules=rules)
    if layers and all(policy.linear_format(layer).computes_in_float32 for layer in layers):
        policy = Policy()  # the other would be refused, as it changes nothing
    report = [str(result), *(f"{layer} stays in float32: {reason}" for layer in unmeasured)]
    promoted = result.promoted | dict.fromkeys(unmeasured, reason)
    return Calibration(policy, promoted, "\n".join(report))


def _by_range(ranges: dict[str, Ranges], branches: list[str], dtype: str) -> Calibration:
    """Returns the narrowest policy that holds these ranges, with its starting loss scales."""
    preset = "float16" if dtype in FLOAT8 else dtype
    if broken := [layer for layer, r in ranges.items() if not all(x.finite for x in r)]:
        cause = explain_forward_fault(ranges, dict.fromkeys(ranges, Format()))
        raise UserError(f"the model is not finite even in float32: {cause or f'see {broken[0]}'}")

    rules, promoted = {}, {}
    for layer in filter(is_matmul, ranges):
        if reason := _reason_to_promote(ranges[layer], preset):
            rules[layer], promoted[layer] = {"compute": "float32"}, reason
    if dtype == "bfloat16":
        return _with_range_report(Policy(preset, rules), promoted, ranges)

    low_precision = {k: r for k, r in ranges.items() if is_matmul(k) and k not in promoted}
    branch_of = {
        k: next((b for b in branches if f"{k}/".startswith(f"{b}/")), GLOBAL) for k in low_precision
    }
    log2_scales = {
        name: _log2_scale(
            (r for k, r in low_precision.items() if name in (branch_of[k], GLOBAL)), dtype
        )
        for name in (GLOBAL, *branches)
    }
    for layer, layer_ranges in low_precision.items():
        least_normal = _exponent_range(dtype)[0] - log2_scales[branch_of[layer]]
        lost = layer_ranges.gradient.share_below(least_normal)
        if lost > _MAX_UNDERFLOW:
            rules[layer] = {"gradients": "bfloat16"}
            promoted[layer] = (
                f"{lost:.1%} of the gradient (by squares) is below {dtype}'s normal range at the "
                f"scale of {branch_of[layer]}"
            )
        elif dtype in FLOAT8:
            rules[layer] = {"gradients": dtype}
    scales = {name: 2.0**power for name, power in log2_scales.items()}
    return _with_range_report(Policy(preset, rules, scales), promoted, ranges)
