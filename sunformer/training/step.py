"""The one training step, as each device runs it inside a `shard_map` over every mesh axis."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from sunformer.batch import AnyBatch
from sunformer.parallel import axes
from sunformer.parallel.axes import BATCH, SEQUENCE, TENSOR, TOKENS
from sunformer.precision.markers import value_and_grad
from sunformer.precision.observers import Observers
from sunformer.training.losses import Metrics, TaskLoss
from sunformer.training.state import TrainState
from sunformer.training.updater import Updater
from sunformer.trees import Params, Tree

Step = Callable[[TrainState, AnyBatch, jax.Array], tuple[TrainState, Metrics]]


class LocalPasses(NamedTuple):
    """What a device computes from its own rows. Between the two, all devices add up the counts."""

    counts: Callable[[TrainState, AnyBatch], jax.Array]
    gradients: Callable[[TrainState, AnyBatch, jax.Array], tuple[Metrics, Params, jax.Array]]


def make_step(passes: LocalPasses, updater: Updater) -> Step:
    """Builds `step(state, batch, stop) -> (state, metrics)`, to run inside `shard_map`.

    `stop` is summed over the devices, so that every process stops at the same step.
    """

    def step(state: TrainState, batch: AnyBatch, stop: jax.Array) -> tuple[TrainState, Metrics]:
        with updater.scope():
            state = updater.before_forward(state)
            totals = axes.psum(jnp.append(passes.counts(state, batch), stop), BATCH)
            metrics, grads, stats = passes.gradients(state, batch, totals[:-1])
            state, metrics = updater.update(state, axes.psum(metrics, TOKENS), grads, stats)
            return state, metrics | {"stop": axes.psum(totals[-1], (SEQUENCE, TENSOR))}

    return step


def local_passes(loss: TaskLoss, micro_batches: int = 1) -> LocalPasses:
    """Builds the forward and backward passes, with gradient accumulation and loss scaling."""
    sharding = loss.sharding
    # A loss that compares examples gets them all, and runs its model in micro-batches itself.
    outer, inner = (1, micro_batches) if loss.task.couples_examples else (micro_batches, 1)

    def count(state: TrainState, batch: AnyBatch) -> jax.Array:
        return loss.count(loss.models(sharding.local(state.params), state, batch), batch)

    def gradients(state: TrainState, batch: AnyBatch, counts: jax.Array) -> Tree:
        def of_piece(params: Params, piece: AnyBatch, scales: Observers = None) -> Tree:
            return loss.mean(loss.models(params, state, piece), piece, counts, scales, None, inner)

        params = sharding.local(state.params)
        scales = sharding.optimizer.scaling.scales(state.optimizer)
        (_, metrics), grads, stats = accumulate(
            lambda piece: value_and_grad(of_piece, has_aux=True)(params, scales, piece),
            batch,
            outer,
        )
        return metrics, grads, stats

    return LocalPasses(count, gradients)


def accumulate(function: Callable[[AnyBatch], Tree], batch: AnyBatch, pieces: int) -> Tree:
    """Sums `function` over equal micro-batches, one at a time."""
    if pieces == 1:
        return function(batch)
    chex.assert_is_divisible(len(batch.keys), pieces)
    split = jax.tree.map(lambda x: x.reshape(pieces, -1, *x.shape[1:]), batch)
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], split))
    total, _ = jax.lax.scan(
        lambda total, piece: (optax.tree.add(total, function(piece)), None),
        optax.tree.zeros_like(shapes),
        split,
    )
    return total
