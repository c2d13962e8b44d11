"""A step that sends while it computes.

Gradients leave in buckets as the backward pass makes them. The update stays in the state as each
device's shards, and the next step gathers it bucket by bucket, just ahead of its forward pass.
"""

import jax
import jax.numpy as jnp
import optax

from sunformer.batch import AnyBatch
from sunformer.parallel import axes, comm_stream
from sunformer.parallel.timestamps import Phase
from sunformer.training.objectives import Metrics
from sunformer.training.state import StateSharding, TrainState
from sunformer.training.step import Step
from sunformer.trees import unstacked


def overlapped(step: Step, placement: StateSharding) -> Step:
    timestamp = placement.optimizer.exchange.timestamp

    def run(state: TrainState, batch: AnyBatch, stop: jax.Array) -> tuple[TrainState, Metrics]:
        # The devices meet first, so that the wait for a late one is not taken for compute.
        met = axes.psum(timestamp(Phase.WAITING, jnp.zeros(())), axes.BATCH)
        pending, _ = timestamp(Phase.COMPUTE, (state.pending, met))
        with comm_stream.opened():
            state, metrics = step(catch_up(placement, state._replace(pending=pending)), batch, stop)
        return state._replace(pending=timestamp(Phase.DONE, state.pending)), metrics

    return run


@jax.named_scope("optimizer")
def catch_up(placement: StateSharding, state: TrainState) -> TrainState:
    """Inside the mapped step: with the pending update applied, and zeros in its place."""
    if state.pending is None:
        return state
    shards = unstacked(state.pending)
    updates = placement.strategy.gather(shards)
    params = optax.apply_updates(state.params, updates)
    return state._replace(params=params, pending=optax.tree.zeros_like(state.pending))
