"""Turns a function that `accelerate` takes into a loss whose matmuls report to observers."""

import inspect
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from flax import nnx

from sunformer.precision.accelerate import Call, formats_by, unaccelerated
from sunformer.precision.observers import Observers
from sunformer.precision.policy import Policy
from sunformer.precision.tracing import ONLY_WEIGHT, Skeleton, is_array, split_arrays
from sunformer.trees import Function, Params, Tree, by_name

_Arguments = tuple[list[jax.Array], Skeleton]  # of a call, in a form that `jit` takes


def with_observers(
    function: Function, params: Params, batches: Iterable[Tree]
) -> tuple[Callable[..., jax.Array], dict[str, jax.Array], list[Tree], list[str]]:
    """Returns `loss(weights, batch, scales)` in float32, its weights and batches, and its layers.

    The function's first result is the loss. If that is an array, as logits are, it gets a random
    gradient. State in the arguments is left as it was.
    """
    function = unaccelerated(function)
    calls = [split_arrays(_arguments(function, batch)) for batch in batches]
    if not calls:
        raise ValueError("batches is empty; calibration needs at least one")
    graph, state = nnx.split([params]) if isinstance(params, nnx.Pytree) else (None, [params])
    structure = jax.tree.structure(state[0])
    named = {name or ONLY_WEIGHT: x for name, x in by_name(state[0]).items()}
    arrays = {name: jnp.asarray(x) for name, x in named.items() if is_array(x)}

    def call(weights: dict[str, jax.Array], arguments: _Arguments) -> Call:
        tree = jax.tree.unflatten(structure, [weights.get(k, x) for k, x in named.items()])
        tree = tree if graph is None else nnx.merge(graph, {0: tree})[0]
        data, skeleton = arguments
        return Call(formats_by(Policy()), function, tree, skeleton.filled(data))

    def loss(weights: dict[str, jax.Array], arguments: _Arguments, scales: Observers) -> jax.Array:
        result = jax.tree.leaves(call(weights, arguments).run(scales))[0].astype(jnp.float32)
        if not result.ndim:
            return result
        return (result * jax.random.normal(jax.random.key(0), result.shape)).mean()

    first = call(arrays, calls[0])
    first.check(Policy())
    return loss, arrays, calls, first.layers


def _arguments(function: Function, batch: Tree) -> tuple[Tree, ...]:
    """Returns a tuple as so many arguments if the function takes them, or the batch as one."""
    if type(batch) is not tuple:
        return (batch,)
    try:
        inspect.signature(function).bind(None, *batch)
    except TypeError:
        return (batch,)
    return batch
