"""Finds out whether an optimizer can run on slices, by tracing it. Nothing is computed.

Each parameter is given a size that nothing else has, so that size tags whatever derives from it.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from sunformer.ops.muon import MuonState
from sunformer.precision.master import find_states
from sunformer.precision.scaling import blank_stats
from sunformer.trees import OptState, Params, Tree, by_name

_TAG = 1_000_003
# These keep an array's size, and still mix its elements or depend on where each lies.
_POSITIONAL = ("cum", "sort", "rev", "dot_general", "fft", "gather", "scatter", "iota", "random")


def _tagged(params: Params) -> Params:
    leaves, structure = jax.tree.flatten(params)
    shapes = ((1,) * (x.ndim - 1) + (_TAG + i,) if x.ndim else () for i, x in enumerate(leaves))
    return jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes])


def state_owners(inner: optax.GradientTransformation, params: Params) -> dict[str, str]:
    """Maps each path in an element-wise optimizer's state to the parameter whose shape it has."""
    names = {x.shape: name for name, x in by_name(_tagged(params)).items() if x.ndim}
    state = by_name(jax.eval_shape(inner.init, _tagged(params)))
    return {path: names[x.shape] for path, x in state.items() if x.shape in names}


def trial_update(
    inner: optax.GradientTransformationExtraArgs, state: OptState, params: Params, **extra: Tree
) -> tuple[Params, OptState]:
    """Calls `inner.update` with any extra argument that loss scaling or optax may ask for."""
    stats = blank_stats(state)
    scaling = {} if stats is None else {"stats": stats, "skip": jnp.array(False)}
    return inner.update(params, state, params, value=1.0, **scaling, **extra)


def is_elementwise(
    inner: optax.GradientTransformationExtraArgs, params: Params, slices: Params
) -> bool:
    """Returns whether each element's update depends on it alone, and is the same on slices.

    `params` and `slices` are float32 trees, at the whole shapes and at one device's.
    """
    return not _has_muon(inner, params) and _traces_as_elementwise(inner, params, slices)


def is_sliceable(
    inner: optax.GradientTransformationExtraArgs, params: Params, slices: Params
) -> bool:
    """Returns whether it is element-wise, but for what our Muon hands to `map_matrices`."""
    extra = {"map_matrices": lambda _, matrices: matrices} if _has_muon(inner, params) else {}
    return _traces_as_elementwise(inner, params, slices, **extra)


def _has_muon(inner: optax.GradientTransformation, params: Params) -> bool:
    return bool(find_states(jax.eval_shape(inner.init, params), MuonState))


def _traces_as_elementwise(
    inner: optax.GradientTransformationExtraArgs, params: Params, slices: Params, **extra: Tree
) -> bool:
    trace = jax.make_jaxpr(
        lambda x: trial_update(inner, inner.init(x), x, **extra), return_shape=True
    )
    real, real_results = trace(params)
    try:
        (tagged, tagged_results), (sliced, _) = trace(_tagged(params)), trace(slices)
    except (TypeError, ValueError):  # it needs the real shapes
        return False
    shapes = {
        tag.shape: x.shape
        for tag, x in zip(jax.tree.leaves(_tagged(params)), jax.tree.leaves(params), strict=True)
    }
    return (
        [shapes.get(x.shape, x.shape) for x in jax.tree.leaves(tagged_results)]
        == [x.shape for x in jax.tree.leaves(real_results)]
        and not _mixes_elements(tagged.jaxpr)
        and _constants(sliced) == _constants(real)
    )


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for nested in core.jaxprs_in_params(equation.params):
            yield from _equations(nested)


def _constants(traced: core.ClosedJaxpr) -> list[bytes]:
    """Returns a trace's literals, which reveal a rate or a mask that depends on a shape."""
    operands = (x for equation in _equations(traced.jaxpr) for x in equation.invars)
    return [np.asarray(x.val).tobytes() for x in operands if isinstance(x, core.Literal)]


def _mixes_elements(jaxpr: core.Jaxpr) -> bool:
    finite = set()  # asking whether all is finite is allowed: the answer is made global
    for equation in _equations(jaxpr):
        name = equation.primitive.name
        if list(core.jaxprs_in_params(equation.params)):
            continue
        if name == "is_finite":
            finite.add(id(equation.outvars[0]))
        read, written = (
            {size for v in variables if (size := math.prod(getattr(v.aval, "shape", ()))) >= _TAG}
            for variables in (equation.invars, equation.outvars)
        )
        resizes = read and read != written and id(equation.invars[0]) not in finite
        if resizes or (written and name.startswith(_POSITIONAL)):
            return True
    return False
