"""A run's state, and where its optimizer's part lies on the mesh.

The optimizer's state has a leading axis with an entry for each device. It is cut like the weights
over the expert and tensor axes, and sharded over the data axis as in ZeRO.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from sunformer.errors import UserError
from sunformer.models.sharding import Layout
from sunformer.parallel.axes import ALL, GROUP
from sunformer.parallel.elementwise import is_elementwise, is_sliceable, state_owners
from sunformer.parallel.mesh import stack_on
from sunformer.parallel.optimizer import RingState
from sunformer.parallel.shards import shard_shapes
from sunformer.precision.master import upcast
from sunformer.training.optimizer import Optimizer, splits_weights
from sunformer.training.weight_sharding import Owners, WeightSharding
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


class Replica(NamedTuple):
    """What is trained, whole and on the host. With local steps each group has its own."""

    params: Params
    inner_state: OptState  # of the optimizer, as one device would have it
    exchange_state: Tree = None  # of a user's collective, by device; None starts it afresh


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

    def optimizer_shards(self, inner_state: OptState) -> list[OptState]:
        """Cuts the whole state of the inner optimizer into each device's, on the host."""
        return self._shards(inner_state, self._owners, self.strategy.state)

    @functools.cached_property
    def first_exchange_state(self) -> jax.stages.Wrapped:
        """Returns the jitted function that makes the first state of a user's collective."""
        first = self.optimizer.transformation.first_exchange_state
        return jax.jit(self.mapped(lambda: stack_of_one(first(self.blocks)), (), P(ALL)))

    def shard_exchange_state(self, states: Sequence[Tree]) -> Tree:
        """Puts each group's entries of that state on the mesh."""
        if any(x is None for x in states):
            return self.first_exchange_state() if self.strategy.exchange.stateful else None
        devices = range(self.mesh.size // self.groups)
        entries = [jax.tree.map(operator.itemgetter(n), x) for x in states for n in devices]
        return stack_on(self.each_device, entries)

    def unshard_optimizer(self, inner_state: OptState) -> OptState:
        """Returns the inner optimizer's state as one device would have it. All processes call."""
        return self._unshard(inner_state, self._owners, self.strategy.state)
