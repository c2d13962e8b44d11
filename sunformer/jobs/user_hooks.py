"""A user's hooks, which get each logged record, may ask for the weights, and may add metrics."""

import inspect
import math
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import numpy as np

from sunformer.checkpoints.workdir import Record
from sunformer.errors import UserError
from sunformer.tasks.objective import is_reserved
from sunformer.training import snapshot
from sunformer.training.loop import Loop
from sunformer.trees import Tree, by_name, map_named

UserHook = Callable[..., object]  # of a step and its record, and of what it names among `VIEWS`
VIEWS = ("weights", "model")
# What MLflow refuses in a name: other characters, and whatever makes it an unusual path.
_REFUSED_IN_NAME = re.compile(r"[^\w ./-]|(?<![^/])[./]|/\Z")
_LONGEST_NAME = 250


def checked_hooks(hooks: Sequence[UserHook]) -> list[UserHook]:
    if callable(hooks) or not all(map(callable, hooks := list(hooks))):
        raise UserError("hooks must be a list of functions, each of a step and its metrics")
    for hook in hooks:
        try:
            _signature(hook).bind(0, {}, **dict.fromkeys(views_for(hook)))
        except TypeError as error:
            raise UserError(
                f"a hook takes a step and its metrics, and may name `weights` and `model`: {error}"
            ) from None
    return list(hooks)


def _signature(hook: UserHook) -> inspect.Signature:
    try:
        return inspect.signature(hook)
    except ValueError:  # some of Python's own functions have none
        return inspect.signature(lambda step, metrics: None)


def views_for(hook: UserHook) -> list[str]:
    """Returns those of `VIEWS` that a hook has a parameter for, after its first two.

    One that already has a value, as in `lambda step, metrics, model=model`, keeps it.
    """
    parameters = list(_signature(hook).parameters.values())[2:]
    is_open = (x for x in parameters if x.default is x.empty or x.default is None)
    return [x.name for x in is_open if x.name in VIEWS]


def views_of(loop: Loop, names: Collection[str]) -> dict[str, Tree]:
    """Returns the weights by path if any view is named, and the model with them if that is.

    All processes call this, at a pause.
    """
    if not names:
        return {}
    weights = snapshot.whole_weights(loop.trainer, loop.state)
    if "model" not in names:
        return {"weights": weights}
    model_def = loop.trainer.model_def
    model = model_def.model(map_named(lambda k, _: jax.numpy.asarray(weights[k]), model_def.shapes))
    model.eval()
    return {"weights": weights, "model": model}


def metrics_from(hook: UserHook, record: Record, views: Mapping[str, Tree]) -> Record:
    """Calls a hook, and returns the metrics that it adds to the record."""
    result = hook(record["step"], dict(record), **{name: views[name] for name in views_for(hook)})
    if not isinstance(result, Mapping):
        return {}
    added = {k: x for k, x in result.items() if k not in record or x is not record[k]}
    for name in added:
        if not isinstance(name, str) or name in record or is_reserved(name):
            raise UserError(f"the log has its own {name!r}, or cannot take that name; rename it")
    return {name: _numbers(name, x) for name, x in added.items()}


def _numbers(name: str, value: Tree) -> Tree:
    """Converts a hook's metric for JSON."""
    if isinstance(value, Mapping):
        return {str(key): _numbers(f"{name}/{key}", x) for key, x in value.items()}
    array = np.asarray(value)
    if array.ndim > 1 or array.dtype.kind not in "biufV":  # bfloat16 is of the last kind
        raise UserError(
            f"a hook's {name} is {array.dtype}{list(array.shape)}; a metric is a number, or a list "
            "or a dict of numbers"
        )
    return array.astype(float).tolist()


def flat_metrics(metrics: Record) -> dict[str, float]:
    """Flattens a hook's metrics to finite numbers, under names that W&B and MLflow accept.

    Nested ones are joined by slashes, as in `scale/blocks/0/mlp`. A character that MLflow refuses
    becomes `_` and its code in hex. `step` is left out.
    """
    return {
        _tracker_name(name): float(value)
        for name, value in by_name(metrics).items()
        if name != "step" and math.isfinite(value)
    }


def _tracker_name(name: str) -> str:
    name = _REFUSED_IN_NAME.sub(lambda x: f"_{ord(x[0]):X}", name)
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9]}_{zlib.crc32(name.encode()):08X}"
