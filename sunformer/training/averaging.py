"""An exponential moving average (EMA) of the weights, kept in the optimizer's state.

There it is float32, is sharded and offloaded like a moment, and passes over skipped steps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sunformer.ops.clip_and_skip import ClipAndSkip, with_clip_and_skip
from sunformer.trees import OptState, Params, Tree, select


class Average(NamedTuple):
    steps: jax.Array  # how many are in it
    weights: Params


class AveragedState(NamedTuple):
    average: Average
    inner_state: OptState


def with_ema(rule: optax.GradientTransformation, decay: float) -> ClipAndSkip:
    """Wraps an optimizer, and averages the weights after each of its steps.

    The average is debiased as Adam's moments are, so the initial weights have no part in it.
    """
    inner = with_clip_and_skip(rule)

    def init(params: Params) -> AveragedState:
        average = Average(jnp.zeros((), jnp.int32), jax.tree.map(jnp.copy, params))
        return AveragedState(average, inner.init(params))

    def update(
        grads: Params, state: AveragedState, params: Params, **extra: Tree
    ) -> tuple[Params, AveragedState]:
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
        count = optax.safe_increment(state.average.steps)
        share = (1 - decay) / (1 - decay**count)
        latest = optax.apply_updates(params, updates)
        average = Average(count, optax.incremental_update(latest, state.average.weights, share))
        if extra.get("skip") is not None:
            average = select(extra["skip"], state.average, average)
        return updates, AveragedState(average, inner_state)

    return ClipAndSkip(init, update)
