"""Reads and runs the parts of a jaxpr, in the same way on every supported version of JAX."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

Program: TypeAlias = Jaxpr | ClosedJaxpr


def jaxpr_of(program: Program) -> Jaxpr:
    return program.jaxpr if isinstance(program, ClosedJaxpr) else program


def constants_of(program: Program) -> Sequence[jax.Array]:
    return program.consts if isinstance(program, ClosedJaxpr) else ()


def shape_of(atom: Var | Literal) -> tuple[int, ...]:
    return tuple(getattr(atom.aval, "shape", ()))  # a token has none


def scan_arity(equation: JaxprEqn) -> tuple[int, int]:
    """Returns how many of a scan's operands are constants, and how many are carried.

    The scanned operands and results are those that have one more axis outside the body.
    """
    body = jaxpr_of(equation.params["jaxpr"])

    def unscanned(outer: Sequence[Var | Literal], inner: Sequence[Var | Literal]) -> int:
        return sum(len(shape_of(x)) == len(shape_of(y)) for x, y in zip(outer, inner, strict=True))

    carried = unscanned(equation.outvars, body.outvars)
    return unscanned(equation.invars, body.invars) - carried, carried


def bind(equation: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    """Applies an equation, unchanged, to new operands."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]
