"""Per-layer loss scaling: the marker around a branch, and a `value_and_grad` for the scales.

Markers change nothing in the forward pass. In the backward pass a gradient is scaled as it enters
a branch at its output, and unscaled as it leaves for the branch's inputs and parameters.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from jax.custom_derivatives import SymbolicZero

from sunformer.ops.amax import amax
from sunformer.ops.dtypes import downcast
from sunformer.ops.sharding import vary_like
from sunformer.precision.master import upcast
from sunformer.precision.observers import (
    GLOBAL,
    MARKER_BINS,
    RangeObserver,
    Scale,
    Slot,
    call_with_observers,
    count,
    flush_counts,
    range_counts,
)
from sunformer.trees import Params, Tree

# A marker cannot see the formats inside its branch, so it measures headroom against this one.
_ASSUMED = jnp.float16
_Args = ParamSpec("_Args")
_Residuals = tuple[jax.Array, jax.Array | None, jax.Array, jax.Array]  # for the backward pass
_Results = tuple[Tree, Params, jax.Array]  # the value, the gradients and the statistics
_Marked = tuple[Params, dict[str, Scale]]


@jax.custom_vjp
def _scale_gradient(scale: Scale, output: jax.Array, inputs_finite: jax.Array) -> jax.Array:
    return output.astype(jnp.float32)


def _scale_forward(
    scale: Scale, output: jax.Array, finite: jax.Array
) -> tuple[jax.Array, _Residuals]:
    at_fault = finite & ~jnp.isfinite(amax(output))
    like = jnp.zeros(0, output.dtype)  # carries the dtype
    return output.astype(jnp.float32), (scale.value, scale.usage, at_fault, like)


def _scale_backward(residuals: _Residuals, g: jax.Array) -> tuple[Scale, jax.Array, None]:
    value, usage, at_fault, like = residuals
    peak, scaled = amax(g), g * value
    counts = range_counts(peak * value, _ASSUMED, MARKER_BINS).at[Slot.OVERFLOW].set(0)
    counts += count(Slot.INHERITED, ~jnp.isfinite(peak)) + count(Slot.FORWARD, at_fault)
    if like.dtype == jnp.float16:
        counts += flush_counts(scaled, like.dtype)
    return Scale(counts, optax.tree.zeros_like(usage)), downcast(scaled, like.dtype.name), None


_scale_gradient.defvjp(_scale_forward, _scale_backward)


@jax.custom_vjp
def _unscale_gradients(scale: Scale, inputs: list[jax.Array]) -> list[jax.Array]:
    # The identity, but under `vmap` over scales each use of a shared input must stay apart.
    return [jax.lax.select(scale.value > 0, x, x) for x in inputs]


def _unscale_backward(value: jax.Array, grads: list[jax.Array]) -> tuple[Scale, list[jax.Array]]:
    peak = amax(*grads)
    counts = range_counts(peak, _ASSUMED, MARKER_BINS).at[Slot.OVERFLOW].set(~jnp.isfinite(peak))
    # An overflow is reported and cleared, so that the branches below can still be measured.
    cleared = (jnp.where(jnp.isfinite(g), g.astype(jnp.float32) * (1 / value), 0) for g in grads)
    return Scale(counts), [x.astype(g.dtype) for x, g in zip(cleared, grads, strict=True)]


_unscale_gradients.defvjp(
    lambda scale, inputs: (_unscale_gradients(scale, inputs), scale.value), _unscale_backward
)


def _is_observer(x: object) -> bool:
    return isinstance(x, Scale | RangeObserver)


def _is_float(x: object) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)


def _enter(scale: Scale, tree: Tree) -> Tree:
    """Marks a tree's floating-point leaves, so that their gradients are unscaled."""
    leaves, structure = jax.tree.flatten(tree, _is_observer)
    floats = [x for x in leaves if _is_float(x)]
    arguments = Scale(scale.slots), floats
    marked = iter(_unscale_gradients(*vary_like(arguments, arguments)))
    return jax.tree.unflatten(structure, [next(marked) if _is_float(x) else x for x in leaves])


def _call_entered(function: Callable[..., Tree], scale: Scale, args: Tree, kwargs: Tree) -> Tree:
    """Calls `function` with the marker on everything that it could be differentiated by."""
    if isinstance(function, nnx.Module):
        graph, params, *rest = nnx.split(function, nnx.Param, ...)
        params, args, kwargs = _enter(scale, (params, args, kwargs))
        return nnx.merge(graph, params, *rest)(*args, **kwargs)

    if isinstance(function, linen.Module):
        args, kwargs = _enter(scale, (args, kwargs))
        enter = functools.partial(_enter, scale)
        call = linen.map_variables(lambda module: module(*args, **kwargs), "params", enter)
        return call(function)

    converted, used = jax.closure_convert(lambda: function(*args, **kwargs))
    given = jax.tree.leaves((scale, args, kwargs), _is_observer)
    observers = jax.tree.leaves([x for x in given if _is_observer(x)])
    inputs = [None if any(x is observer for observer in observers) else x for x in used]
    marked = _enter(scale, inputs)
    return converted(*(x if new is None else new for x, new in zip(used, marked, strict=True)))


def branch(function: Callable[_Args, Tree], scale: Scale | None) -> Callable[_Args, Tree]:
    """Wraps `function` so that its backward pass is scaled: `x + branch(mlp, scale)(x)`.

    Gradients of its arguments and parameters come out unscaled, and results come out as float32.
    Give it float32 inputs, since a narrow input's gradient would lose what scaling saved.

    Args:
      function: an NNX module, a bound Linen module, or a pure function, which may close over its
        parameters.
      scale: an entry of the `scales` that `sunformer.value_and_grad` passes. None marks nothing.
    """
    if scale is None or (isinstance(function, linen.Module) and function.is_initializing()):
        return function
    if not isinstance(scale, Scale):
        raise TypeError(f"scale must be an entry of value_and_grad's scales, got {type(scale)}")
    if scale.slots.ndim != 1:
        raise ValueError(f"got a stack of {len(scale.slots)} scales; index it, or scan over it")

    def marked(*args: _Args.args, **kwargs: _Args.kwargs) -> Tree:
        first = (x for x in jax.tree.leaves(args[:1], _is_observer) if _is_float(x))
        finite = jnp.isfinite(amax(*first))

        def leave(y: jax.Array) -> jax.Array:
            return _scale_gradient(*vary_like((scale, y, finite), (y, finite)))

        results = _call_entered(function, scale, args, kwargs)
        return jax.tree.map(lambda y: leave(y) if _is_float(y) else y, results)

    return marked


@dataclasses.dataclass(frozen=True)
class Layout:
    """The rows of the scales' array: the global one, then each branch or stack of branches."""

    mode: str
    branches: tuple[tuple[str, int | None], ...]

    def rows(self) -> Iterator[tuple[str, int | slice]]:
        start = 0
        for name, size in ((GLOBAL, None), *self.branches):
            yield name, start if size is None else slice(start, start + size)
            start += size or 1

    def names(self) -> list[str]:
        stacks = (
            [n] if size is None else [f"{n}/{i}" for i in range(size)] for n, size in self.branches
        )
        return [GLOBAL, *(name for stack in stacks for name in stack)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scales:
    """Every scale of a step, for `value_and_grad`."""

    slots: jax.Array
    layout: Layout = dataclasses.field(metadata={"static": True})


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _require_use(layout: Layout, params: Params, scales: dict[str, Scale]) -> _Marked:
    """Returns its arguments. The backward pass raises if a declared branch has no marker."""
    return params, scales


def _check_use(layout: Layout, _: None, cotangents: _Marked) -> _Marked:
    unused = [n for n, _ in layout.branches if isinstance(cotangents[1][n].usage, SymbolicZero)]
    if unused:
        raise ValueError(
            f"per-layer scaling needs markers, and the model has none for {', '.join(unused)}; "
            "wrap each in sunformer.branch(module, scales[name]), or use mode='global'"
        )
    return cotangents


_require_use.defvjp(
    lambda _, *primals: (jax.custom_derivatives.custom_vjp_primal_tree_values(primals), None),
    _check_use,
    symbolic_zeros=True,
)


def value_and_grad(
    loss_fn: Callable[..., Tree], *, has_aux: bool = False
) -> Callable[..., _Results]:
    """Differentiates `loss_fn` under loss scaling, as `jax.value_and_grad` does without it.

    The function returned takes `(params, scales, *args)`, with `scales = optimizer.scales(state)`
    from `with_loss_scaling`, and returns `(value, grads, stats)`. It calls `loss_fn(params, *args)`
    on a float32 view of the weights. If the optimizer declared branches, one more argument follows,
    under any name: a dict of each branch's scale. A function with the keyword `scales` gets it so.

    `grads` are float32 and unscaled. `stats` is an array of counts for `optimizer.update`. Sum or
    average it over micro-batches and devices along with the gradients.
    """

    def run(params: Params, scales: Scales, *args: Tree, **kwargs: Tree) -> _Results:
        if not isinstance(scales, Scales):
            raise TypeError(
                f"the second argument must be optimizer.scales(state), got {type(scales)}"
            )
        layout = scales.layout

        def marked(params: Params, slots: jax.Array) -> tuple[jax.Array, Tree]:
            named = {name: Scale(slots[row], slots[row, 0]) for name, row in layout.rows()}
            if layout.mode == "layer":
                params, named = _require_use(layout, params, named)
            if layout.mode == "global":
                params = _enter(named[GLOBAL], params)
            if layout.branches:
                value = call_with_observers(loss_fn, named, params, *args, **kwargs)
            else:
                value = loss_fn(params, *args, **kwargs)
            loss = (value[0] if has_aux else value).astype(jnp.float32)
            if layout.mode == "global":
                loss = _scale_loss(loss, vary_like(named[GLOBAL].value, loss))
            return loss, value

        differentiate = jax.value_and_grad(marked, (0, 1), has_aux=True)
        (loss, value), (grads, stats) = differentiate(upcast(params), scales.slots)
        return value, grads, stats.at[0, Slot.FORWARD].add(~jnp.isfinite(loss))

    return run


@jax.custom_vjp
def _scale_loss(loss: jax.Array, value: jax.Array) -> jax.Array:
    return loss


_scale_loss.defvjp(lambda loss, value: (loss, value), lambda value, g: (g * value, None))
