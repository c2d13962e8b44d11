"""The mesh's named axes, and the two operations from which layers build tensor parallelism.

Outside a `shard_map` every axis has size 1, so the same layers also run unsharded.
"""

import jax
import jax.numpy as jnp

from sunformer.trees import Tree

CHIP, GROUP, EXPERT, SEQUENCE, TENSOR = "chip", "group", "expert", "sequence", "tensor"
DATA = (CHIP, GROUP)  # the optimizer's ring: chips, and the core groups in each
BATCH = (*DATA, EXPERT)  # a batch's rows are split over these
TOKENS = (*BATCH, SEQUENCE)
ALL = (*TOKENS, TENSOR)  # neighbouring devices differ in the last, which talks most


def size(axis: str) -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[axis] if axis in mesh.manual_axes else 1


def index(axis: str) -> jax.Array | int:
    return jax.lax.axis_index(axis) if size(axis) > 1 else 0


def psum(x: Tree, axes: tuple[str, ...]) -> Tree:
    """`psum`, for values that need no gradient."""
    wide = tuple(axis for axis in axes if size(axis) > 1)
    return jax.lax.psum(x, wide) if wide else x


def copy_to_tensor_axis(x: jax.Array) -> jax.Array:
    """Marks a value that the tensor axis' devices all have, and each uses for its own part."""
    return _shared(x.astype(jnp.float32)) if size(TENSOR) > 1 else x


def reduce_from_tensor_axis(x: jax.Array) -> jax.Array:
    """The float32 sum of those devices' parts, which they then all go on with alike."""
    return _joined(x.astype(jnp.float32)) if size(TENSOR) > 1 else x


_shared = jax.custom_vjp(lambda x: x)
_shared.defvjp(lambda x: (x, None), lambda _, g: (jax.lax.psum(g, TENSOR),))
_joined = jax.custom_vjp(lambda x: jax.lax.psum(x, TENSOR))
_joined.defvjp(lambda x: (jax.lax.psum(x, TENSOR), None), lambda _, g: (g,))
