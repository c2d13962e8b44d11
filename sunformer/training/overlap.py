"""An updater that overlaps communication with computation.

Gradients leave in buckets as the backward pass makes them. The update stays in the state as each
device's shards, and the next step gathers it bucket by bucket, just ahead of its forward pass.
On a CPU the step is staged to that end, and on an accelerator it is left to XLA's scheduler.
"""

import dataclasses
import functools

import jax
import numpy as np
import optax

from sunformer.parallel.staging import StagedStep
from sunformer.parallel.timestamps import Phase
from sunformer.training.losses import Metrics
from sunformer.training.state import TrainState
from sunformer.training.updater import BetweenSteps, StepDef, Updater, optimizer_metrics
from sunformer.trees import OptState, Params, Tree, stack_of_one, unstacked


class OverlappedUpdater(Updater):
    """An updater that defers the all-gather. Its state is the shards of the pending update."""

    def split_state(self, inner_state: OptState) -> tuple[OptState, Tree]:
        shards = self.sharding.strategy.shards
        return inner_state, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shards)

    def before_forward(self, state: TrainState) -> TrainState:
        return self.flush(state)

    def update(
        self, state: TrainState, metrics: Metrics, grads: Params, stats: jax.Array
    ) -> tuple[TrainState, Metrics]:
        metrics, grads, stats = self.timestamp(Phase.TRANSFER, (metrics, grads, stats))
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

    def between_steps(self, state: TrainState, timed: bool) -> BetweenSteps:
        return _Flushing(self.compile(self._flush.lower(state)))

    @functools.cached_property
    def _flush(self) -> jax.stages.Wrapped:
        specs = self.sharding.specs
        return jax.jit(self.sharding.mapped(self.flush, (specs,), specs), donate_argnums=0)


@dataclasses.dataclass(frozen=True)
class _Flushing(BetweenSteps):
    """Applies the pending update at a pause."""

    program: jax.stages.Compiled

    def flush(self, state: TrainState) -> TrainState:
        return self.program(state)


class StagedUpdater(OverlappedUpdater):
    """The same on a CPU, where the host launches each collective, and writes the timestamps."""

    times_whole_step = True

    def programs(self, step: StepDef) -> StagedStep:
        return StagedStep(step.function, self.sharding.mesh, *step.specs, timed=step.timed)
