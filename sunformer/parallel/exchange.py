"""The communication of ZeRO and FSDP: reduce-scatters gradients, and all-gathers shards."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sunformer.errors import UserError
from sunformer.ops import wire
from sunformer.ops.dtypes import downcast
from sunformer.parallel import channels, collectives, stages
from sunformer.parallel.buckets import (
    Bucket,
    Transport,
    format_of,
    plan_buckets,
    plan_pipeline,
    widest_format,
)
from sunformer.parallel.collectives import AxisName, Collective, Ring, Xla
from sunformer.parallel.shards import Shape, from_rows, shard_of, shard_shape, to_rows
from sunformer.parallel.stateful import GradientExchange, StatefulCollective, StatefulReduction
from sunformer.parallel.timestamps import Timestamper, untimed
from sunformer.precision.master import upcast
from sunformer.trees import Function, Tree, by_name, map_named

_SMALL_ARRAY = 1 << 15  # elements
COLLECTIVES: dict[str, Collective | None] = {"ring": Ring(), "xla": Xla(), "replicated": None}
NETWORK_BUCKET_BYTES = 4 << 20
AnyCollective = Collective | StatefulCollective | GradientExchange


def default_bucket_bytes(collective: Collective | None) -> int:
    """Returns the bucket size: small between one process's CPU devices, and else 4 MB.

    Bucketing costs a copy, which buys little where a message is only another copy. A ring's buckets
    are large even there, since each is a loop to compile.
    """
    in_memory = jax.default_backend() == "cpu" and jax.process_count() == 1
    return 128 << 10 if in_memory and not isinstance(collective, Ring) else NETWORK_BUCKET_BYTES


class Block(NamedTuple):
    """The part of a parameter that the devices of one data axis share."""

    shape: Shape
    axis: str | None = None  # another mesh axis, which cuts its rows or its columns
    dimension: int = -1  # that it cuts, counted from the end


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Moves trees between their unsharded form and one device's shards, over the data axis."""

    axis_name: AxisName
    collective: Collective | None  # None: each device keeps everything
    bucket_bytes: int | None
    transport: Transport  # of gradients
    weight_transport: Transport = "float32"  # of updates
    others: tuple[str, ...] = ()  # more mesh axes, over which parameters may be cut
    copies: Callable[[str], int] = lambda _: 1  # of a parameter along those, by its name
    blocks: Mapping[str, Block] | None = None  # by name, if the optimizer is not given whole ones
    sliceable: bool = False  # the optimizer is known to run on slices, and needs no probe
    timestamp: Timestamper = untimed
    turn: Callable[[str], int] = lambda _: 0  # orders parameters as the forward pass uses them
    overlaps: bool = False  # the step sends while it computes
    stateful: StatefulReduction | None = None  # a user's, which takes the place of `reduce`

    @property
    def every_axis(self) -> tuple[str, ...]:
        return (*collectives.axes_of(self.axis_name), *self.others)

    def buckets(self, like: Tree, transport: Transport) -> list[Bucket]:
        """Plans a tree's buckets in forward order. Each can be sent as soon as its parts exist."""
        shapes = {name: x.shape for name, x in by_name(like).items()}
        shapes = {name: shapes[name] for name in sorted(shapes, key=self.turn)}
        count = jax.lax.axis_size(self.axis_name)
        size = self.bucket_bytes or default_bucket_bytes(self.collective)
        plan = plan_pipeline if self.overlaps else plan_buckets
        return plan(shapes, transport if count > 1 else "float32", count, size)

    def in_one_format(self, like: Tree) -> "Exchange":
        """Returns a copy that sends everything in the widest format that any matrix has."""
        return dataclasses.replace(
            self,
            transport=widest_format(self.transport, like),
            weight_transport=widest_format(self.weight_transport, like),
        )

    def local_shards(self, tree: Tree) -> Tree:
        if self.collective is None:
            return upcast(tree)
        count, index = jax.lax.axis_size(self.axis_name), jax.lax.axis_index(self.axis_name)
        return jax.tree.map(lambda x: shard_of(x, index, count), upcast(tree))

    def first_state(self, like: Tree) -> Tree:
        return self.stateful.init(like, self.axis_name) if self.stateful else None

    def reduce_with_state(self, grads: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Returns `reduce(grads)`, or a user's version of it, and the state that follows."""
        if not self.stateful:
            return self.reduce(grads), None
        if widest_format(self.transport, grads) != "float32":
            raise UserError(
                "a collective with state chooses its own formats; leave transport unset"
            )
        return self.stateful.reduce(upcast(grads), self.axis_name, state)

    def reduce(self, grads: Tree) -> Tree:
        """Reduce-scatters the gradients, and returns this device's float32 shards of the sum."""
        count = jax.lax.axis_size(self.axis_name)
        if (collective := self.collective) is None:
            grads = map_named(self._for_psum, grads)
            return upcast(collectives.psum(grads, self.axis_name))
        rows = {name: to_rows(x, count) for name, x in by_name(upcast(grads)).items()}
        shards: dict[str, jax.Array] = {}
        for bucket in reversed(self.buckets(grads, self.transport)):
            sender = collectives.with_transport(collective, bucket.format)
            scatter = self._as_one_transfer(collectives.reduce_scatter, sender)
            shards |= bucket.split(scatter(bucket.join(rows)))
        return map_named(lambda k, x: shards[k].reshape(shard_shape(x.shape, count)), grads)

    def _for_psum(self, name: str, gradient: jax.Array) -> jax.Array:
        if (format := format_of(self.transport, name, gradient.shape)) != "int8":
            return downcast(gradient, format)
        if jax.lax.axis_size(self.axis_name) > 1:
            raise UserError(collectives.INT8_NEEDS)
        return gradient

    def norm(self, shards: Tree) -> jax.Array:
        """Returns the global L2 norm of a sharded tree, counting replicated values once."""
        if self.collective is None and not self.others:
            return optax.tree.norm(_with_small_ones_joined(jax.tree.leaves(shards)))
        count = jax.lax.axis_size(self.axis_name)
        squares = (
            jnp.vdot(x, x) / self.copies(name) / (1 if x.ndim and self.collective else count)
            for name, x in by_name(shards).items()
        )
        return jnp.sqrt(collectives.psum(sum(squares), self.every_axis))

    def gather(self, shards: Tree, like: Tree) -> Tree:
        """All-gathers shards to `like`'s shapes. Even a shard's owner gets the rounded values."""
        if (collective := self.collective) is None:
            return shards

        gather = self._as_one_transfer(collectives.all_gather, collective)
        flat = {name: x.ravel() for name, x in by_name(shards).items()}
        rows: dict[str, jax.Array] = {}
        for bucket in self.buckets(like, self.weight_transport):
            joined = bucket.join(flat)
            messages = gather(wire.encode(joined, bucket.format))
            rows |= bucket.split(wire.decode(messages, bucket.format, len(joined)))
        return map_named(lambda name, x: from_rows(rows[name], x.shape), like)

    def _as_one_transfer(self, function: Function, collective: Collective) -> Function:
        """Binds a collective, so that a staged step runs all of its hops and sums on a channel."""
        bound = functools.partial(function, collective, axis_name=self.axis_name)
        is_staged = self.overlaps and channels.are_usable()
        sends = jax.lax.axis_size(self.axis_name) > 1
        return stages.as_one_transfer(bound) if is_staged and sends else bound


class Presharded(Exchange):
    """The exchange for FSDP (ZeRO-3), where weights stay sharded until a layer uses them."""

    def local_shards(self, tree: Tree) -> Tree:
        return upcast(tree)

    def reduce(self, grads: Tree) -> Tree:
        return upcast(grads)

    def gather(self, shards: Tree, like: Tree) -> Tree:
        return shards

    def gathered(self, name: str, shard: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """All-gathers a weight in float32. The backward pass reduce-scatters its gradient."""
        like = {name: jax.ShapeDtypeStruct(shape, jnp.float32)}
        gather = jax.custom_vjp(lambda x: Exchange.gather(self, x, like))
        gather.defvjp(lambda x: (gather(x), None), lambda _, g: (Exchange.reduce(self, g),))
        return gather({name: upcast(shard)})[name]


def make_exchange(
    axis_name: AxisName,
    collective: str | AnyCollective,
    bucket_bytes: int | None,
    transport: Transport,
    weight_transport: Transport = "float32",
) -> Exchange:
    if isinstance(collective, str):
        is_valid = collective in COLLECTIVES
    else:
        is_valid = isinstance(collective, Collective | GradientExchange)
    if not is_valid:
        raise ValueError(
            f"collective must be one of {', '.join(COLLECTIVES)}, or have the methods "
            f"reduce_scatter and all_gather, or init and all_reduce; got {collective!r}"
        )
    for name, format in (("transport", transport), ("weight_transport", weight_transport)):
        if not (callable(format) or format in wire.FORMATS):
            raise ValueError(
                f"{name} must be 'float32', 'bfloat16' or 'int8', got {format!r}; unscaled values "
                "need float32's range"
            )
    if bucket_bytes is not None and bucket_bytes < 1:
        raise ValueError(f"bucket_bytes must be positive, got {bucket_bytes}")
    chosen = COLLECTIVES[collective] if isinstance(collective, str) else collective
    axes = collectives.axes_of(axis_name)
    axis_name = axes if len(axes) > 1 else axes[0]
    stateful = None
    if isinstance(chosen, StatefulCollective | GradientExchange):
        stateful = StatefulReduction(chosen)
    sharding = chosen if isinstance(chosen, Collective) else None
    return Exchange(
        axis_name, sharding, bucket_bytes, transport, weight_transport, stateful=stateful
    )


def _with_small_ones_joined(arrays: list[jax.Array]) -> list[jax.Array]:
    """Concatenates the small arrays, since XLA would compile and launch a reduction for each."""
    small = [x.ravel() for x in arrays if x.size <= _SMALL_ARRAY]
    large = [x for x in arrays if x.size > _SMALL_ARRAY]
    return [*large, jnp.concatenate(small)] if small else large
