"""Reads the state of a group that takes local steps, with no traffic to the others."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from sunformer.parallel import axes
from sunformer.parallel.axes import ALL
from sunformer.parallel.mesh import to_host
from sunformer.trees import Params


def of_own_group(mesh: Mesh, stacked: Params) -> Params:
    """Returns the entries of this process's group, on the host. Nothing leaves the group."""
    return jax.tree.map(lambda x: to_host(x.addressable_data(0)), _gatherer(mesh)(stacked))


@functools.cache
def _gatherer(mesh: Mesh) -> jax.stages.Wrapped:
    """Returns a jitted all-gather inside each group."""

    def gather(stacked: Params) -> Params:
        return jax.tree.map(lambda x: axes.all_gather(jnp.asarray(x), ALL[1:]), stacked)

    return jax.jit(
        jax.shard_map(gather, mesh=mesh, in_specs=P(ALL), out_specs=P(), check_vma=False)
    )
