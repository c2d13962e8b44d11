"""An updater that overlaps communication with computation.

Gradients leave in buckets as the backward pass makes them. The update stays in the state as each
device's shards, and the next step gathers it bucket by bucket, just ahead of its forward pass.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sunformer.parallel import axes, comm_stream
from sunformer.parallel.timestamps import Phase
from sunformer.training.losses import Metrics
from sunformer.training.state import TrainState
from sunformer.training.updater import Updater, optimizer_metrics
from sunformer.trees import OptState, Params, Tree, stack_of_one, unstacked


class OverlappedUpdater(Updater):
    """An updater that defers the all-gather. Its state is the shards of the pending update."""

    defers_update = True
    times_whole_step = True

    def split_state(self, inner_state: OptState) -> tuple[OptState, Tree]:
        shards = self.sharding.strategy.shards
        return inner_state, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shards)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return comm_stream.opened()

    def before_forward(self, state: TrainState) -> TrainState:
        # The devices meet first, so that the wait for a late one is not taken for compute.
        met = axes.psum(self.timestamp(Phase.WAITING, jnp.zeros(())), axes.BATCH)
        pending, _ = self.timestamp(Phase.COMPUTE, (state.updater, met))
        return self.flush(state._replace(updater=pending))

    def update(
        self, state: TrainState, metrics: Metrics, grads: Params, stats: jax.Array
    ) -> tuple[TrainState, Metrics]:
        with jax.named_scope("optimizer"):
            shards, optimizer = self.optimizer_step(state, grads, stats)
        pending = self.timestamp(Phase.DONE, stack_of_one(shards))
        state = state._replace(optimizer=optimizer, updater=pending)
        return state, metrics | optimizer_metrics(optimizer)

    @jax.named_scope("optimizer")
    def flush(self, state: TrainState) -> TrainState:
        updates = self.sharding.strategy.gather(unstacked(state.updater))
        params = optax.apply_updates(state.params, updates)
        return state._replace(params=params, updater=optax.tree.zeros_like(state.updater))
