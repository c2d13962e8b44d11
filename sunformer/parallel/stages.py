"""Cuts a traced step into stages: each collective by itself, and the compute between them.

The collectives keep their order, which is the same on every process. The compute is reordered so
that each collective can start as early, and is waited for as late, as its data allows.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

from sunformer.precision.jaxpr_parts import constants_of, jaxpr_of, shape_of
from sunformer.trees import Function

_NONE = -1  # in place of a transfer's number
_HOPS = "hops_of_one_transfer"
_RESHAPES = ("reshape", "squeeze", "slice", "broadcast_in_dim")  # where they keep the size
_VIEWS = (*_RESHAPES, "dynamic_slice", "split")


class Stage(NamedTuple):
    """Equations that run as one program."""

    equations: list[JaxprEqn]
    inputs: list[Var]
    outputs: list[Var]  # those that a later stage or the step's caller reads
    collective: JaxprEqn | None  # its last equation, if that communicates; then the rest reshape
    transfer: int | None  # the number of the transfer that it is part of, if any


class _Transfer(NamedTuple):
    """One or more collectives, and the compute between them, to run in order on one channel."""

    groups: list[list[JaxprEqn]]
    invars: list[Var]
    outvars: list[Var]


_Node = JaxprEqn | _Transfer


def as_one_transfer(function: Function) -> Function:
    """Wraps a collective of several hops, so that the sums between them stay on its channel."""

    def hops(x: jax.Array) -> jax.Array:
        return function(x)

    hops.__name__ = _HOPS
    return jax.jit(hops)


def cut(
    equations: Sequence[JaxprEqn], results: Sequence[Var], constants: dict[Var, jax.Array]
) -> list[Stage]:
    """Returns a jaxpr's stages in the order in which to launch them, and adds to its `constants`.

    A collective is alone in its stage. In a program of several operations XLA may run it on a
    thread of its pool, which the compute or another collective needs.
    """
    nodes = [node for equation in equations for node in _nodes(equation, constants)]
    groups: list[tuple[list[JaxprEqn], int | None]] = []
    for number, part in enumerate(_ordered(nodes)):
        if isinstance(part, _Transfer):
            groups += [(group, number) for group in part.groups]
        else:
            groups.append((part, None))

    # Each stage reshapes for itself, since a reshape that is a program's output is a copy.
    reshapes = {x.outvars[0]: x for group, _ in groups for x in group if _is_reshape(x)}
    for x in results:
        reshapes.pop(x, None)
    stages: list[Stage] = []
    read_later = set(results)
    for group, transfer in reversed(groups):
        members = _with_reshapes([x for x in group if not reshapes.keys() & x.outvars], reshapes)
        made = dict.fromkeys(x for member in members for x in member.outvars)
        inputs = [x for x in _operands(*members) if x not in made]
        if members:
            collective = members[-1] if _communicates(members[-1]) else None
            outputs = [x for x in made if x in read_later]
            stages.append(Stage(members, inputs, outputs, collective, transfer))
        read_later.update(inputs)
    return stages[::-1]


def _with_reshapes(equations: list[JaxprEqn], reshapes: dict[Var, JaxprEqn]) -> list[JaxprEqn]:
    """Returns the equations, each after the reshapes that it reads."""
    ordered: dict[int, JaxprEqn] = {}

    def add(equation: JaxprEqn) -> None:
        for x in _operands(equation):
            if x in reshapes:
                add(reshapes[x])
        ordered.setdefault(id(equation), equation)

    for equation in equations:
        add(equation)
    return list(ordered.values())


def _nodes(equation: JaxprEqn, constants: dict[Var, jax.Array]) -> list[_Node]:
    """Returns an equation as compute and transfers.

    Of `as_one_transfer`, what comes before the first hop and after the last is plain compute.
    """
    if equation.params.get("name") != _HOPS:
        return [_transfer([[equation]]) if _communicates(equation) else equation]
    parts = _ordered([y for x in _inlined(equation, constants) for y in _nodes(x, constants)])
    hops = [n for n, part in enumerate(parts) if isinstance(part, _Transfer)]
    groups = [part.groups[0] if isinstance(part, _Transfer) else part for part in parts]
    if not hops:
        return [x for group in groups for x in group]
    before, after = groups[: hops[0]], groups[hops[-1] + 1 :]
    transfer = _transfer(groups[hops[0] : hops[-1] + 1])
    return [*(x for group in before for x in group), transfer, *(x for y in after for x in y)]


def _transfer(groups: list[list[JaxprEqn]]) -> _Transfer:
    equations = [x for group in groups for x in group]
    made = dict.fromkeys(x for equation in equations for x in equation.outvars)
    return _Transfer(groups, [x for x in _operands(*equations) if x not in made], list(made))


def _inlined(call: JaxprEqn, constants: dict[Var, jax.Array]) -> Iterator[JaxprEqn]:
    """Yields the equations of a jitted call with variables of their own, as calls share a jaxpr."""
    program = call.params["jaxpr"]
    jaxpr = jaxpr_of(program)
    names: dict[Any, Any] = dict(zip(jaxpr.invars, call.invars, strict=True))

    def renamed(x: Any) -> Any:
        return x if isinstance(x, Literal) else names.setdefault(x, Var(x.aval))

    names |= zip(jaxpr.outvars, call.outvars, strict=True)
    constants |= zip(map(renamed, jaxpr.constvars), constants_of(program), strict=True)
    for x in jaxpr.eqns:
        yield x.replace(invars=list(map(renamed, x.invars)), outvars=list(map(renamed, x.outvars)))


def _ordered(nodes: Sequence[_Node]) -> list[list[JaxprEqn] | _Transfer]:
    """Sorts the nodes, and groups the compute: it ends at a transfer, and before a new wait."""
    parts: list[list[JaxprEqn] | _Transfer] = []
    waited: float = _NONE
    for (_, release), node in sorted(
        zip(_sort_keys(nodes), nodes, strict=True), key=lambda x: x[0]
    ):
        if isinstance(node, _Transfer):
            parts.append(node)
        elif parts and isinstance(parts[-1], list) and release <= waited:
            parts[-1].append(node)
        else:
            parts.append([node])
            waited = max(waited, release)
    return parts


def _sort_keys(nodes: Sequence[_Node]) -> list[tuple[int, float]]:
    """Returns each node's deadline and release, by which they sort into a valid order.

    With the transfers numbered, the deadline is the first that needs the node, and the release the
    last that it needs. A view, or what needs no transfer, goes with its first user, to be fused.
    """
    numbers, releases = [], []
    after: dict[Var, int] = {}  # the last transfer that each value needs
    count = 0
    for node in nodes:
        release = max((after.get(x, _NONE) for x in _operands(node)), default=_NONE)
        after |= dict.fromkeys(node.outvars, count if isinstance(node, _Transfer) else release)
        numbers.append(count)
        releases.append(release)
        count += isinstance(node, _Transfer)

    keys: list[tuple[int, float]] = []
    at_the_end = count, count - 1
    first_use = collections.defaultdict[Var, tuple[int, int]](lambda: at_the_end)
    for node, number, release in reversed(list(zip(nodes, numbers, releases, strict=True))):
        key = min((first_use[x] for x in node.outvars), default=at_the_end)
        if isinstance(node, _Transfer):
            key = number, release
        elif release != _NONE and not _is_view(node):
            key = key[0], release
        for x in _operands(node):
            first_use[x] = min(first_use[x], key)
        keys.append((number, math.inf) if isinstance(node, _Transfer) else key)
    return keys[::-1]


def _operands(*nodes: _Node) -> list[Var]:
    return list(dict.fromkeys(x for y in nodes for x in y.invars if not isinstance(x, Literal)))


def _communicates(equation: JaxprEqn) -> bool:
    """Returns whether an equation is a collective, or has one at any depth."""
    name, params = equation.primitive.name, equation.params
    named_axes = [axis for axis in params.get("axes") or () if isinstance(axis, str)]
    if named_axes or ("axis_name" in params and name != "axis_index"):
        return True
    return any(_communicates(x) for jaxpr in jaxprs_in_params(params) for x in jaxpr.eqns)


def _is_reshape(equation: JaxprEqn) -> bool:
    """Returns whether an equation leaves every value where it is in memory."""
    name = equation.primitive.name
    if name not in (*_RESHAPES, "transpose"):
        return False
    if name == "reshape" and equation.params["dimensions"]:  # which transposes first
        return False
    before, after = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    if name == "transpose":
        moved = [axis for axis in equation.params["permutation"] if before[axis] > 1]
        return moved == sorted(moved)
    return math.prod(before) == math.prod(after)


def _is_view(equation: JaxprEqn) -> bool:
    """Returns whether an equation only reshapes or slices, besides any arithmetic on indices."""
    inner = [x for jaxpr in jaxprs_in_params(equation.params) for x in jaxpr.eqns]
    on_arrays = [x for x in inner if any(map(shape_of, x.outvars))]
    return all(x.primitive.name in _VIEWS for x in on_arrays or [equation])
