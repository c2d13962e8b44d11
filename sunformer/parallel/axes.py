"""The mesh's named axes, and the two operations from which layers build tensor parallelism.

Outside a `shard_map` every axis has size 1, so the same layers also run unsharded.
"""

import contextlib

import jax
import jax.numpy as jnp

from sunformer.trees import Tree

CHIP, GROUP, EXPERT, SEQUENCE, TENSOR = "chip", "group", "expert", "sequence", "tensor"
DATA = (CHIP, GROUP)  # the optimizer's ring: chips, and the core groups in each
BATCH = (*DATA, EXPERT)  # a batch's rows are split over these
TOKENS = (*BATCH, SEQUENCE)
ALL = (*TOKENS, TENSOR)  # neighbouring devices differ in the last, which talks most
_WITHIN_GROUPS = jax.make_user_context(False)  # which JAX's caches of traces respect


def within_groups() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `psum` and `all_gather` stay inside a chip, as local steps do."""
    return _WITHIN_GROUPS(True)


def _split(axes: tuple[str, ...]) -> tuple[str, ...]:
    """Returns those of the axes that a collective spans."""
    return tuple(x for x in axes if size(x) > 1 and not (x == CHIP and _WITHIN_GROUPS.value))


def size(axis: str) -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[axis] if axis in mesh.manual_axes else 1


def index(axis: str) -> jax.Array | int:
    return jax.lax.axis_index(axis) if size(axis) > 1 else 0


def psum(x: Tree, axes: tuple[str, ...]) -> Tree:
    """All-reduces x over those of the axes that have several devices."""
    split = _split(axes)
    return jax.lax.psum(x, split) if split else x


def all_gather(x: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Concatenates every device's x along the first dimension, in the order of the axes."""
    split = _split(axes)
    return jax.lax.all_gather(x, split, tiled=True) if split else x


def copy_to_tensor_axis(x: jax.Array) -> jax.Array:
    """Identity forward, all-reduce over the tensor axis backward (Megatron's f).

    Apply it to the input of a column-parallel layer.
    """
    return _copy(x.astype(jnp.float32)) if size(TENSOR) > 1 else x


def reduce_from_tensor_axis(x: jax.Array) -> jax.Array:
    """All-reduce in float32 over the tensor axis forward, identity backward (Megatron's g).

    Apply it to the output of a row-parallel layer.
    """
    return _reduce(x.astype(jnp.float32)) if size(TENSOR) > 1 else x


_copy = jax.custom_vjp(lambda x: x)
_copy.defvjp(lambda x: (x, None), lambda _, g: (jax.lax.psum(g, TENSOR),))
_reduce = jax.custom_vjp(lambda x: jax.lax.psum(x, TENSOR))
_reduce.defvjp(lambda x: (jax.lax.psum(x, TENSOR), None), lambda _, g: (g,))
