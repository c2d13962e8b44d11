"""Where a model's weights lie on a mesh, and how arrays get there and back.

The weights have a leading axis with an entry for each device, unless every device has all of them.
The layout cuts a weight into blocks over the expert and tensor axes, and with FSDP each block is
sharded over the data axis. With local steps the layout is one group's, and each has its own copy.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.models.sharding import Layout
from sunformer.parallel import axes
from sunformer.parallel.axes import ALL, CHIP, DATA, GROUP
from sunformer.parallel.mesh import from_host, is_key, local_positions, stack_on
from sunformer.parallel.mesh_arrays import MeshArray, Stack
from sunformer.parallel.offload import InPieces
from sunformer.parallel.partitions import Slices
from sunformer.parallel.regions import LazyArray, Region
from sunformer.parallel.shards import Shape, shard_of, shard_shape
from sunformer.training import group_states
from sunformer.trees import Function, Params, Tree, by_name, map_named, stack_of_one, unstacked

Owners = Mapping[str, str]  # by a leaf's path, the parameter that it is cut like


class Division(NamedTuple):
    """How a tree's leaves are divided among devices: into blocks, and those into slices."""

    owners: Owners
    slices: Slices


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
        self.positions = local_positions(mesh)  # of this process's devices
        self.group_size = mesh.size // self.groups
        self._coordinates = dict(
            zip(ALL, np.indices(mesh.devices.shape).reshape(len(ALL), -1), strict=True)
        )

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

    # Onto the mesh. Each process reads only its own devices' regions of a `LazyArray`.

    def shard_weights(self, params: Params) -> Params:
        """Puts weights on the mesh."""
        return self.shard_each_group([params] * self.groups)

    def shard_each_group(self, weights: Sequence[Params]) -> Params:
        """Puts each group's weights on the mesh. Without local steps there is one group."""
        if self.stacks_weights:
            division = self.division(weights[0], self.shards_weights)
            return stack_on(self.each_device, self.device_trees(weights, division))
        whole = NamedSharding(self.mesh, P())
        return jax.tree.map(lambda x: from_host(np.asarray(x), whole), weights[0])

    def shard_slices(self, tree: Params) -> Params:
        """Puts a tree of the weights' shapes on the mesh, in slices over all groups' devices."""
        division = self.division(tree, True, self.groups)
        return stack_on(self.each_device, self.device_trees([tree] * self.groups, division))

    def device_trees(self, groups: Sequence[Tree], division: Division) -> dict[int, Tree]:
        """Returns each local device's part of its group's tree, by position. It reads nothing."""

        def part(position: int, path: str, x: Tree) -> Tree:
            if is_key(x):
                return x
            owner = division.owners.get(path)
            shape = self.layout.block_shape(owner) if owner else np.shape(x)
            if path in division.slices.shapes:
                shape = shard_shape(shape, division.slices.count)
            return LazyArray.of(x).shard(self._region(division, path, np.shape(x), position), shape)

        return {
            n: map_named(functools.partial(part, n), groups[n // self.group_size])
            for n in self.positions
        }

    # Off it. A `MeshArray` reads nothing until it is asked for its shards, or for the whole.

    def weight_arrays(self, params: Params, group: int = 0) -> Params:
        """Returns a `MeshArray` for each of a group's weights."""
        if self.stacks_weights:
            return self.mesh_arrays(params, self.division(params, self.shards_weights), group)
        return jax.tree.map(MeshArray.replicated, params)

    def slice_arrays(self, stacked: Params) -> Params:
        """Returns a `MeshArray` for each leaf that `shard_slices` made."""
        return self.mesh_arrays(stacked, self.division(stacked, True, self.groups), None)

    def unshard_weights(self, params: Params) -> Params:
        """Gathers the weights: with local steps, this process's group's. All processes call."""
        if self.by_group:
            params = group_states.of_own_group(self.mesh, params)
        return jax.tree.map(MeshArray.whole, self.weight_arrays(params))

    def mesh_arrays(self, stacked: Tree, division: Division, group: int | None) -> Tree:
        """Returns a `MeshArray` for each leaf, of one group or of all. Keys become bits."""

        def array(path: str, x: Tree) -> MeshArray:
            x = jax.random.key_data(x) if is_key(x) else x
            owner = division.owners.get(path)
            shape = x.entry_shape if isinstance(x, InPieces) else x.shape[1:]
            shape = self.layout.shapes[owner] if owner else division.slices.shapes.get(path, shape)
            region = functools.partial(self._region, division, path, shape)
            stacks = _piece_stacks(x, region) if isinstance(x, InPieces) else [Stack(x, region)]
            cut_along = [cut.axis for cut in self.layout.cuts[owner]] if owner else []
            if shape and path in division.slices.shapes:
                cut_along += DATA
            return MeshArray(shape, stacks[0].entries.dtype, stacks, self.holders(cut_along, group))

        return map_named(array, stacked)

    def holders(self, cut_along: Sequence[str], group: int | None) -> frozenset[int]:
        """Returns the positions of a group's first copy of an array that is cut along the axes."""
        chosen = np.ones(self.mesh.size, bool)
        for axis, coordinates in self._coordinates.items():
            if axis == CHIP and self.by_group and group is not None:
                chosen &= coordinates == group
            elif axis not in cut_along:
                chosen &= coordinates == 0
        return frozenset(np.flatnonzero(chosen).tolist())

    def division(self, params: Params, is_sliced: bool, groups: int = 1) -> Division:
        """Returns the division of a tree like the weights, whose slices may span several groups."""
        names = [name for name in by_name(params) if name in self.layout.shapes]
        sliced = {name: self.layout.block_shape(name) for name in names if is_sliced}
        return Division({name: name for name in names}, Slices(sliced, groups * self.data_size))

    def data_index(self, position: int) -> int:
        """Returns a device's index on the data axis, across all groups."""
        chip, within = (int(self._coordinates[axis][position]) for axis in DATA)
        return chip * self.mesh.shape[GROUP] + within

    def _region(self, division: Division, path: str, shape: Shape, position: int) -> Region:
        if owner := division.owners.get(path):
            at = {axis: int(x[position]) for axis, x in self._coordinates.items()}
            block = self.layout.region(owner, at)
        else:
            block = Region.whole(shape)
        if path not in division.slices.shapes:
            return block
        return block.part(self.data_index(position) % division.slices.count, division.slices.count)


def _piece_stacks(leaf: InPieces, region: Callable[[int], Region]) -> list[Stack]:
    def part(number: int, position: int) -> Region:
        return region(position).part(number, len(leaf.pieces))

    return [Stack(x, functools.partial(part, n)) for n, x in enumerate(leaf.pieces)]
