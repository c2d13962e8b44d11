"""Turns a function that `accelerate` takes into a loss whose matmuls report to observers."""

import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sunformer.precision.accelerate import Call, formats_by, unaccelerated
from sunformer.precision.observers import Observers
from sunformer.precision.policy import Policy
from sunformer.precision.tracing import ONLY_WEIGHT
from sunformer.trees import Function, Params, Tree, by_name


def with_observers(
    function: Function, params: Params, batches: Sequence[Tree]
) -> tuple[Callable[..., jax.Array], dict[str, jax.Array], list[str]]:
    """Returns `loss(weights, batch, scales)` in float32, its weights by name, and its layers.

    The function's first result is the loss. If that is an array, as logits are, it gets a random
    gradient. State in `params` is left as it was.
    """
    if not batches:
        raise ValueError("batches is empty; calibration needs at least one")
    function = unaccelerated(function)
    graph, state = nnx.split([params]) if isinstance(params, nnx.Pytree) else (None, [params])
    structure = jax.tree.structure(state[0])
    named = {name or ONLY_WEIGHT: x for name, x in by_name(state[0]).items()}
    arrays = {k: jnp.asarray(x) for k, x in named.items() if isinstance(x, jax.Array | np.ndarray)}

    def call(weights: dict[str, jax.Array], batch: Tree) -> Call:
        tree = jax.tree.unflatten(structure, [weights.get(k, x) for k, x in named.items()])
        tree = tree if graph is None else nnx.merge(graph, {0: tree})[0]
        return Call(formats_by(Policy()), function, tree, _arguments(function, batch))

    def loss(weights: dict[str, jax.Array], batch: Tree, scales: Observers) -> jax.Array:
        result = jax.tree.leaves(call(weights, batch).run(scales))[0].astype(jnp.float32)
        if not result.ndim:
            return result
        return (result * jax.random.normal(jax.random.key(0), result.shape)).mean()

    first = call(arrays, batches[0])
    first.check(Policy())
    return loss, arrays, first.layers


def _arguments(function: Function, batch: Tree) -> tuple[Tree, ...]:
    """Returns a batch as one argument, or as several if the function needs more than one."""
    try:
        inspect.signature(function).bind(None, batch)
    except TypeError:
        return tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    return (batch,)
