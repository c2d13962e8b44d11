"""Chooses each matmul's format from its int8 error, and promotes it if that error grows."""

import collections
import logging
import math
from collections.abc import Mapping

from sunformer.ops import int8
from sunformer.ops.dtypes import STORAGE
from sunformer.precision.budget import BUDGET, fastest_format
from sunformer.precision.formats import PRODUCTS, Format
from sunformer.precision.policy import Policy
from sunformer.training.int8_errors import Measured

CHECK_EVERY = 100  # steps
EARLY_STEP = 10  # at which a model whose outputs began at 0 is calibrated again. It divides that.
# Each promotion compiles the step again. So formats are chosen within `BUDGET`, which leaves half
# of this to spare for the noise of a sample.
RUNNING_BUDGET = 2 * BUDGET
# Where the formats are fixed, an error is named in the log if it passes the second of these, or
# passes the first after growing so many times.
HARMLESS, TOO_HIGH, GROWTH = 0.03, 0.1, 2
_MOST_NAMED = 3
Errors = dict[str, float]  # by layer: the largest among its matmuls in one format
log = logging.getLogger("sunformer")


def errors_by_format(measured: Measured, formats: Mapping[str, Format]) -> dict[str, Errors]:
    """Returns, for "int8" and each other measured format, each layer's largest finite error."""
    found: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    for name, layer in measured.items():
        for matmul, format in zip(PRODUCTS, formats[name].products, strict=True):
            if format and format not in STORAGE and format in layer.errors[matmul]:
                kind = "int8" if format in int8.FORMATS else format
                found[kind].setdefault(name, []).append(layer.errors[matmul][format])
    return {  # skipped steps are logged elsewhere
        kind: {name: max(each) for name, each in layers.items() if all(map(math.isfinite, each))}
        for kind, layers in found.items()
    }


def calibrated(measured: Measured) -> Policy:
    """Returns the policy with the fastest format within the budget for each matmul."""
    rules: dict[str, dict[str, str]] = {}
    counts = collections.Counter[str]()
    for name, layer in measured.items():
        for matmul in PRODUCTS:
            if not any(layer.errors[matmul].values()):  # such as a frozen weight's gradient
                continue
            format = fastest_format(layer, matmul, BUDGET)
            counts[format] += 1
            if format != "int8":
                rules.setdefault(name, {})[matmul] = format
    shares = ", ".join(f"{count} in {format}" for format, count in counts.most_common())
    log.info("Calibration put %d matmuls within an error of %g: %s", counts.total(), BUDGET, shares)
    return Policy("int8", rules)


def promoted(policy: Policy, measured: Measured, step: int) -> Policy:
    """Returns the policy with a wider format for each int8 matmul that is past the budget."""
    rules = {name: dict(formats) for name, formats in policy.rules.items()}
    for name, layer in measured.items():
        changes = []
        for matmul, format in zip(PRODUCTS, policy.format(name).products, strict=True):
            if format in int8.FORMATS and layer.errors[matmul][format] > RUNNING_BUDGET:
                wider = fastest_format(layer, matmul, BUDGET)
                rules.setdefault(name, {})[matmul] = wider
                error = layer.errors[matmul][format]
                changes.append(f"{matmul} to {wider}, from {error:.1%} off in {format}")
        if changes:
            log.info("Step %d promotes %s: %s", step, name, "; ".join(changes))
    return Policy(policy.preset, rules)


def warn_of_drift(format: str, errors: Errors, first: Errors, warned: set[str], step: int) -> None:
    """Names the layers whose error is high, or has grown since `first`, and adds to `warned`."""

    def has_drifted(layer: str) -> bool:
        return errors[layer] > min(TOO_HIGH, max(HARMLESS, GROWTH * first[layer]))

    new = sorted(set(filter(has_drifted, errors)) - warned, key=lambda x: -errors[x])
    warned.update(new)
    if not new:
        return
    named = [
        f"{errors[x]:.1%} in {x}" + f" (from {first[x]:.1%})" * (errors[x] != first[x])
        for x in new[:_MOST_NAMED]
    ]
    more = f", and high in {len(new) - _MOST_NAMED} more" if len(new) > _MOST_NAMED else ""
    log.warning(
        "At step %d %s's error is %s%s. Calibrating with dtype=%s finds a policy "
        "that bounds it, and a run can resume with that",
        *(step, format, ", ".join(named), more, format),
    )
