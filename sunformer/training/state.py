"""Where a run's state lies on its mesh, and how unsharded arrays get there and back.

The optimizer's state has a leading axis with an entry for each device. So have the weights, unless
every device has all of them. The layout cuts a tree into blocks over the expert and tensor axes,
and a partition divides each block over the data axis.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.errors import UserError
from sunformer.models.sharding import Layout
from sunformer.parallel import axes
from sunformer.parallel.axes import ALL, DATA, EXPERT, TENSOR
from sunformer.parallel.elementwise import is_elementwise, state_owners
from sunformer.parallel.mesh import from_host, stack_on, to_host
from sunformer.parallel.offload import PIECES, Offload, Piece, fetched, together
from sunformer.parallel.optimizer import RingState
from sunformer.parallel.partitions import Partition, Slices
from sunformer.parallel.shards import shard_of, shard_shapes
from sunformer.parallel.strategies import ByTensors
from sunformer.precision.master import upcast
from sunformer.training.optimizer import Optimizer, splits_weights
from sunformer.trees import OptState, Params, Tree, by_name, map_named, stack_of_one, unstacked

Owners = Mapping[str, str]  # by a leaf's path, the parameter that it is cut like


class TrainState(NamedTuple):
    params: Tree  # the working copy
    optimizer: RingState
    frozen: Tree  # the weights that are not trained, as `Network.held` gives them
    # Where steps overlap: each device's shards of an update that `params` lack.
    pending: Tree = None
    on_host: tuple[Piece, ...] = ()  # with offload: the large arrays that `optimizer` lacks


class StateSharding:
    """`shapes` are those of the parameters that the optimizer sees, and `frozen` of the rest."""

    def __init__(
        self,
        mesh: Mesh,
        layout: Layout,
        optimizer: Optimizer,
        shapes: Params,
        frozen: Params,
        offload: bool,
    ) -> None:
        self.mesh, self.layout = mesh, layout
        self.optimizer, self.shapes, self.frozen = optimizer, shapes, frozen
        self._data = layout.mesh.data or 1
        self.shards_weights = layout.mesh.fsdp and self._data > 1
        self.stacks_weights = self.shards_weights or layout.mesh.per_replica > 1
        weights = P(ALL) if self.stacks_weights else P()
        self.specs = TrainState(weights, P(ALL), weights, P(ALL), P(ALL))  # type: ignore[arg-type]

        blocks = map_named(lambda k, _: jax.ShapeDtypeStruct(layout.block_shape(k), "f"), shapes)
        self._owners: Owners = {}
        if splits_weights(layout):
            if not self._is_elementwise(shard_shapes(blocks, self._data)):
                raise UserError(
                    "the optimizer is not element-wise, so it needs whole tensors, which "
                    "mesh.tensor, mesh.expert and mesh.fsdp split; use mesh.data and "
                    "mesh.sequence alone, or an optimizer such as adamw, lion or sgd"
                )
            self._owners = state_owners(optimizer.scaling, shapes)
        self.strategy = optimizer.transformation.strategy(blocks, self._data)
        self.offload = self._plan_offload(blocks) if offload else None

    def _is_elementwise(self, slices: Params) -> bool:
        widened = jax.eval_shape(upcast, self.shapes)
        return self.optimizer.elementwise or is_elementwise(self.optimizer.scaling, widened, slices)

    def _plan_offload(self, blocks: Params) -> Offload:
        scaling, strategy = self.optimizer.scaling, self.strategy
        if isinstance(strategy, ByTensors):
            return Offload([f"vectors/{dtype}" for dtype in strategy.state.dtypes], {})
        if not self._is_elementwise(shard_shapes(strategy.shards, PIECES)):
            state = by_name(jax.eval_shape(scaling.init, strategy.shards))
            return Offload([path for path in state if self.layout.owner(path)], {})
        owners, shards = state_owners(scaling, blocks), by_name(strategy.shards)
        return Offload(owners, {path: shards[name].shape for path, name in owners.items()})

    def nothing_pending(self) -> Tree:
        """One device's."""
        shapes = self.strategy.shards if self.optimizer.exchange.overlaps else None
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    # Inside the mapped step.

    def local(self, params: Params) -> Params:
        return unstacked(params) if self.stacks_weights else params

    def stacked(self, params: Params) -> Params:
        return stack_of_one(params) if self.stacks_weights else params

    def shard(self, name: str, unsharded: jax.Array) -> jax.Array:
        """What this device keeps of a weight."""
        block = self.layout.block(name, unsharded, {axis: axes.index(axis) for axis in ALL})
        return (
            shard_of(block, jax.lax.axis_index(DATA), self._data) if self.shards_weights else block
        )

    # Outside it. What reads from the mesh must be called by every process.

    def shardings(self, state: TrainState) -> TrainState:
        weights, each = (NamedSharding(self.mesh, x) for x in (self.specs.params, P(ALL)))
        places = weights, each, weights, each, self.in_host_memory if self.offload else each
        return TrainState(*map(jax.tree.broadcast, places, state))

    @property
    def in_host_memory(self) -> NamedSharding:
        return NamedSharding(self.mesh, P(ALL), memory_kind="pinned_host")

    def shard_weights(self, params: Params) -> Params:
        if self.stacks_weights:
            return self._stack(self._shards(params, *self._division(params)))
        return jax.tree.map(lambda x: from_host(to_host(x), NamedSharding(self.mesh, P())), params)

    def shard_state(self, params: Params, inner_state: OptState, frozen: Params) -> TrainState:
        shards = self._shards(inner_state, self._owners, self.strategy.state)
        pieces: tuple[Piece, ...] = ()
        if self.offload:
            cut = [self.offload.cut(x) for x in shards]
            shards, pieces = [x[0] for x in cut], stack_on(self.in_host_memory, [x[1] for x in cut])
        ring = self._stack([RingState.fresh(x) for x in shards])
        weights, frozen = self.shard_weights(params), self.shard_weights(frozen)
        pending = self._stack([self.nothing_pending()] * self.mesh.size)
        return TrainState(weights, ring, frozen, pending, pieces)

    def unshard_weights(self, params: Params) -> Params:
        if self.stacks_weights:
            return self._unshard(params, *self._division(params))
        return jax.tree.map(to_host, params)

    def unshard_state(self, state: TrainState) -> OptState:
        """The inner optimizer's, as one device would have it."""
        inner_state = state.optimizer.inner_state
        if self.offload:
            pieces = jax.tree.map(self._read_from_host, state.on_host)
            inner_state = together(inner_state, self.offload.joined(pieces))
        return self._unshard(inner_state, self._owners, self.strategy.state)

    def _read_from_host(self, x: jax.Array) -> np.ndarray:
        if not x.is_fully_addressable:  # processes exchange through devices
            x = jax.jit(fetched, out_shardings=NamedSharding(self.mesh, P(ALL)))(x)
        return to_host(x)

    def _division(self, params: Params) -> tuple[Owners, Partition]:
        names = by_name(params)
        sliced = {name: self.layout.block_shape(name) for name in names if self.shards_weights}
        return {name: name for name in names}, Slices(sliced, self._data)

    def _stack(self, shards: list[Tree]) -> Tree:
        return stack_on(NamedSharding(self.mesh, P(ALL)), shards)

    def _shards(self, tree: Tree, owners: Owners, partition: Partition) -> list[Tree]:
        """Each device's part, on the host."""
        tree = jax.tree.map(lambda x: x if isinstance(x, np.ndarray) else to_host(x), tree)

        @functools.cache
        def blocks(expert: int, tensor: int) -> Tree:
            block = functools.partial(self.layout.block, places={EXPERT: expert, TENSOR: tensor})
            return map_named(lambda k, x: block(owners[k], x) if k in owners else x, tree)

        devices = np.ndindex(self._data, *self.mesh.devices.shape[2:])
        return [
            partition.shard(blocks(expert, tensor), data) for data, expert, _, tensor in devices
        ]

    def _unshard(self, stacked: Tree, owners: Owners, partition: Partition) -> Tree:
        def fetch(x: jax.Array) -> Tree:
            return to_host(x).reshape(self._data, *self.mesh.devices.shape[2:], *x.shape[1:])

        def blocks(expert: int, tensor: int) -> Tree:
            return partition.unshard(jax.tree.map(lambda x: x[:, expert, 0, tensor], entries))

        def join(path: str, *parts: np.ndarray) -> np.ndarray:
            by_index = dict(zip(indices, parts, strict=True))
            return self.layout.unsharded(owners[path], by_index) if path in owners else parts[0]

        entries = jax.tree.map(fetch, stacked)
        indices = list(np.ndindex(self.mesh.shape[EXPERT], self.mesh.shape[TENSOR]))
        return map_named(join, *(blocks(*index) for index in indices))
