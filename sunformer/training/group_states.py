"""Reads the states of the groups that take local steps, with little traffic between them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from sunformer.parallel import axes
from sunformer.parallel.axes import ALL, CHIP
from sunformer.parallel.mesh import is_key, to_host
from sunformer.trees import Tree


def of_own_group(mesh: Mesh, stacked: Tree) -> Tree:
    """Returns the entries of this process's group, on the host. Nothing leaves the group."""
    return _fetch(mesh, stacked, None)


def of_each_group(mesh: Mesh, stacked: Tree) -> list[Tree]:
    """Returns each group's entries on the host of rank 0, which alone is sent them.

    Every process must call this. The others get arrays of the same shapes.
    """
    ranks = np.vectorize(lambda device: device.process_index)(mesh.devices)
    target = int(np.argwhere(ranks == 0)[0][0])
    return [_fetch(mesh, stacked, (source, target)) for source in range(mesh.shape[CHIP])]


def _fetch(mesh: Mesh, stacked: Tree, route: tuple[int, int] | None) -> Tree:
    def restore(like: jax.Array, x: jax.Array) -> Tree:
        own = to_host(x.addressable_data(0))
        return (
            jax.random.wrap_key_data(own, impl=jax.random.key_impl(like)) if is_key(like) else own
        )

    plain = jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, stacked)
    return jax.tree.map(restore, stacked, _gatherer(mesh, route)(plain))


@functools.cache
def _gatherer(mesh: Mesh, route: tuple[int, int] | None) -> jax.stages.Wrapped:
    """Returns a jitted all-gather inside each group, after sending from one group to another."""

    def gather(x: jax.Array) -> jax.Array:
        if route and route[0] != route[1] and x.size:
            x = jax.lax.ppermute(x, CHIP, [route])
        return axes.all_gather(jnp.asarray(x), ALL[1:])

    tree_gather = functools.partial(jax.tree.map, gather)
    return jax.jit(
        jax.shard_map(tree_gather, mesh=mesh, in_specs=P(ALL), out_specs=P(), check_vma=False)
    )
