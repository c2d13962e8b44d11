"""Traces a call of anyone's function to a jaxpr of its weights, with NNX's mutable state."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr

from sunformer.errors import UserError
from sunformer.trees import Function, Tree, path_name

ONLY_WEIGHT = "weights"  # the name of a first argument that is itself an array


class Traced(NamedTuple):
    """A call as a program. All that is not among its `arguments` is a constant in it."""

    program: ClosedJaxpr
    arguments: list[jax.Array]
    names: list[str | None]  # of those that are weights
    finish: Callable[[Sequence[jax.Array]], Tree]  # from the program's results to the function's


def is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _is_nnx_object(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A tree without its arrays. It is static under `jit`."""

    structure: Tree
    others: tuple[object, ...]  # its leaves, with None for each array

    def filled(self, arrays: Sequence[jax.Array]) -> Tree:
        given = map(jnp.asarray, arrays)
        leaves = [next(given) if x is None else x for x in self.others]
        return jax.tree.unflatten(self.structure, leaves)


def split_arrays(tree: Tree) -> tuple[list[jax.Array], Skeleton]:
    """Returns a tree's arrays, and all the rest of it."""
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if is_array(x) else x for x in leaves)
    return list(filter(is_array, leaves)), Skeleton(structure, others)


def trace(function: Function, args: Sequence[Tree], kwargs: Mapping[str, Tree]) -> Traced:
    """Traces `function(*args, **kwargs)`, whose first argument is the weights.

    Strings, flags and the like pass through unchanged, both ways. What the function changes in an
    NNX variable, such as a random stream's count, `finish` changes in the caller's.
    """
    given = (*args, dict(kwargs))
    keyed, structure = jax.tree.flatten_with_path(given, _is_nnx_object)
    leaves = [leaf for _, leaf in keyed]
    objects = {index: x for index, x in enumerate(leaves) if _is_nnx_object(x)}
    graph, state = nnx.split(objects)
    is_weight = [path[0] == jax.tree_util.SequenceKey(0) for path, _ in keyed]
    arrays = {index: x for index, x in enumerate(leaves) if is_weight[index] and is_array(x)}
    inputs, of_inputs = split_arrays((arrays, state))
    of_outputs: list[Skeleton] = []

    def pure(*traced: jax.Array) -> list[jax.Array]:
        arrays, state = of_inputs.filled(traced)
        copies = nnx.merge(graph, state, copy=True)
        before = dict(nnx.to_flat_state(state))
        replaced = arrays | copies
        rebuilt = jax.tree.unflatten(structure, [replaced.get(n, x) for n, x in enumerate(leaves)])
        touched = {keyed[n][0][0].idx for n in replaced}  # the others keep the order of their keys
        *args, kwargs = (rebuilt[n] if n in touched else x for n, x in enumerate(given))
        result = function(*args, **kwargs)
        _refuse_hidden_arrays(result)
        after = nnx.to_flat_state(nnx.state(copies))
        changed = {path: x for path, x in after if not _is_unchanged(before.get(path), x)}
        outputs, skeleton = split_arrays((result, nnx.from_flat_state(changed)))
        of_outputs.append(skeleton)
        return outputs

    def finish(outputs: Sequence[jax.Array]) -> Tree:
        result, changed = of_outputs[0].filled(outputs)
        nnx.update(objects, changed)
        return result

    def name(path: jax.tree_util.KeyPath) -> str | None:
        index = path[1].key  # type: ignore[union-attr]
        if not is_weight[index]:
            return None
        return path_name((*keyed[index][0][1:], *path[2:])) or ONLY_WEIGHT

    names = [name(path) for path, x in jax.tree.leaves_with_path((arrays, state)) if is_array(x)]
    return Traced(jax.make_jaxpr(pure)(*inputs), inputs, names, finish)


def _refuse_hidden_arrays(result: Tree) -> None:
    for leaf in (x for x in jax.tree.leaves(result) if not is_array(x)):
        if any(isinstance(x, jax.core.Tracer) for x in getattr(leaf, "__dict__", {}).values()):
            raise UserError(
                f"the function returns arrays in a {type(leaf).__name__}, which is no pytree; "
                "use a NamedTuple or jax.tree_util.register_dataclass"
            )


def _is_unchanged(before: Tree, after: Tree) -> bool:
    old, new = jax.tree.leaves(before), jax.tree.leaves(after)
    return len(old) == len(new) and all(x is y for x, y in zip(old, new, strict=True))
