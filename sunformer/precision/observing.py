"""Turns a function that `accelerate` takes into a loss whose matmuls report to observers."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sunformer.precision.accelerate import Call, formats_by, unaccelerated
from sunformer.precision.observers import Observers
from sunformer.precision.policy import Policy
from sunformer.precision.tracing import ONLY_WEIGHT
from sunformer.trees import Function, Params, Tree, by_name


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Arguments:
    """A call's arguments as `jit` can take them: what is no array is static."""

    arrays: list[jax.Array | None]
    others: tuple[object, ...] = dataclasses.field(metadata={"static": True})
    structure: Tree = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, arguments: Tree) -> "_Arguments":
        leaves, structure = jax.tree.flatten(arguments)
        arrays = [x if _is_array(x) else None for x in leaves]
        return cls(arrays, tuple(None if _is_array(x) else x for x in leaves), structure)

    def rebuilt(self) -> Tree:
        pairs = zip(self.arrays, self.others, strict=True)
        return jax.tree.unflatten(self.structure, [other if x is None else x for x, other in pairs])


def with_observers(
    function: Function, params: Params, batches: Iterable[Tree]
) -> tuple[Callable[..., jax.Array], dict[str, jax.Array], list[Tree], list[str]]:
    """Returns `loss(weights, batch, scales)` in float32, its weights and batches, and its layers.

    The function's first result is the loss. If that is an array, as logits are, it gets a random
    gradient. State in the arguments is left as it was.
    """
    function = unaccelerated(function)
    calls = [_Arguments.of(_arguments(function, batch)) for batch in batches]
    if not calls:
        raise ValueError("batches is empty; calibration needs at least one")
    graph, state = nnx.split([params]) if isinstance(params, nnx.Pytree) else (None, [params])
    structure = jax.tree.structure(state[0])
    named = {name or ONLY_WEIGHT: x for name, x in by_name(state[0]).items()}
    arrays = {name: jnp.asarray(x) for name, x in named.items() if _is_array(x)}

    def call(weights: dict[str, jax.Array], arguments: _Arguments) -> Call:
        tree = jax.tree.unflatten(structure, [weights.get(k, x) for k, x in named.items()])
        tree = tree if graph is None else nnx.merge(graph, {0: tree})[0]
        return Call(formats_by(Policy()), function, tree, arguments.rebuilt())

    def loss(weights: dict[str, jax.Array], arguments: _Arguments, scales: Observers) -> jax.Array:
        result = jax.tree.leaves(call(weights, arguments).run(scales))[0].astype(jnp.float32)
        if not result.ndim:
            return result
        return (result * jax.random.normal(jax.random.key(0), result.shape)).mean()

    first = call(arrays, calls[0])
    first.check(Policy())
    return loss, arrays, calls, first.layers


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _arguments(function: Function, batch: Tree) -> tuple[Tree, ...]:
    """Returns a tuple as so many arguments if the function takes them, or the batch as one."""
    if type(batch) is not tuple:
        return (batch,)
    try:
        inspect.signature(function).bind(None, *batch)
    except TypeError:
        return (batch,)
    return batch
