"""Cuts a traced step into stages: each collective by itself, and the compute between them.

The collectives keep their order, which is the same on every process. The compute is reordered so
that each collective can start as early, and is waited for as late, as its data allows.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

_NONE = -1  # in place of a collective's number
_VIEWS = ("reshape", "squeeze", "slice", "dynamic_slice", "split", "broadcast_in_dim")


class Stage(NamedTuple):
    """Equations that run as one program."""

    equations: list[JaxprEqn]
    inputs: list[Var]
    outputs: list[Var]  # those that a later stage or the step's caller reads
    is_transfer: bool  # one equation, which is a collective or has one inside


def collectives_in(equation: JaxprEqn) -> Iterator[str]:
    """Yields the names of the primitives that communicate, at any depth of an equation."""
    name, params = equation.primitive.name, equation.params
    named_axes = [axis for axis in params.get("axes") or () if isinstance(axis, str)]
    if named_axes or ("axis_name" in params and name != "axis_index"):
        yield name
    for jaxpr in jaxprs_in_params(params):
        for inner in jaxpr.eqns:
            yield from collectives_in(inner)


def cut(equations: Sequence[JaxprEqn], results: Sequence[Var]) -> list[Stage]:
    """Returns the stages of a jaxpr's equations, in the order in which to launch them.

    A stage of compute ends where a transfer can start, and where it would have to wait for one.
    """
    is_transfer = [any(collectives_in(x)) for x in equations]
    keys = _sort_keys(equations, is_transfer)
    groups: list[list[int]] = []
    waited = _NONE
    for index in sorted(range(len(equations)), key=keys.__getitem__):
        release = _NONE if is_transfer[index] else keys[index][1]
        if not groups or is_transfer[index] or is_transfer[groups[-1][0]] or release > waited:
            groups.append([])
        groups[-1].append(index)
        waited = max(waited, int(release))

    stages: list[Stage] = []
    read_later = set(results)
    for group in reversed(groups):
        members = [equations[index] for index in group]
        made = dict.fromkeys(x for member in members for x in member.outvars)
        read = dict.fromkeys(x for member in members for x in _operands(member))
        inputs = [x for x in read if x not in made]
        outputs = [x for x in made if x in read_later]
        stages.append(Stage(members, inputs, outputs, is_transfer[group[0]]))
        read_later.update(inputs)
    return stages[::-1]


def _operands(equation: JaxprEqn) -> list[Var]:
    return [x for x in equation.invars if not isinstance(x, Literal)]


def _sort_keys(equations: Sequence[JaxprEqn], is_transfer: list[bool]) -> list[tuple[int, float]]:
    """Returns each equation's deadline and release, by which they sort into a valid order.

    With the transfers numbered, the deadline is the first that needs the equation, and the release
    the last that it needs. A view, or what needs none, goes with its first user, to be fused there.
    """
    numbers, releases = [], []
    after: dict[Var, int] = {}  # the last transfer that each value needs
    count = 0
    for equation, transfers in zip(equations, is_transfer, strict=True):
        release = max((after.get(x, _NONE) for x in _operands(equation)), default=_NONE)
        after |= dict.fromkeys(equation.outvars, count if transfers else release)
        numbers.append(count)
        releases.append(release)
        count += transfers

    keys: list[tuple[int, float]] = []
    at_the_end = count, count - 1
    first_use = collections.defaultdict[Var, tuple[int, int]](lambda: at_the_end)
    for index, equation in reversed(list(enumerate(equations))):
        key = min((first_use[x] for x in equation.outvars), default=at_the_end)
        if is_transfer[index]:
            key = numbers[index], releases[index]
        elif releases[index] != _NONE and equation.primitive.name not in _VIEWS:
            key = key[0], releases[index]
        for x in _operands(equation):
            first_use[x] = min(first_use[x], key)
        keys.append((key[0], math.inf) if is_transfer[index] else key)
    return keys[::-1]
