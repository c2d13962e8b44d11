"""Cuts a traced step into stages: each collective by itself, and the compute between them.

The collectives keep their order, which is the same on every process. The compute is reordered so
that each collective can start as early, and is waited for as late, as its data allows.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

from sunformer.precision.jaxpr_parts import constants_of, jaxpr_of, shape_of
from sunformer.trees import Function

_NONE = -1  # in place of a collective's number
_HOPS = "hops_of_one_transfer"
_VIEWS = ("reshape", "squeeze", "slice", "dynamic_slice", "split", "broadcast_in_dim")


class Stage(NamedTuple):
    """Equations that run as one program."""

    equations: list[JaxprEqn]
    inputs: list[Var]
    outputs: list[Var]  # those that a later stage or the step's caller reads
    is_transfer: bool  # one equation, which is a collective or has one inside


def is_permute(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "ppermute" and len(equation.params["axis_name"]) == 1


def as_one_transfer(function: Function) -> Function:
    """Wraps a collective of several hops, so that `cut` keeps the sums between them with it."""

    def hops(x: jax.Array) -> jax.Array:
        return function(x)

    hops.__name__ = _HOPS
    return jax.jit(hops)


def opened(stage: Stage, constants: dict[Var, jax.Array]) -> list[Stage]:
    """Cuts a stage that `as_one_transfer` made into its own stages, and adds their `constants`.

    In a program of several operations, XLA may run a collective on a thread that the compute or
    another channel needs. A program that is one collective stays on the thread that launched it.
    """
    equation = stage.equations[0]
    if not (stage.is_transfer and equation.params.get("name") == _HOPS):
        return [stage]
    program = equation.params["jaxpr"]
    jaxpr = jaxpr_of(program)
    inner, outer = [*jaxpr.invars, *jaxpr.outvars], [*equation.invars, *equation.outvars]
    names: dict[Any, Any] = dict(zip(inner, outer, strict=True))

    def renamed(x: Any) -> Any:  # since like buckets share one jaxpr
        return x if isinstance(x, Literal) else names.setdefault(x, Var(x.aval))

    constants |= zip(map(renamed, jaxpr.constvars), constants_of(program), strict=True)
    equations = [
        x.replace(invars=list(map(renamed, x.invars)), outvars=list(map(renamed, x.outvars)))
        for x in jaxpr.eqns
    ]
    return cut(equations, stage.outputs)


def _communicates(equation: JaxprEqn) -> bool:
    """Returns whether an equation is a collective, or has one at any depth."""
    name, params = equation.primitive.name, equation.params
    named_axes = [axis for axis in params.get("axes") or () if isinstance(axis, str)]
    if named_axes or ("axis_name" in params and name != "axis_index"):
        return True
    return any(_communicates(x) for jaxpr in jaxprs_in_params(params) for x in jaxpr.eqns)


def cut(equations: Sequence[JaxprEqn], results: Sequence[Var]) -> list[Stage]:
    """Returns the stages of a jaxpr's equations, in the order in which to launch them.

    A stage of compute ends where a transfer can start, and where it would have to wait for one.
    """
    is_transfer = list(map(_communicates, equations))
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


def _is_view(equation: JaxprEqn) -> bool:
    """Returns whether an equation only reshapes or slices, besides any arithmetic on indices."""
    inner = [x for jaxpr in jaxprs_in_params(equation.params) for x in jaxpr.eqns]
    on_arrays = [x for x in inner if any(map(shape_of, x.outvars))]
    return all(x.primitive.name in _VIEWS for x in on_arrays or [equation])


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
        elif releases[index] != _NONE and not _is_view(equation):
            key = key[0], releases[index]
        for x in _operands(equation):
            first_use[x] = min(first_use[x], key)
        keys.append((key[0], math.inf) if is_transfer[index] else key)
    return keys[::-1]
