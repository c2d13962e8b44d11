"""Where a model's weights lie on a mesh, and how whole arrays get there and back.

The weights have a leading axis with an entry for each device, unless every device has all of them.
The layout cuts a weight into blocks over the expert and tensor axes, and with FSDP each block is
sharded over the data axis. With local steps the layout is one group's, and each has its own copy.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.models.sharding import Layout
from sunformer.parallel import axes
from sunformer.parallel.axes import ALL, CHIP, DATA, EXPERT, TENSOR
from sunformer.parallel.mesh import from_host, is_key, stack_on, to_host
from sunformer.parallel.partitions import Partition, Slices
from sunformer.parallel.shards import shard_of
from sunformer.training import group_states
from sunformer.trees import Function, Params, Tree, by_name, map_named, stack_of_one, unstacked

Owners = Mapping[str, str]  # by a leaf's path, the parameter that it is cut like


class WeightSharding:
    """Shards and unshards one model's weights."""

    def __init__(self, mesh: Mesh, layout: Layout, by_group: bool = False) -> None:
        self.mesh = mesh
        self.layout = layout
        self.data_size = layout.mesh.data or 1
        self.shards_weights = layout.mesh.fsdp and self.data_size > 1
        self.by_group = by_group
        self.groups = mesh.shape[CHIP] if by_group else 1
        self.stacks_weights = self.shards_weights or layout.mesh.per_replica > 1 or by_group
        self.weight_spec = P(ALL) if self.stacks_weights else P()
        self.each_device = NamedSharding(mesh, P(ALL))

    def mapped(self, function: Function, inputs: Tree, outputs: Tree) -> Function:
        """Wraps a function in a `shard_map` over every mesh axis, even on one device."""
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    # Inside the mapped step

    def local(self, params: Params) -> Params:
        """Drops the axis of devices, if the weights have one."""
        return unstacked(params) if self.stacks_weights else params

    def stacked(self, params: Params) -> Params:
        """Undoes `local`."""
        return stack_of_one(params) if self.stacks_weights else params

    def shard(self, name: str, unsharded: jax.Array) -> jax.Array:
        """Returns this device's part of a whole weight."""
        block = self.layout.block(name, unsharded, {axis: axes.index(axis) for axis in ALL})
        if not self.shards_weights:
            return block
        return shard_of(block, jax.lax.axis_index(DATA), self.data_size)

    # Outside it. What reads from the mesh must be called by every process.

    def shard_weights(self, params: Params) -> Params:
        """Puts whole weights on the mesh."""
        return self.shard_each_group([params] * self.groups)

    def shard_each_group(self, weights: Sequence[Params]) -> Params:
        """Puts each group's whole weights on the mesh. Without local steps there is one group."""
        if self.stacks_weights:
            parts = [part for x in weights for part in self._shards(x, *self._division(x))]
            return stack_on(self.each_device, parts)
        whole = NamedSharding(self.mesh, P())
        return jax.tree.map(lambda x: from_host(_on_host(x), whole), weights[0])

    def unshard_weights(self, params: Params) -> Params:
        """Returns the whole weights, on the host: with local steps, this process's group's."""
        if self.stacks_weights:
            return self._unshard(params, *self._division(params))
        return jax.tree.map(_on_host, params)

    def shard_slices(self, tree: Params) -> Params:
        """Puts a tree of the weights' shapes on the mesh, in slices over all groups' devices."""
        return stack_on(self.each_device, self._shards(tree, *self._slices(tree)))

    def unshard_slices(self, entries: Params) -> Params:
        """Undoes `shard_slices`, from all devices' entries on the host."""
        return self._unshard(entries, *self._slices(entries))

    def entries(self, stacked: Tree) -> Tree:
        """Returns the devices' entries on the host: with local steps, this process's group's."""
        on_mesh = any(isinstance(x, jax.Array) and not is_key(x) for x in jax.tree.leaves(stacked))
        if self.by_group and on_mesh:
            return group_states.of_own_group(self.mesh, stacked)
        return jax.tree.map(_on_host, stacked)

    def _slices(self, tree: Params) -> tuple[Owners, Partition]:
        shapes = {name: self.layout.block_shape(name) for name in by_name(tree)}
        return {name: name for name in shapes}, Slices(shapes, self.groups * self.data_size)

    def _division(self, params: Params) -> tuple[Owners, Partition]:
        names = by_name(params)
        sliced = {name: self.layout.block_shape(name) for name in names if self.shards_weights}
        return {name: name for name in names}, Slices(sliced, self.data_size)

    def _shards(self, tree: Tree, owners: Owners, partition: Partition) -> list[Tree]:
        """Cuts a tree into each device's part, on the host."""
        tree = jax.tree.map(_on_host, tree)

        @functools.cache
        def blocks(expert: int, tensor: int) -> Tree:
            block = functools.partial(
                self.layout.block, coordinates={EXPERT: expert, TENSOR: tensor}
            )
            return map_named(lambda k, x: block(owners[k], x) if k in owners else x, tree)

        devices = np.ndindex(partition.count, *self.mesh.devices.shape[2:])
        return [
            partition.shard(blocks(expert, tensor), data) for data, expert, _, tensor in devices
        ]

    def _unshard(self, stacked: Tree, owners: Owners, partition: Partition) -> Tree:
        def by_axis(x: np.ndarray) -> np.ndarray:
            return x.reshape(partition.count, *self.mesh.devices.shape[2:], *x.shape[1:])

        def blocks(expert: int, tensor: int) -> Tree:
            return partition.unshard(jax.tree.map(lambda x: x[:, expert, 0, tensor], entries))

        def join(path: str, *parts: np.ndarray) -> np.ndarray:
            by_index = dict(zip(indices, parts, strict=True))
            return self.layout.unsharded(owners[path], by_index) if path in owners else parts[0]

        entries = jax.tree.map(by_axis, self.entries(stacked))
        indices = list(np.ndindex(self.mesh.shape[EXPERT], self.mesh.shape[TENSOR]))
        return map_named(join, *(blocks(*index) for index in indices))


def _on_host(x: Tree) -> Tree:
    """Returns an array in NumPy. One that is in the host's memory already is not copied."""
    return to_host(x, copy=None)
