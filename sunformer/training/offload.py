"""CPU offload: an updater whose optimizer state is on the host, and streams through the device.

A step is then three programs. The first is the usual step, as far as the reduced gradients. The
second runs once for each piece of the state, and turns that piece's gradients into updates. The
third gathers and applies those.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.parallel.axes import ALL
from sunformer.parallel.elementwise import state_owners
from sunformer.parallel.mesh import stack_on
from sunformer.parallel.offload import PIECES, Offload, Piece, merge_state, to_device
from sunformer.parallel.optimizer import RingState
from sunformer.parallel.shards import from_rows, shard_of, shard_shape, shard_shapes, to_rows
from sunformer.parallel.strategies import ByTensors
from sunformer.parallel.timestamps import Phase
from sunformer.training.losses import Metrics
from sunformer.training.state import StateSharding, TrainState
from sunformer.training.updater import StepDef, Updater, optimizer_metrics
from sunformer.trees import OptState, Params, Tree, by_name, stack_of_one, unstacked


class Pending(NamedTuple):
    """What the first program leaves in `TrainState.updater` for the other two."""

    rows: Params  # a device's shards with a row for each piece: gradients, and then updates
    clip_and_skip: dict[str, jax.Array]  # the rest of the arguments of the optimizer's `update`


class OffloadedStep(NamedTuple):
    """The three programs: all jitted, all lowered or all compiled. It is called as a step is."""

    gradients: Tree
    update: Tree
    apply: Tree

    def __call__(self, state: TrainState, *inputs: Tree) -> tuple[TrainState, Metrics]:
        pieces = list(state.updater)
        state, metrics = self.gradients(state._replace(updater=None), *inputs)
        for number, piece in enumerate(pieces):  # each starts from the same counts and scales
            state, pieces[number], ring = self.update(state, piece, np.int32(number))
        params, more = self.apply(state.params, ring, state.updater.rows)
        return state._replace(params=params, optimizer=ring, updater=tuple(pieces)), metrics | more

    def lower(self, state: TrainState, *inputs: Tree) -> "OffloadedStep":
        first = self.gradients.lower(state._replace(updater=None), *inputs)
        pending = first.out_info[0].updater
        return OffloadedStep(
            first,
            self.update.lower(state._replace(updater=pending), state.updater[0], np.int32(0)),
            self.apply.lower(state.params, state.optimizer, pending.rows),
        )

    def compile(self, *options: Tree) -> "OffloadedStep":
        return OffloadedStep(*(x.compile(*options) for x in self))


class OffloadedUpdater(Updater):
    """Between steps, its state is the optimizer's large arrays, in pieces in the host's memory."""

    def __init__(self, sharding: StateSharding) -> None:
        super().__init__(sharding)
        self.plan = _plan(sharding)

    @property
    def state_sharding(self) -> NamedSharding:
        return NamedSharding(self.sharding.mesh, P(ALL), memory_kind="pinned_host")

    def split_state(self, inner_state: OptState) -> tuple[OptState, Tree]:
        return self.plan.cut(inner_state)

    def shard_state(self, inner_states: Mapping[int, OptState]) -> tuple[RingState, Tree]:
        each = {n: self.plan.apart(x) for n, x in inner_states.items()}
        pieces: tuple[Piece, ...] = tuple({} for _ in range(self.plan.count))
        for path in self.plan.paths:  # a leaf at a time, which is read once for all its pieces
            cut = {n: self.plan.pieces({path: np.asarray(x[path])}) for n, (_, x) in each.items()}
            for piece, placed in zip(pieces, stack_on(self.state_sharding, cut), strict=True):
                piece.update(placed)
        rings = {n: RingState.fresh(small) for n, (small, _) in each.items()}
        return stack_on(self.sharding.each_device, rings), pieces

    def inner_state(self, state: TrainState) -> OptState:
        return merge_state(state.optimizer.inner_state, self.plan.by_leaf(state.updater))

    @jax.named_scope("optimizer")
    def update(
        self, state: TrainState, metrics: Metrics, grads: Params, stats: jax.Array
    ) -> tuple[TrainState, Metrics]:
        """Reduces the gradients, and leaves them in the state for the other two programs."""
        metrics, grads, stats = self.timestamp(Phase.TRANSFER, (metrics, grads, stats))
        shards, norm, clip_and_skip, _ = self.sharding.optimizer.transformation.reduce(
            self.summed_over_copies(grads), self.sharding.layout.mesh.data, stats=stats
        )
        skipped_steps = state.optimizer.skipped_steps + clip_and_skip["skip"]
        ring = RingState(state.optimizer.inner_state, norm[None], skipped_steps)
        rows = jax.tree.map(lambda x: to_rows(x, self.plan.count), shards)
        pending = stack_of_one(Pending(rows, clip_and_skip))
        return state._replace(optimizer=ring, updater=pending), metrics

    def programs(self, step: StepDef) -> OffloadedStep:
        specs, mapped = self.sharding.specs, self.sharding.mapped
        update = mapped(self._update_piece, (specs, P(ALL), P()), (specs, P(ALL), P(ALL)))
        apply = mapped(self._apply, (specs.params, P(ALL), P(ALL)), (specs.params, P()))

        def update_piece(state: TrainState, piece: Piece, number: jax.Array) -> Tree:
            return update(state, to_device(piece), number)

        # With any of these left open, XLA gives a result the buffer of an argument in host memory.
        on_device = jax.tree.map(functools.partial(NamedSharding, self.sharding.mesh), specs)
        updating = jax.jit(
            update_piece,
            in_shardings=(on_device, self.state_sharding, None),
            out_shardings=(on_device, self.state_sharding, self.sharding.each_device),
            donate_argnums=(0, 1),
        )
        return OffloadedStep(super().programs(step), updating, jax.jit(apply, donate_argnums=0))

    @jax.named_scope("optimizer")
    def _update_piece(
        self, state: TrainState, piece: Piece, number: jax.Array
    ) -> tuple[TrainState, Piece, RingState]:
        """Runs the optimizer on one piece, and puts its updates in the place of its gradients."""
        strategy = self.sharding.strategy
        count = self.plan.count
        rows, clip_and_skip = unstacked(state.updater)
        before = merge_state(*unstacked((state.optimizer.inner_state, piece)))
        params = self.sharding.local(state.params)

        def gradient(rows: jax.Array, like: Tree) -> jax.Array:
            return rows[number].reshape(shard_shape(like.shape, count) if count > 1 else like.shape)

        grads = jax.tree.map(gradient, rows, strategy.shards)
        if count > 1:
            shards = strategy.exchange.local_shards(params)
            weights = jax.tree.map(lambda x: shard_of(x, number, count), shards)
            updates, after = strategy.inner.update(grads, before, weights, **clip_and_skip)
        else:
            updates, after = strategy.update(grads, before, params, **clip_and_skip)

        rows = jax.tree.map(
            lambda x, new: x.at[0, number].set(new.ravel()), state.updater.rows, updates
        )
        small, piece = stack_of_one(self.plan.apart(after))
        state = state._replace(updater=state.updater._replace(rows=rows))
        return state, piece, state.optimizer._replace(inner_state=small)

    @jax.named_scope("optimizer")
    def _apply(self, params: Params, ring: RingState, rows: Params) -> tuple[Params, Metrics]:
        """All-gathers the updates, and adds them to the weights."""
        sharding = self.sharding
        like = sharding.strategy.shards
        shards = jax.tree.map(lambda x, shard: from_rows(x[0], shard.shape), rows, like)
        updates = sharding.strategy.gather(self.timestamp(Phase.TRANSFER, shards))
        params = sharding.stacked(optax.apply_updates(sharding.local(params), updates))
        return self.timestamp(Phase.DONE, params), optimizer_metrics(ring)


def _plan(sharding: StateSharding) -> Offload:
    """Chooses the leaves to offload. They are cut into pieces if the optimizer is element-wise."""
    scaling = sharding.optimizer.scaling
    strategy = sharding.strategy
    if isinstance(strategy, ByTensors):
        return Offload([f"vectors/{dtype}" for dtype in strategy.state.dtypes], {})
    if not sharding.is_elementwise(shard_shapes(strategy.shards, PIECES)):
        state = by_name(jax.eval_shape(scaling.init, strategy.shards))
        return Offload([path for path in state if sharding.layout.owner(path)], {})
    owners = state_owners(scaling, sharding.blocks)
    shards = by_name(strategy.shards)
    return Offload(owners, {path: shards[name].shape for path, name in owners.items()})
