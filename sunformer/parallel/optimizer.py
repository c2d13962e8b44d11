"""The ring parallel optimizer: reduce-scatter, an update of each device's shard, and all-gather."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.ops.sharding import vary_like
from sunformer.ops.steering import steerable
from sunformer.parallel import collectives
from sunformer.parallel.collectives import AxisName, Collective
from sunformer.parallel.elementwise import require_elementwise, state_shapes
from sunformer.parallel.exchange import Exchange, make_exchange
from sunformer.parallel.mesh import from_host, to_host
from sunformer.parallel.shards import from_rows, shard_shape, to_rows
from sunformer.parallel.timestamps import Phase
from sunformer.precision.markers import Scales
from sunformer.precision.master import find_states, widen
from sunformer.precision.probes import reports_fault
from sunformer.precision.scaling import LossScaling, blank_stats
from sunformer.trees import Tree


class RingState(NamedTuple):
    """Every leaf has a leading device axis."""

    inner_state: optax.OptState
    grad_norm: jax.Array  # of the last step's mean gradient, before clipping
    skipped_steps: jax.Array  # for a gradient that was not finite


class RingOptimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation for a mapped function, with helpers for use outside one.

    In the helpers, `params` is needed for its shapes alone, except in `init_on`.
    """

    _inner: optax.GradientTransformation
    _exchange: Exchange

    def scales(self, state: optax.OptState) -> Scales:
        """As of the `with_loss_scaling` inside, like `metrics` and `explain`."""
        return self._scaling.scales(state)

    def metrics(self, state: optax.OptState) -> dict[str, dict[str, jax.Array]]:
        return self._scaling.metrics(state)

    def explain(self, state: optax.OptState) -> str | None:
        return self._scaling.explain(state)

    @property
    def _scaling(self) -> LossScaling:
        if not isinstance(self._inner, LossScaling):
            raise ValueError(
                "this optimizer keeps no loss scales; build it as "
                "ring_sharded(with_loss_scaling(...), axis_name)"
            )
        return self._inner

    def init_on(self, mesh: Mesh, params: Tree) -> RingState:
        """The state, built in place on `mesh`. It serves `pmap` too."""
        specs: dict[str, Any] = {"in_specs": P(), "out_specs": P(self._exchange.axis_name)}
        return jax.jit(jax.shard_map(self.init, mesh=mesh, check_vma=False, **specs))(params)

    def unshard_state(self, state: RingState, params: Tree) -> optax.OptState:
        """The inner optimizer's state as one device would have it, in NumPy and unpadded."""
        whole = jax.eval_shape(lambda x: self._inner.init(widen(x)), params)
        leaves = (
            from_rows(to_host(x), like.shape)  # where devices have all of it, takes the first
            for x, like in zip(*map(jax.tree.leaves, (state.inner_state, whole)), strict=True)
        )
        return jax.tree.unflatten(jax.tree.structure(whole), leaves)

    def shard_state(self, mesh: Mesh, state: optax.OptState, params: Tree) -> RingState:
        """The reverse of `unshard_state`, for a mesh of any size."""
        axis_name = self._exchange.axis_name
        count = math.prod(mesh.shape[axis] for axis in collectives.axes_of(axis_name))

        def spread(x: Any, shape: tuple[int, ...] | None = None) -> jax.Array:
            if shape is not None and np.shape(x) != shape:
                raise ValueError(f"the state has shape {np.shape(x)} for a parameter of {shape}")
            if shape is None or self._exchange.collective is None:
                rows = np.broadcast_to(x, (count, *np.shape(x)))
            else:
                rows = to_rows(np.asarray(x), count).reshape(count, *shard_shape(shape, count))
            return from_host(rows, NamedSharding(mesh, P(axis_name)))

        leaves, structure = jax.tree.flatten(state)
        shapes = state_shapes(self._inner, params)
        inner_state = jax.tree.unflatten(structure, map(spread, leaves, shapes))
        return RingState(inner_state, spread(np.float32(0)), spread(np.int32(0)))


def _require_mapped(axis_name: AxisName) -> None:
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"a ring optimizer runs inside shard_map or pmap over the axis {axis_name!r}; outside "
            "one, build its state with optimizer.init_on(mesh, params)"
        ) from None


def _require_local(grads: Tree, axis_name: AxisName) -> None:
    axes = set(collectives.axes_of(axis_name))
    varying = (jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(grads))
    if collectives.checks_variance(axis_name) and not all(axes <= each for each in varying):
        raise ValueError(
            "these gradients are summed over the devices already, as with check_vma=True those of "
            f"replicated weights are; differentiate by jax.lax.pcast(params, {axis_name!r}, "
            "to='varying'), or use shard_map(check_vma=False), which collective='ring' needs anyway"
        )


def ring_sharded(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    *,
    max_grad_norm: float | None = None,
    collective: str | Collective = "ring",
    bucket_bytes: int | None = None,
    transport: str = "float32",
) -> RingOptimizer:
    """Runs `inner` on 1/N of each parameter on each of N devices, inside `shard_map` or `pmap`.

    `update(local_grads, state, params)` averages the gradients over the axis, and returns whole
    float32 updates. If a gradient is not finite on any device, all skip the step.

    Args:
      inner: an element-wise optimizer. It sees float32 shards with their parameters' paths and
        ranks. `with_loss_scaling` and `with_policy` go inside, and `stats` is summed for them.
      axis_name: a mapped axis, or a pair, outer first, for a ring at each of two levels.
      max_grad_norm: clips the mean gradient by its global norm.
      collective: "ring", "xla", "replicated" (no sharding), a `Ring`, or your own `Collective`.
      bucket_bytes: small gradients are joined into messages of up to this size, in float32. The
        default is 4 MB, or 128 KB between one process's CPU devices.
      transport: "bfloat16" halves the gradients' bytes. Each hop then rounds the sum, for an error
        of at most N / 256 times the sum of the devices' magnitudes.
    """
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be positive or None, got {max_grad_norm}")
    return through(
        make_exchange(axis_name, collective, bucket_bytes, transport), inner, max_grad_norm
    )


def through(
    exchange: Exchange, inner: optax.GradientTransformation, max_grad_norm: float | None
) -> RingOptimizer:
    """`ring_sharded`, for any exchange."""
    axis_name, optimizer = exchange.axis_name, steerable(inner)

    def probe(params: Tree, extra: dict[str, Any]) -> None:
        state = jax.eval_shape(lambda x: optimizer.init(widen(x)), params)
        if max_grad_norm is not None and find_states(state, optax.MultiStepsState):
            raise ValueError(
                "max_grad_norm would clip each micro-batch before optax.MultiSteps added them up; "
                "sum their gradients yourself, and call update once"
            )
        stats = blank_stats(state)
        if stats is not None and not isinstance(inner, LossScaling):
            raise ValueError(
                "devices must skip together: put with_loss_scaling directly inside ring_sharded, "
                "and other transformations inside that"
            )
        scaling = {} if stats is None else {"stats": stats, "skip": jnp.array(False)}
        require_elementwise(optimizer, params, extra | scaling)

    def with_device_axis(state: RingState) -> RingState:
        stacked = jax.tree.map(lambda x: jnp.asarray(x)[None], state)
        return vary_like(stacked, jax.lax.axis_index(axis_name))

    def init(params: Tree) -> RingState:
        _require_mapped(axis_name)
        probe(widen(params), {"value": 1.0})  # the extra argument that optax's own may ask for
        inner_state = optimizer.init(exchange.local_shards(params))
        return with_device_axis(RingState(inner_state, jnp.float32(0), jnp.int32(0)))

    def update(
        grads: Tree, state: RingState, params: Tree = None, *, grad_scale: float = 1, **extra: Any
    ) -> tuple[Tree, RingState]:
        _require_mapped(axis_name)
        _require_local(grads, axis_name)
        if state.grad_norm.size != 1:
            raise ValueError(f"got every device's state; map it with the spec P({axis_name!r})")
        stacked = state.grad_norm.ndim > 0  # pmap takes the device axis off, and shard_map does not
        before = jax.tree.map(lambda x: x[0], state) if stacked else state

        shards = exchange.timestamp(Phase.WAITING, exchange.reduce(grads))
        # The factor is applied in the optimizer's own pass.
        factor: Any = grad_scale / jax.lax.axis_size(axis_name)
        norm = exchange.timestamp(Phase.COMPUTE, exchange.norm(shards)) * factor
        skip = ~jnp.isfinite(norm)
        if max_grad_norm is not None:
            factor *= jnp.minimum(max_grad_norm / norm, 1)
        if extra.get("stats") is not None:
            extra["stats"] = jax.lax.psum(extra["stats"], exchange.every_axis)
            skip |= reports_fault(extra["stats"])
        weights = None if params is None else exchange.local_shards(params)
        updates, inner_state = optimizer.update(
            shards, before.inner_state, weights, grad_scale=factor, skip=skip, **extra
        )

        after = RingState(inner_state, norm, before.skipped_steps + skip)
        whole = exchange.gather(exchange.timestamp(Phase.TRANSFER, updates), grads)
        return whole, with_device_axis(after) if stacked else after

    transformation = RingOptimizer(init, update)
    transformation._inner, transformation._exchange = optimizer, exchange
    return transformation


def ring_adamw(
    learning_rate: optax.ScalarOrSchedule,
    *args: Any,
    axis_name: AxisName,
    max_grad_norm: float | None = None,
    collective: str | Collective = "ring",
    bucket_bytes: int | None = None,
    transport: str = "float32",
    **kwargs: Any,
) -> RingOptimizer:
    """`ring_sharded(optax.adamw(learning_rate, *args, **kwargs), axis_name, ...)`."""
    return ring_sharded(
        optax.adamw(learning_rate, *args, **kwargs),
        axis_name,
        max_grad_norm=max_grad_norm,
        collective=collective,
        bucket_bytes=bucket_bytes,
        transport=transport,
    )
