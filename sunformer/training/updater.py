"""What happens between a device's local gradients and the new weights."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import chex
import jax
import optax

from sunformer.ops import cuda
from sunformer.parallel import axes
from sunformer.parallel.axes import EXPERT, SEQUENCE
from sunformer.parallel.mesh import stack_on
from sunformer.parallel.optimizer import RingState
from sunformer.parallel.schedule import Schedule
from sunformer.parallel.timestamps import Phase
from sunformer.perf.caches import compile_for_this_rank
from sunformer.precision.scaling import scaling_state
from sunformer.training.losses import Metrics
from sunformer.training.state import StateSharding, TrainState
from sunformer.trees import Function, OptState, Params, Tree, map_named


class StepDef(NamedTuple):
    """A step as one device takes it, before it is mapped over the mesh and compiled."""

    function: Function
    specs: tuple[Tree, Tree]  # of its arguments and of its results
    timed: bool  # whether the run wants timestamps


def jit_step(step: Function) -> jax.stages.Wrapped:
    """Jits a step, and donates its first argument, the state."""
    return jax.jit(step, donate_argnums=0, compiler_options=cuda.compiler_options())


class BetweenSteps:
    """What the host does between two steps, for an updater that spreads its work over several."""

    def after(self, step: int, state: TrainState, metrics: Metrics) -> tuple[TrainState, Metrics]:
        """Follows that step, counted from 1."""
        return state, metrics

    def flush(self, state: TrainState) -> TrainState:
        """Returns a state with nothing under way, which hooks may read. All processes call it."""
        return state


class Updater:
    """Reduce-scatters the gradients, runs the optimizer on each shard, and all-gathers the update.

    A subclass may spread that over time or over programs. It keeps what it needs between steps in
    `TrainState.updater`, which has an entry for each device.
    """

    times_whole_step = False  # so that the passes need no timestamps of their own

    def __init__(self, sharding: StateSharding) -> None:
        self.sharding = sharding
        self.timestamp = sharding.optimizer.exchange.timestamp

    # Its state

    @property
    def state_sharding(self) -> jax.sharding.NamedSharding:
        return self.sharding.each_device

    def split_state(self, inner_state: OptState) -> tuple[OptState, Tree]:
        """Returns what stays in one device's optimizer state, and this updater's first state."""
        return inner_state, None

    def shard_state(self, inner_states: Mapping[int, OptState]) -> tuple[RingState, Tree]:
        """Puts the local devices' optimizer states on the mesh, split as `split_state` does."""
        each = {n: self.split_state(x) for n, x in inner_states.items()}
        rings = {n: RingState.fresh(inner) for n, (inner, _) in each.items()}
        own = {n: x for n, (_, x) in each.items()}
        return stack_on(self.sharding.each_device, rings), stack_on(self.state_sharding, own)

    def inner_state(self, state: TrainState) -> OptState:
        """Returns the optimizer's whole state, with an entry for each device."""
        return state.optimizer.inner_state

    def with_model_weights(self, state: TrainState) -> TrainState:
        """Returns a flushed state with the weights that validation is to score."""
        return state

    # Inside the mapped step

    def start(self, state: TrainState, weights: Params) -> TrainState:
        """Completes a run's first state, from its float32 weights."""
        return state

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that the step is traced in."""
        return contextlib.nullcontext()

    def before_forward(self, state: TrainState) -> TrainState:
        """Returns the state whose weights the forward pass reads."""
        return state

    def update(
        self, state: TrainState, metrics: Metrics, grads: Params, stats: jax.Array
    ) -> tuple[TrainState, Metrics]:
        """Takes an optimizer step. `grads` are this device's part of a sum over all of them."""
        metrics, grads, stats = self.timestamp(Phase.TRANSFER, (metrics, grads, stats))
        with jax.named_scope("optimizer"):
            updates, optimizer = self.optimizer_step(state, grads, stats)
            params = optax.apply_updates(self.sharding.local(state.params), updates)
        params = self.timestamp(Phase.DONE, self.sharding.stacked(params))
        state = state._replace(params=params, optimizer=optimizer)
        return state, metrics | optimizer_metrics(optimizer)

    def flush(self, state: TrainState) -> TrainState:
        """Puts any deferred update into the weights."""
        return state

    def optimizer_step(
        self, state: TrainState, grads: Params, stats: jax.Array
    ) -> tuple[Params, RingState]:
        """Returns the sharded optimizer's updates and its new state."""
        params = self.sharding.local(state.params)
        chex.assert_trees_all_equal_shapes(grads, params)  # or an update would broadcast
        return self.sharding.optimizer.transformation.update(
            self.summed_over_copies(grads),
            state.optimizer,
            params,
            stats=stats,
            grad_scale=self.sharding.layout.mesh.data,  # since it averages over the data axis
        )

    def summed_over_copies(self, grads: Params) -> Params:
        """Sums gradients over the expert and sequence axes, where a weight is not cut by them."""
        along = self.sharding.layout.replicated_along
        return map_named(lambda name, x: axes.psum(x, along(name, (EXPERT, SEQUENCE))), grads)

    # Around it

    def programs(self, step: StepDef) -> Tree:
        """Returns what is lowered, compiled and called as a whole step: here the jitted step."""
        return jit_step(self.sharding.mapped(step.function, *step.specs))

    def compile(self, lowered: Tree) -> Tree:
        """Compiles what `programs` was lowered to, or loads it from this rank's cache."""
        if isinstance(lowered, Schedule):
            return lowered.compile(compile_for_this_rank)
        devices = list(self.sharding.mesh.devices.flat)
        return jax.tree.map(lambda x: compile_for_this_rank(x, devices), lowered)

    def between_steps(self, state: TrainState, timed: bool) -> BetweenSteps:
        """Compiles what runs between steps. It is not left for later, when it looks like a hang."""
        return BetweenSteps()


def optimizer_metrics(ring: RingState) -> Metrics:
    return {"grad_norm": ring.grad_norm[0], "scaling": scaling_state(ring)}
