"""Ranks validations by the metric that `train.best_metric` names."""

import math

from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.trees import by_name

CONFUSIONS = "commonest_confusions"  # beside the metrics, and no number
_ERRORS = ("loss", "perplexity", "rmse", "mae")  # for all others, higher is better


def _name(metric: str) -> str:
    return metric.removeprefix("-").removeprefix("val_")


def logged_name(metric: str) -> str:
    """Returns the metric's name in a validation's record."""
    return f"val_{_name(metric)}"


def value_of(validation: JsonObject, metric: str) -> float:
    """Returns the metric, or NaN if absent, as for a class that was neither true nor predicted."""
    return by_name(validation).get(logged_name(metric), math.nan)


def cost_sign(metric: str) -> int:
    """Returns 1 if lower is better, as a leading minus also says, and -1 if higher is."""
    return 1 if metric.startswith("-") or _name(metric) in _ERRORS else -1


def cost_of(validation: JsonObject, metric: str) -> float:
    """Returns the metric, signed so that lower is better."""
    return value_of(validation, metric) * cost_sign(metric)


def require_metric(scores: JsonObject, metric: str) -> None:
    names = [_name(name) for name in by_name(scores) if CONFUSIONS not in name]
    if _name(metric) not in names:
        nested = [name for name in names if "/" in name]
        choices = ", ".join([name for name in names if name not in nested] + nested[:1])
        raise UserError(f"train.best_metric={metric!r} is not a metric of this run: {choices}")
