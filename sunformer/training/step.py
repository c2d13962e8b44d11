"""The one training step, as each device runs it inside a `shard_map` over every mesh axis."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from sunformer.batch import AnyBatch
from sunformer.parallel import axes, comm_stream
from sunformer.parallel.axes import BATCH, EXPERT, SEQUENCE, TENSOR, TOKENS
from sunformer.parallel.optimizer import RingState
from sunformer.precision.markers import value_and_grad
from sunformer.precision.observers import Observers
from sunformer.precision.scaling import scaling_state
from sunformer.training.model_def import ModelDef
from sunformer.training.objectives import Metrics, Objective
from sunformer.training.state import StateSharding, TrainState
from sunformer.trees import Params, Tree, map_named

Step = Callable[[TrainState, AnyBatch, jax.Array], tuple[TrainState, Metrics]]


class Stages(NamedTuple):
    """The step's three parts. Between two of them, the devices add up a few numbers."""

    weigh: Callable[[TrainState, AnyBatch], jax.Array]
    gradients: Callable[[TrainState, AnyBatch, jax.Array], tuple[Metrics, Params, jax.Array]]
    update: Callable[[TrainState, Metrics, Params, jax.Array], tuple[TrainState, Metrics]]


def make_step(
    network: ModelDef,
    objective: Objective,
    placement: StateSharding,
    micro_batches: int = 1,
    wrap: Callable[[Stages], Stages] = lambda stages: stages,
) -> Step:
    """From a state, a batch and a wish to stop, which all devices learn, to the next state."""

    def weigh(state: TrainState, batch: AnyBatch) -> jax.Array:
        params = placement.local(state.params)
        return objective.count(network.on_device(placement, params, state.frozen, batch), batch)

    def gradients(state: TrainState, batch: AnyBatch, counts: jax.Array) -> Tree:
        def loss(params: Params, piece: AnyBatch, scales: Observers = None) -> Tree:
            model = network.on_device(placement, params, state.frozen, piece)
            return objective(model, piece, jnp.where(counts > 0, counts, 1), scales)

        params = placement.local(state.params)
        scales = placement.optimizer.scaling.scales(state.optimizer)
        (_, metrics), grads, stats = accumulate(
            lambda piece: value_and_grad(loss, has_aux=True)(params, scales, piece),
            batch,
            micro_batches,
        )
        return metrics, grads, stats

    def update(state: TrainState, metrics: Metrics, grads: Params, stats: jax.Array) -> Tree:
        state = apply_gradients(placement, state, grads, stats)
        return state, metrics | optimizer_metrics(state.optimizer)

    stages = wrap(Stages(weigh, gradients, update))

    def step(state: TrainState, batch: AnyBatch, stop: jax.Array) -> tuple[TrainState, Metrics]:
        totals = _total(jnp.append(stages.weigh(state, batch), stop), BATCH)  # in one message
        metrics, grads, stats = stages.gradients(state, batch, totals[:-1])
        state, metrics = stages.update(state, _total(metrics, TOKENS), grads, stats)
        return state, metrics | {"stop": axes.psum(totals[-1], (SEQUENCE, TENSOR))}

    return step


def _total(tree: Tree, over: tuple[str, ...]) -> Tree:
    return comm_stream.launch(lambda x: axes.psum(x, over), tree)


def optimizer_metrics(ring: RingState) -> Metrics:
    return {"grad_norm": ring.grad_norm[0], "scaling": scaling_state(ring)}


def summed_over_copies(placement: StateSharding, grads: Params) -> Params:
    """Over the expert and sequence axes, where a weight is not cut along them."""
    along = placement.layout.replicated_along
    return map_named(lambda name, x: axes.psum(x, along(name, (EXPERT, SEQUENCE))), grads)


@jax.named_scope("optimizer")
def apply_gradients(
    placement: StateSharding, state: TrainState, grads: Params, stats: jax.Array
) -> TrainState:
    """`grads` are this device's part of a sum over all the devices."""
    params, layout = placement.local(state.params), placement.layout
    chex.assert_trees_all_equal_shapes(grads, params)  # or an update would broadcast
    updates, optimizer = placement.optimizer.transformation.update(
        summed_over_copies(placement, grads),
        state.optimizer,
        params,
        stats=stats,
        grad_scale=layout.mesh.data,  # since it averages over the data axis
    )
    if state.pending is not None:
        return TrainState(
            state.params, optimizer, state.frozen, jax.tree.map(lambda x: x[None], updates)
        )
    return TrainState(
        placement.stacked(optax.apply_updates(params, updates)), optimizer, state.frozen
    )


def accumulate(function: Callable[[AnyBatch], Tree], batch: AnyBatch, pieces: int) -> Tree:
    """The sum of `function` over equal pieces of the batch, one at a time."""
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
