"""How devices share an optimizer's work: by slices if it can run on those, and else by tensors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from sunformer.ops.muon import MuonState
from sunformer.ops.sharding import vary_like
from sunformer.parallel.dependence import state_sources
from sunformer.parallel.elementwise import is_sliceable, state_owners
from sunformer.parallel.exchange import Block, Exchange
from sunformer.parallel.matrices import WholeMatrices
from sunformer.parallel.partitions import InVectors, Packed, Packing, Slices, balance
from sunformer.parallel.shards import shard_shapes
from sunformer.precision.master import find_states, shift_masters, upcast
from sunformer.trees import OptState, Params, Tree, by_name

Inner: TypeAlias = optax.GradientTransformationExtraArgs


@dataclasses.dataclass(frozen=True)
class BySlices:
    """Sharding by slices: a device has 1/N of each parameter, or all without a collective."""

    inner: Inner
    exchange: Exchange
    shapes: Params
    count: int

    @functools.cached_property
    def state(self) -> Slices:
        owners = state_owners(self.inner, self.shapes) if self.exchange.collective else {}
        params = by_name(self.shapes)
        return Slices({path: params[name].shape for path, name in owners.items()}, self.count)

    @property
    def shards(self) -> Tree:
        """Returns the shapes of what `update` returns and `gather` takes."""
        return shard_shapes(self.shapes, self.count) if self.exchange.collective else self.shapes

    def init(self, params: Params) -> OptState:
        return self.inner.init(self.exchange.local_shards(params))

    def to_send(self, grads: Params) -> Tree:
        """Returns the gradients as the exchange takes them."""
        return grads

    def shift_masters(self, state: OptState, offsets: Params) -> OptState:
        return shift_masters(state, self.exchange.local_shards(offsets))

    def update(
        self, shards: Tree, state: OptState, params: Params, **extra: Tree
    ) -> tuple[Tree, OptState]:
        weights = None if params is None else self.exchange.local_shards(params)
        if find_states(state, MuonState):
            whole = {name: Block(x.shape) for name, x in by_name(self.shapes).items()}
            extra["map_matrices"] = WholeMatrices(self.exchange, self.exchange.blocks or whole)
        return self.inner.update(shards, state, weights, **extra)

    def gather(self, shards: Tree) -> Params:
        return self.exchange.gather(shards, self.shapes)


class ByTensors:
    """Sharding by tensors: a device has some parameters whole, and its own `lax.switch` branch.

    A branch calls the optimizer on the full tree, so paths, masks and shapes are as on one device,
    and keeps only its own results. The compiler removes the work on the rest.
    """

    def __init__(self, inner: Inner, exchange: Exchange, shapes: Params, count: int) -> None:
        self.inner, self.exchange = inner, exchange.in_one_format(shapes)
        self._like = shapes, jax.eval_shape(inner.init, shapes)
        devices = balance([x.size for x in jax.tree.leaves(shapes)], count)
        sources = state_sources(inner, shapes)
        self._weights = Packing(shapes, devices, count)
        self.state = Packing(
            self._like[1], [x if x is None else devices[x] for x in sources], count
        )
        self._name = next(iter(by_name(shapes)))  # for the message: all have as many copies as this

    @property
    def shards(self) -> Tree:
        return jax.eval_shape(lambda x: {self._name: self._row(x, 0)[None]}, self._like[0])

    def init(self, params: Params) -> Packed:
        return self._on_each(functools.partial(self.state.shard, self.inner.init(upcast(params))))

    def to_send(self, grads: Params) -> Tree:
        rows = [self._row(grads, device) for device in range(self.state.count)]
        return {self._name: jnp.stack(rows)}

    def shift_masters(self, state: Packed, offsets: Params) -> Packed:
        no_state = self._varying(optax.tree.zeros_like(self._like[1]))

        def on_device(device: int) -> Packed:
            shifted = shift_masters(self.state.unpack(state, device, no_state), offsets)
            return self.state.shard(shifted, device)

        return self._on_each(on_device)

    def update(
        self, shards: Tree, state: Packed, params: Params, **extra: Tree
    ) -> tuple[Tree, Packed]:
        update = jax.jit(functools.partial(self.inner.update, **extra))  # so it is traced once
        no_grads, no_state, weights = self._varying((*optax.tree.zeros_like(self._like), params))

        def on_device(device: int) -> tuple[Tree, Packed]:
            grads = self._weights.unpack(self._packed(shards[self._name][0]), device, no_grads)
            before = self.state.unpack(state, device, no_state)
            updates, after = update(grads, before, upcast(weights))
            return {self._name: self._row(updates, device)[None]}, self.state.shard(after, device)

        return self._on_each(on_device)

    def gather(self, shards: Tree) -> Params:
        shape = self.state.count, shards[self._name].size
        like = {self._name: jax.ShapeDtypeStruct(shape, jnp.float32)}
        return self._weights.unshard(self._packed(self.exchange.gather(shards, like)[self._name]))

    def _row(self, tree: Params, device: int) -> jax.Array:
        return self._weights.shard(tree, device).vectors["float32"]

    def _packed(self, rows: jax.Array) -> Packed:
        return Packed(jax.tree.map(lambda _: InVectors(), self._like[0]), {"float32": rows})

    def _varying(self, tree: Tree) -> Tree:
        return vary_like(tree, jax.lax.axis_index(self.exchange.axis_name))

    def _on_each(self, function: Callable[[int], Tree]) -> Tree:
        branches = [lambda n=n: self._varying(function(n)) for n in range(self.state.count)]
        return jax.lax.switch(jax.lax.axis_index(self.exchange.axis_name), branches)


Strategy = BySlices | ByTensors


def choose_strategy(inner: Inner, exchange: Exchange, shapes: Params, count: int) -> Strategy:
    """Chooses how to shard `inner` over `count` devices, for float32 parameters of `shapes`."""
    slices = shard_shapes(shapes, count)
    if exchange.collective is None or exchange.sliceable or is_sliceable(inner, shapes, slices):
        return BySlices(inner, exchange, shapes, count)
    if count == 1:
        unsharded = dataclasses.replace(exchange, collective=None, stateful=None)
        return BySlices(inner, unsharded, shapes, count)
    return ByTensors(inner, exchange, shapes, count)
