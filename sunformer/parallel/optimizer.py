"""The ZeRO-style ring optimizer: reduce-scatter, update each device's shard, and all-gather."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.errors import UserError
from sunformer.ops.clip_and_skip import with_clip_and_skip
from sunformer.ops.sharding import vary_like
from sunformer.parallel import collectives
from sunformer.parallel.buckets import Transport, format_of
from sunformer.parallel.collectives import AxisName
from sunformer.parallel.exchange import AnyCollective, Exchange, make_exchange
from sunformer.parallel.mesh import stack_on, to_host
from sunformer.parallel.shards import Shape
from sunformer.parallel.strategies import Strategy, choose_strategy
from sunformer.parallel.timestamps import Phase
from sunformer.precision.markers import Scales
from sunformer.precision.master import PolicyState, find_states, upcast, with_policy
from sunformer.precision.observers import reports_fault
from sunformer.precision.scaling import LossScaling, blank_stats
from sunformer.trees import OptState, Params, Tree, by_name, select, stack_of_one, unstacked


class RingState(NamedTuple):
    """The sharded optimizer's state. Every leaf has a leading device axis."""

    inner_state: OptState
    grad_norm: jax.Array  # of the last step's mean gradient, before clipping
    skipped_steps: jax.Array  # for a gradient that was not finite
    exchange_state: Tree = None  # of a user's collective or exchange

    @classmethod
    def fresh(cls, inner_state: OptState, exchange_state: Tree = None) -> "RingState":
        norm, skipped = np.zeros((), np.float32), np.zeros((), np.int32)
        return cls(inner_state, norm, skipped, exchange_state)  # type: ignore[arg-type]


class Reduced(NamedTuple):
    """What the first part of an update gives the second."""

    shards: Tree  # this device's, of the summed gradient
    norm: jax.Array  # of the mean
    arguments: dict[str, Tree]  # the inner optimizer's extra ones
    exchange_state: Tree


class RingOptimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation for a mapped function, with helpers for use outside one.

    In the helpers, `params` is needed for its shapes alone, except in `init_on`.
    """

    _inner: optax.GradientTransformation
    _exchange: Exchange
    strategy: Callable[[Params, int], Strategy]  # for those parameters, on so many devices
    reduce: Callable[..., Reduced]  # the first part of `update`

    @property
    def axis_name(self) -> AxisName:
        return self._exchange.axis_name

    def shift_masters(self, state: RingState, offsets: Params) -> RingState:
        """Adds whole `offsets` to this device's master weights, if any, inside the map."""
        sharded = self.strategy(offsets, jax.lax.axis_size(self.axis_name))
        stacked = state.grad_norm.ndim > 0
        shifted = sharded.shift_masters(
            (unstacked(state) if stacked else state).inner_state, offsets
        )
        return state._replace(inner_state=stack_of_one(shifted) if stacked else shifted)

    def first_exchange_state(self, params: Params) -> Tree:
        """Returns this device's first state of a user's collective, or None, inside the map."""
        sharded = self.strategy(params, jax.lax.axis_size(self.axis_name))
        if not sharded.exchange.stateful:
            return None
        return sharded.exchange.first_state(jax.eval_shape(sharded.to_send, params))

    def scales(self, state: OptState) -> Scales:
        """Returns the loss scales of the `with_loss_scaling` inside."""
        return self._scaling.scales(state)

    def metrics(self, state: OptState) -> dict[str, dict[str, jax.Array]]:
        return self._scaling.metrics(state)

    def explain(self, state: OptState) -> str | None:
        return self._scaling.explain(state)

    @property
    def _scaling(self) -> LossScaling:
        if not isinstance(self._inner, LossScaling):
            raise ValueError(
                "this optimizer keeps no loss scales; build it as "
                "ring_sharded(with_loss_scaling(...), axis_name)"
            )
        return self._inner

    def init_on(self, mesh: Mesh | AbstractMesh, params: Params) -> RingState:
        """Builds the sharded state in place on `mesh`. The result serves `pmap` too."""
        split = P(self.axis_name)
        init = jax.shard_map(self.init, mesh=mesh, in_specs=P(), out_specs=split, check_vma=False)
        return jax.jit(init)(params)

    def unshard_state(self, state: RingState, params: Params) -> OptState:
        """Returns the inner optimizer's state as one device would have it, in NumPy, unpadded."""
        count, axes = state.grad_norm.size, state.grad_norm.ndim  # a pair of axes may be apart
        stacked = jax.tree.map(
            lambda x: to_host(x).reshape(count, *x.shape[axes:]), state.inner_state
        )
        return self.strategy(params, count).state.unshard(stacked)

    def shard_state(self, mesh: Mesh, state: OptState, params: Params) -> RingState:
        """Shards a state over a mesh of any size: the inverse of `unshard_state`.

        The `exchange_state` of a user's collective starts afresh.
        """
        wanted = by_name(jax.eval_shape(lambda x: self._inner.init(upcast(x)), params))
        for (path, like), x in zip(wanted.items(), jax.tree.leaves(state), strict=True):
            if np.shape(x) != like.shape:
                raise ValueError(f"the state has shape {np.shape(x)} at {path}, not {like.shape}")
        axis_name = self.axis_name
        count = math.prod(mesh.shape[axis] for axis in collectives.axes_of(axis_name))
        partition = self.strategy(params, count).state
        state = jax.tree.map(to_host, state)
        shards = {n: RingState.fresh(partition.shard(state, n)) for n in range(count)}
        sharded = stack_on(NamedSharding(mesh, P(axis_name)), shards, count)
        if not self._exchange.stateful:
            return sharded
        shapes = jax.eval_shape(upcast, params)
        first = jax.shard_map(
            lambda: stack_of_one(self.first_exchange_state(shapes)),
            mesh=mesh,
            in_specs=(),
            out_specs=P(axis_name),
            check_vma=False,
        )
        return sharded._replace(exchange_state=jax.jit(first)())


def _mesh_to_enter(axis_name: AxisName, arrays: Tree) -> AbstractMesh | None:
    """Returns None inside a map over the axis, and else the current mesh or that of the arrays."""
    with contextlib.suppress(NameError):
        jax.lax.axis_size(axis_name)
        return None
    of_arrays = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    for mesh in itertools.chain([jax.sharding.get_abstract_mesh()], of_arrays):
        if set(collectives.axes_of(axis_name)) <= set(mesh.axis_names):
            return mesh
    raise ValueError(
        f"a ring optimizer runs inside shard_map or pmap over the axis {axis_name!r}, or under "
        "jax.set_mesh; or build its state with optimizer.init_on(mesh, params)"
    )


def _require_local(grads: Params, axis_name: AxisName) -> None:
    axes = set(collectives.axes_of(axis_name))
    varying = (jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(grads))
    if collectives.checks_variance(axis_name) and not all(axes <= each for each in varying):
        raise ValueError(
            "these gradients are summed over the devices already, as with check_vma=True those of "
            f"replicated weights are; differentiate by jax.lax.pcast(params, {axis_name!r}, "
            "to='varying'), or use shard_map(check_vma=False), which collective='ring' needs anyway"
        )


def _require_masters(exchange: Exchange, params: Params, state: OptState) -> None:
    masters = {name for x in find_states(state, PolicyState) for name in by_name(x.master)}
    for name, x in by_name(params).items():
        if format_of(exchange.weight_transport, name, x.shape) != "float32" and name not in masters:
            raise ValueError(
                f"weight_transport rounds the update of {name}, which has no master weight; "
                "wrap the optimizer in with_policy(optimizer, policy, keep_masters=True)"
            )


def ring_sharded(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    *,
    max_grad_norm: float | None = None,
    collective: str | AnyCollective = "ring",
    bucket_bytes: int | None = None,
    transport: Transport = "float32",
    weight_transport: Transport = "float32",
) -> RingOptimizer:
    """Runs `inner` on 1/N of the parameters on each of N devices, inside `shard_map` or `pmap`.

    This shards the optimizer's state as ZeRO-1 does. `update(local_grads, state, params)` averages
    the gradients over the axis, and returns whole float32 updates. If a gradient is not finite on
    any device, all skip the step. Outside a map, `init` and `update` enter the mesh of
    `jax.set_mesh` by themselves, as `nnx.Optimizer` needs.

    Args:
      inner: if it is element-wise, it sees float32 slices with their parameters' paths and ranks.
        So does `sunformer.muon`. If not, as with LAMB, each device gets whole tensors, and it must
        not combine different ones. `with_loss_scaling` and `with_policy` go inside, and `stats` is
        summed for them.
      axis_name: a mapped axis, or a pair, outer first, for a ring at each of two levels.
      max_grad_norm: clips the mean gradient by its global norm.
      collective: "ring", "xla", "replicated" (no sharding), a `Ring`, or your own `Collective`,
        `StatefulCollective` or `GradientExchange`.
      bucket_bytes: small gradients are joined into messages of up to this size, in float32. The
        default is 4 MB, or 128 KB between one process's CPU devices.
      transport: of the gradients: "float32", "bfloat16", "int8", or a function from a parameter's
        path to one of those. Sums are float32, and each hop rounds the sum that it sends.
      weight_transport: the same, for the updates. A narrow one needs master weights to correct its
        error from: put `with_policy(..., keep_masters=True)` inside.
    """
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be positive or None, got {max_grad_norm}")
    exchange = make_exchange(axis_name, collective, bucket_bytes, transport, weight_transport)
    return sharded_optimizer(exchange, inner, max_grad_norm)


def sharded_optimizer(
    exchange: Exchange, inner: optax.GradientTransformation, max_grad_norm: float | None
) -> RingOptimizer:
    """Builds the optimizer that `ring_sharded` describes, on a given `Exchange`."""
    axis_name, optimizer = exchange.axis_name, with_clip_and_skip(inner)

    @functools.cache
    def plan(structure: jax.tree_util.PyTreeDef, shapes: tuple[Shape, ...], count: int) -> Strategy:
        params = structure.unflatten(jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes)
        state = jax.eval_shape(optimizer.init, params)
        if max_grad_norm is not None and find_states(state, optax.MultiStepsState):
            raise UserError(
                "max_grad_norm would clip each micro-batch before optax.MultiSteps added them up; "
                "turn it off, or sum their gradients before update, as train.micro_batches does"
            )
        if blank_stats(state) is not None and not isinstance(inner, LossScaling):
            raise ValueError(
                "devices must skip together: put with_loss_scaling directly inside ring_sharded, "
                "and other transformations inside that"
            )
        _require_masters(exchange, params, state)
        return choose_strategy(optimizer, exchange, params, count)

    def strategy(params: Params, count: int) -> Strategy:
        leaves, structure = jax.tree.flatten(params)
        return plan(structure, tuple(map(np.shape, leaves)), count)

    def with_device_axis(state: RingState) -> RingState:
        return vary_like(stack_of_one(state), jax.lax.axis_index(axis_name))

    def init(params: Params) -> RingState:
        if mesh := _mesh_to_enter(axis_name, params):
            return transformation.init_on(mesh, params)
        inner_state = strategy(params, jax.lax.axis_size(axis_name)).init(params)
        exchange_state = transformation.first_exchange_state(params)
        return with_device_axis(RingState.fresh(inner_state, exchange_state))

    def reduce(grads: Params, grad_scale: float, before: Tree = None, **extra: Tree) -> Reduced:
        count = jax.lax.axis_size(axis_name)
        sharded = strategy(grads, count)
        shards, after = sharded.exchange.reduce_with_state(sharded.to_send(grads), before)
        shards = exchange.timestamp(Phase.WAITING, shards)
        if extra.get("stats") is not None:
            extra["stats"] = collectives.psum(extra["stats"], exchange.every_axis)
        # The factor is applied in the optimizer's own pass.
        factor: float | jax.Array = grad_scale / count
        norm = exchange.timestamp(Phase.COMPUTE, sharded.exchange.norm(shards)) * factor
        skip = ~jnp.isfinite(norm)
        if sharded.exchange.stateful:  # which may have kept a NaN back, and would for ever
            faults = ~jnp.isfinite(optax.tree.norm(upcast(grads)))
            skip |= collectives.psum(faults.astype(jnp.float32), exchange.every_axis) > 0
        if max_grad_norm is not None:
            factor *= jnp.minimum(max_grad_norm / norm, 1)
        if extra.get("stats") is not None:
            skip |= reports_fault(extra["stats"])
        arguments = dict(grad_scale=factor, skip=skip, **extra)
        return Reduced(shards, norm, arguments, select(skip, before, after))

    def update(
        grads: Params,
        state: RingState,
        params: Params = None,
        *,
        grad_scale: float = 1,
        **extra: Tree,
    ) -> tuple[Params, RingState]:
        if mesh := _mesh_to_enter(axis_name, state):  # so every device has the whole gradient
            mapped = jax.shard_map(
                lambda grads, state, params, extra: update(grads, state, params, **extra),
                mesh=mesh,
                in_specs=(P(), P(axis_name), P(), P()),
                out_specs=(P(), P(axis_name)),
                check_vma=False,
            )
            return jax.jit(mapped)(grads, state, params, extra | {"grad_scale": grad_scale})
        _require_local(grads, axis_name)
        if state.grad_norm.size != 1:
            raise ValueError(f"got every device's state; map it with the spec P({axis_name!r})")
        stacked = state.grad_norm.ndim > 0  # pmap takes the device axis off, and shard_map does not
        before = unstacked(state) if stacked else state

        sharded = strategy(grads, jax.lax.axis_size(axis_name))
        shards, norm, arguments, kept = reduce(grads, grad_scale, before.exchange_state, **extra)
        updates, inner_state = sharded.update(shards, before.inner_state, params, **arguments)

        after = RingState(inner_state, norm, before.skipped_steps + arguments["skip"], kept)
        if not exchange.overlaps:  # or the next step gathers them
            updates = sharded.gather(exchange.timestamp(Phase.TRANSFER, updates))
        return updates, with_device_axis(after) if stacked else after

    transformation = RingOptimizer(init, update)
    transformation._inner, transformation._exchange = optimizer, exchange
    transformation.strategy, transformation.reduce = strategy, reduce
    return transformation


def ring_adamw(
    learning_rate: optax.ScalarOrSchedule,
    *args: Any,
    axis_name: AxisName,
    max_grad_norm: float | None = None,
    collective: str | AnyCollective = "ring",
    bucket_bytes: int | None = None,
    transport: Transport = "float32",
    weight_transport: Transport = "float32",
    **kwargs: Any,
) -> RingOptimizer:
    """Returns AdamW with its state sharded over `axis_name`.

    It is `ring_sharded(optax.adamw(learning_rate, *args, **kwargs), axis_name, ...)`. With a narrow
    `weight_transport` it keeps master weights too.
    """
    inner = optax.adamw(learning_rate, *args, **kwargs)
    if weight_transport != "float32":
        inner = with_policy(inner, "float32", keep_masters=True)
    return ring_sharded(
        inner,
        axis_name,
        max_grad_norm=max_grad_norm,
        collective=collective,
        bucket_bytes=bucket_bytes,
        transport=transport,
        weight_transport=weight_transport,
    )
