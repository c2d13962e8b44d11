"""Gradient checkpointing and ordering, in forms that JAX 0.10 does not optimise away on a CPU."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import zero_from_primal

from sunformer.ops import native
from sunformer.ops.derivatives import differentiable, like
from sunformer.ops.dispatch import NATIVE, XLA, Backend, Kernels, choose
from sunformer.ops.sharding import as_rows, is_on_one_device, vary_like
from sunformer.trees import Function, Tree

_Static = tuple[Function, str, Backend]


def recomputed(
    function: Function, stored: str, backend: Backend, x: jax.Array, *rest: Tree
) -> Tree:
    """Returns `function(x, *rest)`, saving only its arguments for the backward pass (remat).

    x is saved in the dtype `stored`, which must hold it exactly.
    """
    return _recomputed((function, stored, backend), x, *rest)


def _forward(static: _Static, x: jax.Array, *rest: Tree) -> Tree:
    function, dtype, _ = static
    return function(x, *rest), (x.astype(dtype), x[:0], rest)


def _backward(static: _Static, saved: Tree, g: Tree, _: object) -> Tree:
    function, _, backend = static
    x, empty, rest = saved
    x = after(as_rows(x), as_rows(jnp.atleast_1d(jax.tree.leaves(g)[0])), backend).reshape(x.shape)
    out, pull_back = jax.vjp(function, x.astype(empty.dtype), *rest)
    return pull_back(jax.tree.map(lambda y, g: zero_from_primal(y) if g is None else g, out, g))


_recomputed = differentiable(lambda static, *xs: static[0](*xs), _forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def order_with_weights(backend: Backend, x: jax.Array, weights: Tree) -> tuple[jax.Array, Tree]:
    """Returns x and `weights` unchanged, but ordered, for FSDP's gathers and reductions.

    Work on `weights` waits for x, and x's gradient waits for theirs. Without this, the compiler may
    gather every block's weights first, or reduce them all last.
    """
    return x, jax.tree.map(lambda weight: after(weight, x, backend), weights)


def _step_back(backend: Backend, _: None, g: Tree) -> tuple[jax.Array, Tree]:
    waiting = functools.partial(after, backend=backend)
    return functools.reduce(waiting, jax.tree.leaves(g[1]), g[0]), g[1]


order_with_weights.defvjp(lambda *arguments: (order_with_weights(*arguments), None), _step_back)


def after(x: jax.Array, earlier: jax.Array, backend: Backend) -> jax.Array:
    """Returns x, in its own buffer, as a value that the compiler cannot have before `earlier`."""
    choice = choose("after", "auto" if backend is not XLA and is_on_one_device() else "xla")
    return like(lambda x, _: x, choice.forward, x, earlier)


def _on_native(*both: jax.Array) -> jax.Array:
    return vary_like(native.call("SunformerPass", [*both], {"x": both[0]}, {0: 0})["x"], both)


XLA.register("after", Kernels(lambda *both: jax.lax.optimization_barrier(both)[0]))
NATIVE.register("after", Kernels(_on_native))
