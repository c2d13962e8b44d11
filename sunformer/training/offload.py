"""A step whose optimizer state is offloaded, as three programs, none of which takes all of it.

The first is the usual step, as far as the reduced gradients. The second runs once for each piece
of the state, and turns that piece's gradients into updates. The third gathers and applies those.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.parallel.axes import ALL
from sunformer.parallel.offload import Offload, Piece, fetched, together
from sunformer.parallel.optimizer import RingState
from sunformer.parallel.shards import from_rows, shard_of, shard_shape, to_rows
from sunformer.parallel.timestamps import Phase
from sunformer.training.objectives import Metrics
from sunformer.training.state import StateSharding, TrainState
from sunformer.training.step import Stages, optimizer_metrics, summed_over_copies
from sunformer.trees import Function, Params, Tree, stack_of_one, unstacked


class Pending(NamedTuple):
    """What the first program leaves in the state for the other two."""

    rows: Params  # a device's shards with a row for each piece: gradients, and then updates
    steering: dict[str, jax.Array]  # the rest of the arguments of the optimizer's `update`


class Streamed(NamedTuple):
    """The programs: all jitted, all lowered or all compiled. It is called as a step is."""

    gradients: Tree
    update: Tree
    apply: Tree

    def __call__(self, state: TrainState, *inputs: Tree) -> tuple[TrainState, Metrics]:
        pieces = list(state.on_host)
        state, metrics = self.gradients(state._replace(on_host=()), *inputs)
        for number, piece in enumerate(pieces):  # each starts from the same counts and scales
            state, pieces[number], ring = self.update(state, piece, np.int32(number))
        params, more = self.apply(state.params, ring, state.pending.rows)
        return TrainState(params, ring, state.frozen, on_host=tuple(pieces)), metrics | more

    def lower(self, state: TrainState, *inputs: Tree) -> "Streamed":
        first = self.gradients.lower(resident := state._replace(on_host=()), *inputs)
        pending = first.out_info[0].pending
        return Streamed(
            first,
            self.update.lower(resident._replace(pending=pending), state.on_host[0], np.int32(0)),
            self.apply.lower(state.params, state.optimizer, pending.rows),
        )

    def compile(self, *options: Tree) -> "Streamed":
        return Streamed(*(x.compile(*options) for x in self))


def until_reduced(placement: StateSharding, offload: Offload, stages: Stages) -> Stages:
    """The stages of the first program."""

    @jax.named_scope("optimizer")
    def update(state: TrainState, *inputs: Tree) -> tuple[TrainState, Metrics]:
        metrics, grads, stats = placement.optimizer.exchange.timestamp(Phase.TRANSFER, inputs)
        shards, norm, steering = placement.optimizer.transformation.reduce(
            summed_over_copies(placement, grads), placement.layout.mesh.data, stats=stats
        )
        ring = state.optimizer
        ring = RingState(ring.inner_state, norm[None], ring.skipped_steps + steering["skip"])
        rows = jax.tree.map(lambda x: to_rows(x, offload.count), shards)
        return state._replace(
            optimizer=ring, pending=stack_of_one(Pending(rows, steering))
        ), metrics

    return stages._replace(update=update)


@jax.named_scope("optimizer")
def _update(
    placement: StateSharding, offload: Offload, state: TrainState, piece: Piece, number: jax.Array
) -> tuple[TrainState, Piece, RingState]:
    strategy, (rows, steering) = placement.strategy, unstacked(state.pending)
    before = together(*unstacked((state.optimizer.inner_state, piece)))
    params, count = placement.local(state.params), offload.count

    def gradient(rows: jax.Array, like: Tree) -> jax.Array:
        return rows[number].reshape(shard_shape(like.shape, count) if count > 1 else like.shape)

    grads = jax.tree.map(gradient, rows, strategy.shards)
    if count > 1:
        shards = strategy.exchange.local_shards(params)
        weights = jax.tree.map(lambda x: shard_of(x, number, count), shards)
        updates, after = strategy.inner.update(grads, before, weights, **steering)
    else:
        updates, after = strategy.update(grads, before, params, **steering)

    rows = jax.tree.map(
        lambda x, new: x.at[0, number].set(new.ravel()), state.pending.rows, updates
    )
    small, piece = stack_of_one(offload.apart(after))
    state = state._replace(pending=state.pending._replace(rows=rows))
    return state, piece, state.optimizer._replace(inner_state=small)


@jax.named_scope("optimizer")
def _apply(
    placement: StateSharding, params: Params, ring: RingState, rows: Params
) -> tuple[Params, Metrics]:
    strategy, timestamp = placement.strategy, placement.optimizer.exchange.timestamp
    shards = jax.tree.map(lambda x, like: from_rows(x[0], like.shape), rows, strategy.shards)
    updates = strategy.gather(timestamp(Phase.TRANSFER, shards))
    params = placement.stacked(optax.apply_updates(placement.local(params), updates))
    return timestamp(Phase.DONE, params), optimizer_metrics(ring)


def streamed(
    gradients: jax.stages.Wrapped, placement: StateSharding, offload: Offload, mapped: Function
) -> Streamed:
    """`gradients` is the first program, and `mapped` is `Setup.mapped`."""
    specs, each = placement.specs, NamedSharding(placement.mesh, P(ALL))
    update = functools.partial(_update, placement, offload)
    update = mapped(update, (specs, P(ALL), P()), (specs, P(ALL), P(ALL)))
    apply = functools.partial(_apply, placement)
    apply = mapped(apply, (specs.params, P(ALL), P(ALL)), (specs.params, P()))

    def update_piece(state: TrainState, piece: Piece, number: jax.Array) -> Tree:
        return update(state, fetched(piece), number)

    # With any of these left open, XLA gives a result the buffer of an argument in the other memory.
    own = jax.tree.map(functools.partial(NamedSharding, placement.mesh), specs)
    host = placement.in_host_memory
    updating = jax.jit(
        update_piece,
        in_shardings=(own, host, None),
        out_shardings=(own, host, each),
        donate_argnums=(0, 1),
    )
    return Streamed(gradients, updating, jax.jit(apply, donate_argnums=0))
