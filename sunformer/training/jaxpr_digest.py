"""Hashes what a traced function computes: its dataflow, its parameters and its constants.

Names, source locations, addresses, the order of independent statements, unused values, debug
prints and `jax.jit` do not count.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from sunformer.parallel.mesh import is_key
from sunformer.precision.jaxpr_parts import constants_of, jaxpr_of
from sunformer.trees import Function, Tree, by_name

_NAMES = ("name", "debug_info", "name_and_src_info")  # parameters that only describe the source
# Calls, each with the parameter that holds its body. Our kernels are partitioned only in a process
# that has several devices.
_INLINED = {"jit": "jaxpr", "custom_partitioning": "call"}
_ADDRESS = re.compile(r"0x[0-9a-f]+| at \S+:\d+")


def jaxpr_digest(function: Function, *arguments: Tree, axes: Mapping[str, int]) -> str:
    """Traces `function` on the shapes of `arguments`, under named `axes` of these sizes."""
    trace = jax.make_jaxpr(function, axis_env=list(axes.items()), return_shape=True)
    jaxpr, results = trace(*arguments)
    return _hash(_value_digest(jaxpr), *by_name(results))


def _hash(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:32]


def _outputs(program: ClosedJaxpr | Jaxpr, inputs: Sequence[str], effects: list[str]) -> list[str]:
    """Gives each output a hash of all that it depends on, from such hashes of the inputs."""
    jaxpr, constants = jaxpr_of(program), constants_of(program)
    known = {x: f"constant {number}" for number, x in enumerate(jaxpr.constvars)}
    known.update(zip(jaxpr.constvars, map(_array_digest, constants), strict=False))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Tree) -> str:
        if isinstance(atom, Literal):
            return _array_digest(np.asarray(atom.val, cast(jax.core.ShapedArray, atom.aval).dtype))
        return known[atom]

    for equation in jaxpr.eqns:
        results = _results(equation, list(map(read, equation.invars)), effects)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _results(equation: JaxprEqn, operands: list[str], effects: list[str]) -> list[str]:
    name = equation.primitive.name
    if name in _INLINED:
        return _outputs(equation.params[_INLINED[name]], operands, effects)
    parameters = {key: x for key, x in equation.params.items() if key not in _NAMES}
    whole = _hash(name, _value_digest(parameters), *operands)
    if equation.effects and not name.startswith("debug"):  # a Pallas kernel has only effects
        effects.append(whole)
    return [f"{whole}/{number}" for number in range(len(equation.outvars))]


def _value_digest(value: object) -> str:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr = jaxpr_of(value)
        inputs = [f"input {number}: {x.aval.str_short()}" for number, x in enumerate(jaxpr.invars)]
        effects: list[str] = []
        outputs = _outputs(value, inputs, effects)
        return _hash(*outputs, *effects)
    if isinstance(value, np.ndarray | jax.Array):
        return _array_digest(value)
    if isinstance(value, Mapping):
        return _hash(*sorted(f"{key}={_value_digest(x)}" for key, x in value.items()))
    if isinstance(value, set | frozenset):
        return _hash(*sorted(map(_value_digest, value)))
    if isinstance(value, tuple | list):
        return _hash(*map(_value_digest, value))
    if callable(value) and not isinstance(value, type):  # a derivative's rule, or a host callback
        return "function"
    return _ADDRESS.sub("", repr(value))


def _array_digest(x: Tree) -> str:
    array = np.asarray(jax.random.key_data(x) if isinstance(x, jax.Array) and is_key(x) else x)
    contents = hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()
    return _hash(array.dtype.name, str(array.shape), contents)
