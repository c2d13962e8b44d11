"""Follows the weights through a jaxpr, to find each matmul that has one as an operand.

A value counts as a weight if it is a leaf of the weights, or such a leaf cast, sliced, reshaped, or
combined entry by entry with what depends on no data, as in weight normalisation or a merged LoRA.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from sunformer.ops.dtypes import STORAGE
from sunformer.precision.jaxpr_parts import Program, jaxpr_of, scan_arity, shape_of
from sunformer.precision.lowering import MATMULS, convolution_refusal
from sunformer.trees import Tree

# An equation's index, after the index and the branch of each equation around it.
Location = tuple[int, ...]

# These give their first operand's entries again, all or some.
_VIEWS = {
    *("convert_element_type", "reduce_precision", "copy", "copy_p", "stop_gradient", "name"),
    *("transpose", "reshape", "squeeze", "broadcast_in_dim", "rev", "pad"),
    *("pvary", "pcast", "sharding_constraint", "reshard", "device_put", "all_gather"),
}
_SLICES = {"slice", "dynamic_slice", "split", "unstack"}
_JOINS = {"concatenate", "stack"}
_ENTRY_BY_ENTRY = {"add", "add_any", "sub", "mul", "div", "neg", "select_n", "max", "min", "round"}
_ENTRY_BY_ENTRY |= {"clamp", "sign", "tanh", "abs", "exp", "sqrt", "square", "integer_pow"}
_MASKS = {"mul", "div", "select_n"}  # which may also read a constant, such as a pruning mask
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "shard_map": "jaxpr"}
_CALLS |= dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
_OTHER_MATMULS = ("ragged_dot", "ragged_dot_general", "scaled_dot")
ALREADY_OURS = "it is accelerated already, or in one of sunformer's ops, and keeps those formats"
_OUR_OPS = "sunformer_"  # begins the names of our ops' jitted functions and primitives


class Origin(NamedTuple):
    """Where a value comes from."""

    weight: str | None = None  # the name of the weight that it is
    is_static: bool = False  # it depends on weights and literals alone
    is_constant: bool = False  # it depends on no argument, though perhaps on what is closed over
    joined: tuple[str, ...] = ()  # the further weights that it is made of
    is_transposed: bool = False  # from how the weight is stored
    after: frozenset[Location] = frozenset()  # the last matmuls on its paths from the inputs


DATA = Origin()
_LITERAL, _CLOSED_OVER = Origin(is_static=True, is_constant=True), Origin(is_constant=True)


class Matmul(NamedTuple):
    """A matmul by a weight."""

    weight: str
    operand: int  # which of the two is the weight
    is_transposed: bool
    shapes: str
    joined: tuple[str, ...] = ()  # the further weights in that operand
    is_head: bool = False  # it gives logits, or what may be logits
    sizes: tuple[int, int, int] | None = None  # a `dot_general`'s rows, inputs and outputs


class Skipped(NamedTuple):
    """A matmul that is left as it is."""

    weight: str | None
    shapes: str
    reason: str


@dataclasses.dataclass
class WeightFlow:
    """What `follow` finds."""

    matmuls: dict[Location, Matmul] = dataclasses.field(default_factory=dict)
    skipped: dict[Location, Skipped] = dataclasses.field(default_factory=dict)
    inputs: dict[Location, tuple[Origin, ...]] = dataclasses.field(default_factory=dict)  # of calls
    outputs: tuple[Origin, ...] = ()


def follow(program: Program, inputs: Sequence[Origin], *, has_heads: bool = False) -> WeightFlow:
    """Finds the matmuls of a program whose arguments have those origins.

    A head is a matmul whose result reaches no other, and goes to a softmax or leaves as an array.
    """
    walk = _Walk()
    flow = walk.flow
    flow.outputs = tuple(walk.program(program, inputs, ()))
    if not has_heads:
        return flow
    for origin, atom in zip(flow.outputs, jaxpr_of(program).outvars, strict=True):
        if shape_of(atom):
            walk.may_be_logits |= origin.after
    for location in (walk.may_be_logits - walk.inner) & flow.matmuls.keys():
        flow.matmuls[location] = flow.matmuls[location]._replace(is_head=True)
    return flow


class _Walk:
    """One pass over a program, and over the programs inside its equations."""

    def __init__(self) -> None:
        self.flow = WeightFlow()
        self.inner = set[Location]()  # matmuls whose results reach another
        self.may_be_logits = set[Location]()

    def program(self, program: Program, inputs: Sequence[Origin], at: Location) -> list[Origin]:
        """Returns the origins of a program's results."""
        jaxpr = jaxpr_of(program)
        origins = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Tree) -> Origin:
            return _LITERAL if isinstance(atom, Literal) else origins.get(atom, _CLOSED_OVER)

        for index, equation in enumerate(jaxpr.eqns):
            results = self._equation(equation, list(map(read, equation.invars)), (*at, index))
            origins.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: JaxprEqn, operands: list[Origin], at: Location) -> list[Origin]:
        name, params = equation.primitive.name, equation.params
        our_op = _our_op(equation)
        if name in _CALLS and not our_op:
            self.flow.inputs[at] = tuple(operands)
            return self.program(params[_CALLS[name]], operands, (*at, 0))
        if name == "scan":
            return self._scan(equation, operands, at)
        if name == "while":
            return self._while(equation, operands, at)
        if name == "cond" and "branches_platforms" not in params:
            branches = enumerate(params["branches"])
            results = [self.program(x, operands[1:], (*at, n)) for n, x in branches]
            return [functools.reduce(_either, each) for each in zip(*results, strict=True)]
        if name in MATMULS:
            return [self._matmul(equation, operands, at)]

        result = _computed_from(operands)
        weight = next((x.weight for x in operands if x.weight), None)
        if name == "exp":
            self.may_be_logits |= result.after
        if our_op in ("linear", "rows", "loss"):
            self.inner |= result.after
        if weight and (name in _OTHER_MATMULS or _holds_matmul(equation)):
            reason = f"it is inside {name}, which cannot be rewritten"
            if our_op:
                reason = ALREADY_OURS
            self.flow.skipped[at] = Skipped(weight, "", reason)
        if source := _same_weight(equation, operands):
            flips = name == "transpose" and tuple(params["permutation"]) == (1, 0)
            is_transposed = source.is_transposed != flips
            parts = operands if name in _JOINS else [source]
            first, *joined = dict.fromkeys(k for x in parts for k in (x.weight, *x.joined) if k)
            result = result._replace(
                weight=first, joined=tuple(joined), is_transposed=is_transposed
            )
        no_gradient = result._replace(after=frozenset())  # such as a token that is fed back
        return [result if _is_float(x) else no_gradient for x in equation.outvars]

    def _matmul(self, equation: JaxprEqn, operands: list[Origin], at: Location) -> Origin:
        shapes = " by ".join(str(shape_of(x)) for x in equation.invars)
        weight = operands[1].weight or operands[0].weight
        result = _computed_from(operands)
        self.flow.matmuls.pop(at, None)  # a loop's body is walked more than once
        self.flow.skipped.pop(at, None)
        reason = _reason_to_skip(equation, operands)
        if reason or not weight:
            self.flow.skipped[at] = Skipped(weight, shapes, reason or "neither operand is a weight")
            return result
        side = int(operands[1].weight is not None)
        source = operands[side]
        self.flow.matmuls[at] = Matmul(
            weight, side, source.is_transposed, shapes, source.joined, sizes=_sizes(equation, side)
        )
        self.inner |= result.after
        return result._replace(after=frozenset([at]))

    def _scan(self, equation: JaxprEqn, operands: list[Origin], at: Location) -> list[Origin]:
        constants, carried = scan_arity(equation)
        before, carry = operands[:constants], operands[constants : constants + carried]
        return self._loop(
            equation.params["jaxpr"], before, carry, operands[constants + carried :], at
        )

    def _while(self, equation: JaxprEqn, operands: list[Origin], at: Location) -> list[Origin]:
        params = equation.params
        first, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = self._loop(params["body_jaxpr"], operands[first:end], operands[end:], [], at)
        self.program(params["cond_jaxpr"], [*operands[:first], *carry], (*at, 1))
        return carry

    def _loop(
        self,
        body: Program,
        constants: list[Origin],
        carry: list[Origin],
        slices: list[Origin],
        at: Location,
    ) -> list[Origin]:
        """Walks a loop's body until the origins of its carry hold for every turn."""
        while True:
            results = self.program(body, [*constants, *carry, *slices], (*at, 0))
            merged = list(map(_either, carry, results))
            if merged == carry:
                return [*carry, *results[len(carry) :]]
            carry = merged


def _our_op(equation: JaxprEqn) -> str | None:
    """Returns which of sunformer's ops an equation calls, if it calls one."""
    name = equation.params["name"] if equation.primitive.name == "jit" else equation.primitive.name
    return name.removeprefix(_OUR_OPS) if name.startswith(_OUR_OPS) else None


def _computed_from(operands: Sequence[Origin]) -> Origin:
    after = frozenset[Location]().union(*(x.after for x in operands))
    is_static, is_constant = (
        all(x.is_static for x in operands),
        all(x.is_constant for x in operands),
    )
    return Origin(is_static=is_static, is_constant=is_constant, after=after)


def _either(one: Origin, other: Origin) -> Origin:
    """Returns the origin of a value that may be either of two."""
    result = _computed_from([one, other])
    if one.weight != other.weight:
        return result
    return result._replace(weight=one.weight, joined=one.joined, is_transposed=one.is_transposed)


def _is_float(atom: Tree) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)


def _is_matrix(shape: tuple[int, ...]) -> bool:
    return sum(size != 1 for size in shape) >= 2


def _same_weight(equation: JaxprEqn, operands: list[Origin]) -> Origin | None:
    """Returns the operand whose weight the equation's results still are, if there is one."""
    if not any(x.weight for x in operands):
        return None
    name = equation.primitive.name
    shape, first = shape_of(equation.outvars[0]), shape_of(equation.invars[0])
    source = operands[0] if operands[0].weight else None
    if name == "broadcast_in_dim" and not _is_matrix(first) and math.prod(shape) > math.prod(first):
        return None  # a bias or a gain
    if name in _VIEWS:
        return source
    if name in _SLICES:  # one row of a table is an embedding
        return source if _is_matrix(shape) or shape[-2:] == first[-2:] else None
    if name in _JOINS:
        return source if all(x.weight for x in operands) else None
    if name == "select_n" and all(x.weight == operands[1].weight for x in operands[1:]):
        return operands[1] if operands[1].weight else None
    if name not in _ENTRY_BY_ENTRY:
        return None
    pairs = list(zip(operands, map(shape_of, equation.invars), strict=True))
    is_mask = name in _MASKS
    if all(x.is_static or (is_mask and x.is_constant) or math.prod(own) == 1 for x, own in pairs):
        return next((x for x, own in pairs if x.weight and own == shape), None)
    return None


def _sizes(equation: JaxprEqn, side: int) -> tuple[int, int, int] | None:
    """Returns the rows, inputs and outputs of a `dot_general` by the weight `side`, as a layer."""
    if equation.primitive.name != "dot_general":
        return None
    weight, x = shape_of(equation.invars[side]), shape_of(equation.invars[1 - side])
    numbers = equation.params["dimension_numbers"]
    inputs, stack = (math.prod(weight[axis] for axis in axes[side]) for axes in numbers)
    return math.prod(x) // (inputs * stack), inputs, math.prod(weight) // (inputs * stack)


def _reason_to_skip(equation: JaxprEqn, operands: list[Origin]) -> str | None:
    atoms = *equation.invars, *equation.outvars
    if not any(x.weight for x in operands):
        is_derived = any(x.is_static and not x.is_constant for x in operands)
        return "an operand comes from the weights in another way" if is_derived else None
    if all(x.weight for x in operands):
        return "both operands are weights"
    if others := {x.aval.dtype.name for x in atoms} - {*STORAGE}:  # type: ignore[attr-defined]
        return f"it is in {min(others)}"
    sizes = [size for x in atoms for size in shape_of(x)]
    if any(map(jax.export.is_symbolic_dim, sizes)) or 0 in sizes:
        return "a size is symbolic, or 0"
    if equation.primitive.name == "conv_general_dilated":
        return convolution_refusal(equation) if operands[1].weight else "its input is the weight"
    if not equation.params["dimension_numbers"][0][0]:
        return "it sums over no axis"
    return None


def _holds_matmul(equation: JaxprEqn) -> bool:
    def holds(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
        return any(x.primitive.name in MATMULS or _holds_matmul(x) for x in jaxpr_of(jaxpr).eqns)

    if our_op := _our_op(equation):
        return our_op != "attention"
    return any(map(holds, jaxprs_in_params(equation.params)))
