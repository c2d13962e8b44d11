"""Types of pytrees, and names for their leaves, such as `blocks/7/mlp/out/kernel`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

# Python's types cannot describe a pytree, so these say what one holds.
Tree: TypeAlias = Any
Params: TypeAlias = Tree  # a model's weights, or what has their structure, such as gradients
OptState: TypeAlias = Tree  # an optax transformation's
Function: TypeAlias = Callable[..., Tree]


def path_name(path: jax.tree_util.KeyPath) -> str:
    """Joins a key path with slashes, leaving out the `value` inside a Flax variable."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: Tree, is_leaf: Callable[[Tree], bool] | None = None) -> dict[str, Tree]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def map_named(function: Callable[..., Tree], tree: Tree, *rest: Tree) -> Tree:
    """Maps like `jax.tree.map`, and passes each leaf's name as the first argument."""
    return jax.tree.map_with_path(lambda path, *xs: function(path_name(path), *xs), tree, *rest)


def select(condition: jax.Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def stack_of_one(tree: Tree) -> Tree:
    """Adds a leading axis of size 1, as a device's part of a stack has inside `shard_map`."""
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)


def unstacked(tree: Tree) -> Tree:
    """Drops each leaf's leading axis of size 1, which undoes `stack_of_one`."""
    return jax.tree.map(lambda x: x[0], tree)
