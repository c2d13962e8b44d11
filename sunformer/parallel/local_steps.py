"""Local steps, as in Streaming DiLoCo, as an optax transformation for one's own loop."""

import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sunformer.config.fields import OptimizerConfig
from sunformer.parallel import collectives
from sunformer.parallel.buckets import Transport
from sunformer.parallel.collectives import AxisName
from sunformer.parallel.optimizer import RingOptimizer, RingState
from sunformer.parallel.outer_loop import OuterLoop, OuterState, default_format
from sunformer.precision.markers import Scales
from sunformer.precision.master import PolicyState, find_states, shift_masters, upcast
from sunformer.trees import OptState, Params, Tree


class LocalStepsState(NamedTuple):
    inner_state: OptState
    outer: OuterState
    steps: jax.Array  # so far, with any that `inner` skipped

    @property
    def shared(self) -> Params:
        """Returns the weights that all groups share, as of each fragment's last exchange."""
        return self.outer.shared


class LocalSteps(optax.GradientTransformationExtraArgs):
    """An optax transformation for a mapped function, in which each group has its own weights."""

    _loop: OuterLoop
    _inner: Tree

    def scales(self, state: OptState) -> Scales:
        """Returns this group's loss scales, from the `with_loss_scaling` inside."""
        return self._inner.scales(state)

    def metrics(self, state: OptState) -> dict[str, dict[str, jax.Array]]:
        return self._inner.metrics(state)

    def explain(self, state: OptState) -> str | None:
        return self._inner.explain(state)

    def finish(self, state: LocalStepsState, params: Params) -> Params:
        """Exchanges all that the groups have yet to share, and returns the final weights."""
        params = optax.tree.add(upcast(params), state.outer.correction)

        def average(fragment: jax.Array, outer: OuterState) -> OuterState:
            return _exchanged(self._loop, params, outer, fragment, averages=True)

        return jax.lax.fori_loop(0, self._loop.fragments, average, state.outer).shared


def _exchanged(
    loop: OuterLoop, params: Params, state: OuterState, fragment: Tree, averages: bool = False
) -> OuterState:
    messages = loop.send(params, state.shared, fragment)
    owned, replies, _ = loop.exchange(state.owned, messages, fragment, averages=averages)
    return OuterState(*loop.receive(state.shared, messages, replies, fragment), owned)


def local_steps(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    steps: int,
    *,
    outer_learning_rate: float = OptimizerConfig.outer_learning_rate,
    outer_momentum: float = OptimizerConfig.outer_momentum,
    fragments: int = OptimizerConfig.fragments,
    transport: Transport = default_format,
) -> LocalSteps:
    """Lets each group take `steps` steps of `inner` between two exchanges of a weight (DiLoCo).

    Use it inside `pmap` or `shard_map(check_vma=False)`. The weights and every leaf of the state
    differ by group. `update(local_grads, state, params)` averages no gradient. The model is
    `state.shared`, and at the end `finish(state, params)`.

    Args:
      inner: any optimizer. Loss scaling, master weights and a ring over the inner axis go in it.
      axis_name: the axis over the groups, or a pair, outer first. The inner axis's devices must
        have equal weights, and each then sends a share of them.
      outer_learning_rate, outer_momentum: of the Nesterov step on the groups' mean change.
      fragments: the parts in which the weights leave, at even intervals; at most `steps` are used.
      transport: "int4", "int8", "bfloat16", "float32", or a function from a parameter's path to
        one. By default hidden matrices go in 4 bits, and embeddings and heads in 8.
    """
    for name, count in (("steps", steps), ("fragments", fragments)):
        if not (isinstance(count, numbers.Integral) and count > 0):
            raise ValueError(f"{name} must be a positive integer, got {count!r}")
    if not (outer_learning_rate > 0 and 0 <= outer_momentum < 1):
        raise ValueError(
            "outer_learning_rate must be positive, and outer_momentum at least 0 and below 1; "
            f"got {outer_learning_rate} and {outer_momentum}"
        )
    outer_axis, *others = collectives.axes_of(axis_name)
    if len(others) > 1:
        raise ValueError(f"axis_name must be one axis or a pair, got {axis_name!r}")
    if isinstance(inner, RingOptimizer) and outer_axis in collectives.axes_of(inner.axis_name):
        raise ValueError(f"the ring inside must not span the groups' axis, {outer_axis!r}")
    loop = OuterLoop(
        outer_axis,
        others[0] if others else None,
        int(steps),
        int(min(fragments, steps)),
        outer_learning_rate,
        outer_momentum,
        transport,
    )
    shift = inner.shift_masters if isinstance(inner, RingOptimizer) else shift_masters
    optimizer = optax.with_extra_args_support(inner)

    def init(params: Params) -> LocalStepsState:
        _require_mapped(axis_name)
        inner_state = optimizer.init(params)
        rings = find_states(inner_state, RingState)
        if not isinstance(inner, RingOptimizer) and find_states(rings, PolicyState):
            raise ValueError("a ring that keeps master weights must be directly inside local_steps")
        return LocalStepsState(inner_state, loop.init(params), jnp.zeros((), jnp.int32))

    def update(
        grads: Params, state: LocalStepsState, params: Params = None, **extra: Tree
    ) -> tuple[Params, LocalStepsState]:
        if params is None:
            raise ValueError("local_steps needs the weights: call update(grads, state, params)")
        _require_mapped(axis_name)
        updates, inner_state = optimizer.update(grads, state.inner_state, params, **extra)
        count = optax.safe_increment(state.steps)

        def exchange(updates: Params, inner_state: OptState, outer: OuterState) -> Tree:
            updates = optax.tree.add(updates, outer.correction)
            after = optax.apply_updates(params, updates)
            exchanged = _exchanged(loop, after, outer, loop.fragment_at(count))
            return updates, shift(inner_state, outer.correction), exchanged

        updates, inner_state, outer = jax.lax.cond(
            loop.is_due(count),
            exchange,
            lambda *same: same,
            upcast(updates),
            inner_state,
            state.outer,
        )
        return updates, LocalStepsState(inner_state, outer, count)

    transformation = LocalSteps(init, update)
    transformation._loop, transformation._inner = loop, inner
    return transformation


def _require_mapped(axis_name: AxisName) -> None:
    try:
        is_usable = not collectives.checks_variance(axis_name)
    except NameError:
        is_usable = False
    if not is_usable:
        raise ValueError(
            f"local_steps runs inside pmap or shard_map(check_vma=False) over the axis "
            f"{axis_name!r}, and so does its init"
        )
