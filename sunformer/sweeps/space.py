"""The values that a sweep gives each field, the grid of them, and the name of each run."""

import csv
import hashlib
import itertools
import json
import math
import operator
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sunformer.config.fields import Config
from sunformer.config.files import check_name, plain_type, updated
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject

MOST_RUNS = 10_000
_FIXED = {
    "train.seed": "set the number of seeds",
    "train.best_metric": "it is what ranks the runs",
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_LONGEST_NAME = 120


class Range(NamedTuple):
    """The numbers that a search may take, with both ends."""

    low: float
    high: float

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high >= 9.999 * self.low


Space = dict[str, list[object] | Range]  # by dotted name


def parse_space(vary: Mapping[str, str | Iterable[object]]) -> Space:
    """Checks each field and its values: a list, or text such as `A,B` or `LOW..HIGH`."""
    if not isinstance(vary, Mapping):
        raise UserError(f"vary must map each field to its values, got {vary!r:.80}")
    space = Space()
    for field, given in vary.items():
        check_name(field)
        if field in _FIXED:
            raise UserError(f"{field} cannot be varied; {_FIXED[field]}")
        if isinstance(given, str) and ".." in given and plain_type(field) in (int, float):
            space[field] = _range(field, given)
        else:
            space[field] = _choices(field, given)
    return space


def _range(field: str, text: str) -> Range:
    low, _, high = text.partition("..")
    ends = [_parsed(field, x.strip()) for x in (low, high)]
    numbers = [x for x in ends if isinstance(x, int | float) and math.isfinite(x)]
    if len(numbers) < 2 or numbers[0] >= numbers[1] or "..." in text:
        raise UserError(f"{field}={text} must be LOW..HIGH, with the lower number first")
    return Range(*numbers)


def _choices(field: str, given: str | Iterable[object]) -> list[object]:
    if isinstance(given, str):
        cells = next(csv.reader([given.replace("\n", " ")], skipinitialspace=True), [])
        given = [_parsed(field, x.strip()) for x in cells]
    if not isinstance(given, Iterable) or isinstance(given, set | frozenset | Mapping):
        raise UserError(f"the values of {field} must be a list, got {given!r:.80}")
    values = [operator.attrgetter(field)(updated(Config(), {field: x})) for x in given]
    if not values:
        raise UserError(f"{field} is varied over no values; give some, as in {field}=A,B")
    if any(isinstance(x, float) and not math.isfinite(x) for x in values):
        raise UserError(f"the values of {field} must be finite")
    if len(set(values)) < len(values):
        raise UserError(f"{field} has the same value twice; for repeats, set {argument('seeds')}")
    return values


def _parsed(field: str, text: str) -> object:
    """Parses one value as its --config flag would."""
    kind = plain_type(field)
    if text == "None":
        return None
    try:
        if not text:
            raise ValueError(text)
        return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (ValueError, KeyError):
        raise UserError(f"{field} takes values of type {kind.__name__}, got {text!r}") from None


def to_json(space: Space) -> JsonObject:
    """Returns a space in the form that `parse_space` reads."""
    return {k: f"{x.low}..{x.high}" if isinstance(x, Range) else x for k, x in space.items()}


def size(space: Space) -> float:
    """Counts the different settings, which with a range of fractions is infinite."""
    counts = []
    for field, values in space.items():
        if not isinstance(values, Range):
            counts.append(float(len(values)))
        else:
            counts.append(values.high - values.low + 1 if plain_type(field) is int else math.inf)
    return math.prod(counts)


def grid(space: Space) -> list[JsonObject]:
    """Lists every combination of the values, with the last field changing fastest."""
    return [dict(zip(space, x, strict=True)) for x in itertools.product(*space.values())]


def extremes(space: Space) -> list[JsonObject]:
    """Lists a few settings in which each listed value, and each end of a range, occurs."""
    count = max(map(len, space.values()), default=1)
    return [{k: x[min(n, len(x) - 1)] for k, x in space.items()} for n in range(count)]


def describe(settings: JsonObject) -> str:
    """Formats settings as `learning_rate=0.01,width=64`, without groups unless two names clash."""
    names = [field.rpartition(".")[2] for field in settings]
    if len(set(names)) < len(names):
        names = list(settings)
    return ",".join(f"{k}={x}" for k, x in zip(names, settings.values(), strict=True))


def run_name(settings: JsonObject, seed: int) -> str:
    """Names a run's folder by its settings. A hash tells apart those that a name cannot hold."""
    whole = describe(settings)
    name = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", whole)[:_LONGEST_NAME]
    texts = [x for x in settings.values() if isinstance(x, str)]
    if name != whole or any(x != x.lower() or "," in x for x in texts):
        name += "-" + hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
    return f"{name},seed={seed}".lstrip(",")
