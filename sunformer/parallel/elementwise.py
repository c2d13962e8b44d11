"""Finds out whether an optimizer can run on shards, by tracing it. Nothing is computed.

Each parameter is given a size that nothing else has, so that size marks whatever derives from it.
"""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import optax

from sunformer.trees import Tree

_MARK = 1_000_003
# These keep an array's size, and still mix its elements or depend on where each lies.
_POSITIONAL = ("cum", "sort", "rev", "dot_general", "fft", "gather", "scatter", "iota", "random")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        "the inner optimizer must be element-wise, since each device has only a shard, but "
        f"{reason}. To clip by the global norm, use max_grad_norm"
    )


def _marked(params: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(params)
    shapes = ((1,) * (x.ndim - 1) + (_MARK + i,) if x.ndim else () for i, x in enumerate(leaves))
    return jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes])


def state_shapes(inner: optax.GradientTransformation, params: Tree) -> list[tuple[int, ...] | None]:
    """For each leaf of the state: its parameter's shape, or None if every device has all of it."""
    wide = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), params)
    real, marked = (jax.eval_shape(inner.init, tree) for tree in (wide, _marked(params)))
    owners = {
        mark.shape: x.shape
        for mark, x in zip(*map(jax.tree.leaves, (_marked(params), wide)), strict=True)
        if x.ndim
    }
    shapes = [x.shape for x in jax.tree.leaves(marked)]
    if [owners.get(shape, shape) for shape in shapes] != [x.shape for x in jax.tree.leaves(real)]:
        _refuse("its state does not have one entry for each element of a parameter")
    return [owners.get(shape) for shape in shapes]


def require_elementwise(
    inner: optax.GradientTransformationExtraArgs, params: Tree, extra: dict[str, Any]
) -> None:
    """Raises unless each element's update depends on that element alone."""
    state_shapes(inner, params)
    trace = jax.make_jaxpr(lambda x: inner.update(x, inner.init(x), x, **extra))
    for name in _mixing_operations(trace(_marked(params))):
        _refuse(f"it applies {name} across a parameter")


def _mixing_operations(jaxpr: Any) -> Iterator[str]:
    finite = set()  # asking whether all is finite is allowed: the answer is made global
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        values = jax.tree.leaves(list(equation.params.values()))
        if nested := [value for value in values if hasattr(value, "eqns")]:
            for inner in nested:
                yield from _mixing_operations(inner)
            continue
        if name == "is_finite":
            finite.add(id(equation.outvars[0]))
        read, written = (
            {size for v in variables if (size := math.prod(getattr(v.aval, "shape", ()))) >= _MARK}
            for variables in (equation.invars, equation.outvars)
        )
        resizes = read and read != written and id(equation.invars[0]) not in finite
        if resizes or (written and name.startswith(_POSITIONAL)):
            yield name
