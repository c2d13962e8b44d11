"""A run's state, and where its optimizer's part lies on the mesh.

The optimizer's state has a leading axis with an entry for each device. It is cut like the weights
over the expert and tensor axes, and sharded over the data axis as in ZeRO.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from sunformer.errors import UserError
from sunformer.models.sharding import Layout
from sunformer.parallel.axes import ALL, DATA, GROUP
from sunformer.parallel.elementwise import is_elementwise, is_sliceable, state_owners
from sunformer.parallel.mesh import is_key, on_host, stack_on
from sunformer.parallel.mesh_arrays import MeshArray, Stack
from sunformer.parallel.optimizer import RingState
from sunformer.parallel.partitions import Packing, Slices
from sunformer.parallel.regions import LazyArray, Region
from sunformer.parallel.shards import Shape, shard_shapes
from sunformer.precision.master import upcast
from sunformer.training.optimizer import Optimizer, splits_weights
from sunformer.training.weight_sharding import Division, Owners, WeightSharding
from sunformer.trees import OptState, Params, Tree, map_named, stack_of_one


class TrainState(NamedTuple):
    """All that one step hands to the next."""

    params: Params  # the working copy of the weights that are trained
    optimizer: RingState
    frozen: Params  # the model's other weights, as `ModelDef.to_stored` gives them
    updater: Tree = None  # the `Updater`'s own state
    frozen_models: Mapping[str, Params] = {}  # the weights of the task's other models

    def only_weights(self) -> "TrainState":
        """Returns the state without what only an update needs."""
        return self._replace(optimizer=None, updater=None)  # type: ignore[arg-type]


class StateSharding(WeightSharding):
    """The sharding of weights and optimizer state. `shapes` are trained, and `frozen` are not."""

    def __init__(
        self, mesh: Mesh, layout: Layout, optimizer: Optimizer, shapes: Params, frozen: Params
    ) -> None:
        super().__init__(mesh, layout, by_group=optimizer.exchange.axis_name == GROUP)
        self.optimizer = optimizer
        self.shapes = shapes
        self.frozen = frozen
        weights: Tree = self.weight_spec
        each_device: Tree = P(ALL)
        self.specs = TrainState(weights, each_device, weights, each_device, weights)
        self.blocks = map_named(
            lambda name, _: jax.ShapeDtypeStruct(layout.block_shape(name), "f"), shapes
        )
        self._owners: Owners = {}
        if splits_weights(layout):
            if not self._is_sliceable():
                raise UserError(
                    "the optimizer is not element-wise, so it needs whole tensors, which "
                    "mesh.tensor, mesh.expert and mesh.fsdp split; use mesh.data and "
                    "mesh.sequence alone, or an optimizer such as adamw or muon"
                )
            self._owners = state_owners(optimizer.scaling, shapes)
        self.strategy = optimizer.transformation.strategy(self.blocks, self.data_size)

    def _is_sliceable(self) -> bool:
        if self.optimizer.sliceable:
            return True
        slices = shard_shapes(self.blocks, self.data_size)
        return is_sliceable(self.optimizer.scaling, jax.eval_shape(upcast, self.shapes), slices)

    def is_elementwise(self, slices: Params) -> bool:
        """Returns whether the optimizer gives the same on such slices as on whole weights."""
        if self.optimizer.elementwise:
            return True
        return is_elementwise(self.optimizer.scaling, jax.eval_shape(upcast, self.shapes), slices)

    def optimizer_shards(self, states: Sequence[OptState]) -> dict[int, OptState]:
        """Returns each local device's part of its group's inner optimizer state, by position."""
        partition = self.strategy.state
        if isinstance(partition, Slices):
            return self.device_trees(states, Division(self._owners, partition))
        return {
            n: partition.shard(states[n // self.group_size], self.data_index(n) % partition.count)
            for n in self.positions
        }

    def first_optimizer_shards(self, weights: Params) -> dict[int, OptState]:
        """Makes each local device's first inner optimizer state, on the host, by position."""

        def init(params: Params) -> OptState:
            with on_host():
                return self.optimizer.scaling.init(jax.tree.map(np.asarray, params))

        if isinstance(self.strategy.state, Packing):
            return self.optimizer_shards([init(weights)] * self.groups)
        division = self.division(weights, self.strategy.exchange.collective is not None)
        parts = self.device_trees([weights] * self.groups, division)
        return {n: init(x) for n, x in parts.items()}

    def optimizer_arrays(self, inner_state: OptState, group: int = 0) -> OptState:
        """Returns a group's inner optimizer state as one device would have it, in `MeshArray`s."""
        partition = self.strategy.state
        if isinstance(partition, Slices):
            return self.mesh_arrays(inner_state, Division(self._owners, partition), group)
        by_device = sorted(self.holders(DATA, group))

        def packed(shape: Shape, device: int, dtype: str, span: slice) -> MeshArray:
            vectors = inner_state.vectors[dtype]
            stack = Stack(vectors, lambda _: Region.whole(shape), span)
            return MeshArray(shape, vectors.dtype, [stack], frozenset([by_device[device]]))

        shared = self.mesh_arrays(inner_state.shared, Division({}, Slices({}, 1)), group)
        return partition.locate(shared, packed)

    @functools.cached_property
    def first_exchange_state(self) -> jax.stages.Wrapped:
        """Returns the jitted function that makes the first state of a user's collective."""
        first = self.optimizer.transformation.first_exchange_state
        return jax.jit(self.mapped(lambda: stack_of_one(first(self.blocks)), (), P(ALL)))

    def shard_exchange_state(self, states: Sequence[Tree]) -> Tree:
        """Puts each group's entries of that state on the mesh."""
        if any(x is None for x in states):
            return self.first_exchange_state() if self.strategy.exchange.stateful else None

        def entry(position: int, x: Tree) -> Tree:
            if is_key(x):
                return x[position % self.group_size]
            return LazyArray.of(x).shard(self._entry_region(x.shape, position), x.shape[1:])

        entries = {
            n: jax.tree.map(functools.partial(entry, n), states[n // self.group_size])
            for n in self.positions
        }
        return stack_on(self.each_device, entries)

    def exchange_arrays(self, stacked: Tree, group: int = 0) -> Tree:
        """Returns that state in `MeshArray`s, with an entry for each of a group's devices."""

        def array(x: jax.Array) -> MeshArray:
            x = jax.random.key_data(x) if is_key(x) else x
            shape = self.group_size, *x.shape[1:]
            stack = Stack(x, functools.partial(self._entry_region, shape))
            return MeshArray(shape, x.dtype, [stack], self.holders(ALL, group))

        return jax.tree.map(array, stacked)

    def _entry_region(self, shape: Shape, position: int) -> Region:
        return Region.whole(shape).part(position % self.group_size, self.group_size)
