"""Where a trainer's state lies on its mesh, and how whole arrays get there and back.

The optimizer's state has a leading axis with an entry for each device. So have the weights, unless
every device has all of them. An entry is that device's block, or a shard of it on the data axis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.models.sharding import Layout
from sunformer.ops import cuda
from sunformer.parallel import axes
from sunformer.parallel.axes import ALL, DATA, EXPERT, TENSOR
from sunformer.parallel.mesh import from_host, to_host
from sunformer.parallel.optimizer import RingState
from sunformer.parallel.shards import from_rows, shard_shape, to_rows
from sunformer.training.optimizer import Optimizer
from sunformer.trees import Params, Tree, map_named


class State(NamedTuple):
    params: Tree  # the working copy
    optimizer: RingState


def _fetched(tree: Any) -> Any:
    """From the host's memory. Outside `jit`, JAX 0.12 cannot do this on a CPU."""
    return jax.device_put(tree, jax.memory.Space.Device)


class Placement:
    """`shapes` are those of the parameters that the optimizer sees."""

    def __init__(
        self, mesh: Mesh, layout: Layout, optimizer: Optimizer, shapes: Params, *, offload: bool
    ) -> None:
        self.mesh, self.layout, self.offload = mesh, layout, offload
        self.optimizer, self.shapes = optimizer, shapes
        self._data, self._shards_state = layout.mesh.data or 1, optimizer.collective != "replicated"
        self.shards_weights = layout.mesh.fsdp and self._data > 1
        self.stacks_weights = self.shards_weights or layout.mesh.per_replica > 1
        self.specs = State(P(ALL) if self.stacks_weights else P(), P(ALL))  # type: ignore[arg-type]

    # Inside the mapped step.

    def local(self, params: Tree) -> Tree:
        return jax.tree.map(lambda x: x[0], params) if self.stacks_weights else params

    def stacked(self, params: Tree) -> Tree:
        return jax.tree.map(lambda x: x[None], params) if self.stacks_weights else params

    def shard(self, name: str, whole: jax.Array) -> jax.Array:
        """What this device keeps of a weight."""
        block = self.layout.block(name, whole, {axis: axes.index(axis) for axis in ALL})
        return self._shard(block, jax.lax.axis_index(DATA)) if self.shards_weights else block

    # Outside it. What reads from the mesh must be called by every process.

    def shardings(self, state: State) -> State:
        """With offload, the optimizer's arrays for each weight are in the host's memory."""

        def of_state(path: str, _: Any) -> NamedSharding:
            away = self.offload and self.layout.owner(path)
            return NamedSharding(self.mesh, P(ALL), memory_kind="pinned_host" if away else None)

        weights = NamedSharding(self.mesh, self.specs.params)
        return State(
            jax.tree.map(lambda _: weights, state.params), map_named(of_state, state.optimizer)
        )

    def jit(self, step: Callable[..., Any], shapes: Callable[[], State], rest: Any) -> Any:
        """`step` takes a state first, and gives one and a result with the sharding `rest`."""
        jit = functools.partial(jax.jit, donate_argnums=0, compiler_options=cuda.compiler_options())
        if not self.offload:
            return jit(step)

        def fetching(state: State, *arguments: Any) -> Any:
            return step(_fetched(state), *arguments)

        return jit(fetching, out_shardings=(self.shardings(shapes()), rest))

    def shard_weights(self, whole: Tree) -> Tree:
        if self.stacks_weights:
            return map_named(functools.partial(self._spread, self.shards_weights), whole)
        return jax.tree.map(lambda x: from_host(to_host(x), NamedSharding(self.mesh, P())), whole)

    def shard_state(self, params: Tree, inner_state: Tree) -> State:
        ring = RingState(inner_state, np.float32(0), np.int32(0))  # type: ignore[arg-type]
        spread = map_named(functools.partial(self._spread, self._shards_state), ring)
        return self.settled(State(self.shard_weights(params), spread))

    def settled(self, state: State) -> State:
        return jax.device_put(state, self.shardings(state)) if self.offload else state

    def unshard_weights(self, params: Tree) -> Tree:
        if self.stacks_weights:
            return map_named(functools.partial(self._collect, self.shards_weights), params)
        return jax.tree.map(to_host, params)

    def unshard_state(self, state: State) -> Tree:
        """The inner optimizer's, as one device would have it."""
        collect = functools.partial(self._collect, self._shards_state)
        return map_named(collect, state.optimizer.inner_state)

    def _shard(self, block: Any, place: Any) -> Any:
        return to_rows(block, self._data)[place].reshape(shard_shape(block.shape, self._data))

    def _spread(self, sharded: bool, path: str, whole: Any) -> jax.Array:
        """Each process makes only its own devices' entries."""
        name, whole, sizes = self.layout.owner(path), np.asarray(whole), self.mesh.devices.shape
        shape = self.layout.block_shape(name) if name else whole.shape
        shape = shard_shape(shape, self._data) if name and sharded else shape

        def entry(index: Any) -> np.ndarray:
            device = index[0].start or 0
            places = dict(zip(ALL, np.unravel_index(device, sizes), strict=True))
            x = self.layout.block(name, whole, places) if name else whole
            x = self._shard(x, device // self.layout.mesh.per_replica) if name and sharded else x
            return np.array(x)[None]

        sharding = NamedSharding(self.mesh, P(ALL))
        return jax.make_array_from_callback((self.mesh.size, *shape), sharding, entry)

    def _collect(self, sharded: bool, path: str, stacked: jax.Array) -> np.ndarray:
        if self.offload and not stacked.is_fully_addressable:  # processes exchange through devices
            stacked = jax.jit(_fetched, out_shardings=NamedSharding(self.mesh, P(ALL)))(stacked)
        entries, name = to_host(stacked), self.layout.owner(path)
        if name is None:
            return entries[0]
        entries = entries.reshape(self._data, *self.mesh.devices.shape[2:], -1)
        shape = self.layout.block_shape(name)
        blocks = {
            (e, t): from_rows(entries[: None if sharded else 1, e, 0, t], shape)
            for e, t in np.ndindex(self.mesh.shape[EXPERT], self.mesh.shape[TENSOR])
        }
        return self.layout.whole(name, blocks)
