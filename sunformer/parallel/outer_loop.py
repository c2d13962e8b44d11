"""The outer loop of DiLoCo: groups that train by themselves, and exchange their progress.

All groups hold the same shared weights. A fragment at a time, each sends how far its own weights
have moved from those. The mean goes to the devices that own its slices, each of which takes a step
of Nesterov momentum and sends that back to all: a reduce-scatter and an all-gather, as in the ring.

A group's weights then gain the outer step and lose what it sent. So what quantization left out, and
what the group has learned since, stay in them and go next time: error feedback with no buffer.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sunformer.ops import wire
from sunformer.ops.muon import is_hidden_matrix
from sunformer.parallel.buckets import Bucket, Transport
from sunformer.parallel.shards import from_rows, shard_shape, to_rows
from sunformer.precision.master import upcast
from sunformer.trees import Params, Tree, by_name, map_named

Named = dict[str, jax.Array]
Number = jax.Array | int
OUTER_FORMATS = {32: "float32", 16: "bfloat16", 8: "int8", 4: "int4"}  # by bits a value


class OwnedState(NamedTuple):
    """The outer optimizer's state for this device's slice of each weight."""

    momentum: Params
    unsent: Params  # of its steps, for quantization's error


class OuterState(NamedTuple):
    shared: Params  # float32, and the same in every group
    correction: Params  # which the group's weights get when the next fragment leaves
    owned: OwnedState


def default_format(name: str) -> str:
    """Returns 4 bits for a hidden matrix, and 8 for an embedding or a head."""
    return "int4" if is_hidden_matrix(name, 2) else "int8"


@dataclasses.dataclass(frozen=True)
class OuterLoop:
    """The steps of an exchange, for use inside `shard_map` or `pmap`: send, exchange, receive.

    A fragment is one of equal parts of every weight, so that one program serves them all.
    """

    axis_name: str  # over the groups
    inner_axis: str | None  # over a group's devices, which share its sending
    period: int  # steps between two exchanges of a fragment
    fragments: int
    learning_rate: float
    momentum: float
    transport: Transport = default_format

    def is_due(self, step: Number) -> Tree:
        """Returns whether a fragment leaves after that step, counted from 1."""
        return step % self.period * self.fragments % self.period < self.fragments

    def fragment_at(self, step: Number) -> Number:
        return step % self.period * self.fragments // self.period

    def init(self, params: Params) -> OuterState:
        shared, devices = jax.tree.map(jnp.copy, upcast(params)), self._groups * self._group_size

        def blank_slices() -> Params:
            return jax.tree.map(lambda x: jnp.zeros(shard_shape(x.shape, devices)), shared)

        owned = OwnedState(blank_slices(), blank_slices())
        return OuterState(shared, optax.tree.zeros_like(shared), owned)

    def send(self, params: Params, shared: Params, fragment: Number) -> jax.Array:
        """Returns this device's messages (G, bytes), one for the owner in each of G groups."""
        position = jax.lax.axis_index(self.inner_axis) if self.inner_axis else 0
        moved = {}
        for name, x in by_name(optax.tree.sub(upcast(params), shared)).items():
            rows = to_rows(x, self._groups * self._group_size)
            rows = rows.reshape(self._groups, self._group_size, -1)[:, position]
            moved[name] = self._part(rows, fragment)
        return _encode(self._buckets(shared), moved)

    def exchange(
        self,
        owned: OwnedState,
        messages: jax.Array,
        fragment: Number,
        *,
        averages: jax.Array | bool = False,
        news: Sequence[jax.Array] = (),
    ) -> tuple[OwnedState, jax.Array, jax.Array]:
        """Takes the outer step, and returns the new state and every owner's replies (G, bytes).

        This alone crosses the links between groups. With `averages` the step is the
        groups' mean and no more. The third result (G, K) has every group's K bytes of `news`.
        """
        buckets = self._buckets(owned.momentum, are_slices=True)
        appended = jnp.broadcast_to(jnp.array(news, jnp.uint8), (self._groups, len(news)))
        arrived = self._all_to_all(jnp.concatenate([messages, appended], 1))
        arrived, heard = jnp.split(arrived, [messages.shape[1]], axis=1)
        moved = {k: x.mean(0) for k, x in _decode(buckets, arrived).items()}

        momentum, unsent = (
            {k: self._part(x.ravel(), fragment) for k, x in by_name(tree).items()} for tree in owned
        )
        nesterov = optax.trace(self.momentum, nesterov=True)
        directions, trace = nesterov.update(moved, optax.TraceState(momentum))
        steps = {
            name: jnp.where(averages, x, self.learning_rate * directions[name]) + unsent[name]
            for name, x in moved.items()
        }
        reply = _encode(buckets, {name: x[None] for name, x in steps.items()})
        unsent = {name: steps[name] - x[0] for name, x in _decode(buckets, reply).items()}
        momentum = optax.tree.where(averages, momentum, trace.trace)

        def written(old: Params, parts: Named) -> Params:
            def write(name: str, x: jax.Array) -> jax.Array:
                return self._with_part(x.ravel(), parts[name], fragment).reshape(x.shape)

            return map_named(write, old)

        replies = self._all_to_all(reply.repeat(self._groups, 0))
        owned = OwnedState(written(owned.momentum, momentum), written(owned.unsent, unsent))
        return owned, replies, heard

    def receive(
        self, shared: Params, messages: jax.Array, replies: jax.Array, fragment: Number
    ) -> tuple[Params, Params]:
        """Returns the new shared weights, and the correction of this group's."""
        buckets = self._buckets(shared)

        def whole(rows: jax.Array) -> Params:
            if self._group_size > 1:
                rows = jax.lax.all_gather(rows, self.inner_axis, axis=1).reshape(-1, rows.shape[1])
            parts = _decode(buckets, rows)

            def place(name: str, x: jax.Array) -> jax.Array:
                blank = to_rows(jnp.zeros_like(x), len(rows))
                return from_rows(self._with_part(blank, parts[name], fragment), x.shape)

            return map_named(place, shared)

        step = whole(replies)
        return optax.tree.add(shared, step), optax.tree.sub(step, whole(messages))

    def _all_to_all(self, rows: jax.Array) -> jax.Array:
        """Sends row i straight to group i, so that no partial sum is rounded on its way.

        It takes a permute for each distance round the ring, which a staged program can launch.
        """
        index, count = jax.lax.axis_index(self.axis_name), self._groups
        outgoing = jnp.roll(rows, -index, axis=0)
        arrived = [outgoing[0]]
        for distance in range(count - 1, 0, -1):
            pairs = [(x, (x + distance) % count) for x in range(count)]
            arrived.append(jax.lax.ppermute(outgoing[distance], self.axis_name, pairs))
        return jnp.roll(jnp.stack(arrived), index, axis=0)

    @property
    def _groups(self) -> int:
        return jax.lax.axis_size(self.axis_name)

    @property
    def _group_size(self) -> int:
        return jax.lax.axis_size(self.inner_axis) if self.inner_axis else 1

    def _buckets(self, like: Params, are_slices: bool = False) -> list[Bucket]:
        devices = 1 if are_slices else self._groups * self._group_size
        widths = {name: -(-x.size // devices) for name, x in by_name(like).items()}
        return self.plan(widths, {name: x.ndim for name, x in by_name(like).items()})

    def plan(self, widths: dict[str, int], ranks: dict[str, int]) -> list[Bucket]:
        """Returns a message's layout, for slices of those widths. Vectors go as float32."""
        by_format = collections.defaultdict[str, dict[str, int]](dict)
        for name, width in widths.items():
            format = self.transport if isinstance(self.transport, str) else self.transport(name)
            if format not in OUTER_FORMATS.values():
                raise ValueError(
                    f"transport must be one of {', '.join(OUTER_FORMATS.values())}; got {format!r}"
                )
            by_format[format if ranks[name] > 1 else "float32"][name] = -(-width // self.fragments)
        return [Bucket(format, parts) for format, parts in by_format.items()]

    def _split(self, rows: jax.Array) -> jax.Array:
        return wire.padded(rows, self.fragments).reshape(*rows.shape[:-1], self.fragments, -1)

    def _part(self, rows: jax.Array, fragment: Number) -> jax.Array:
        return self._split(rows)[..., fragment, :]

    def _with_part(self, rows: jax.Array, part: jax.Array, fragment: Number) -> jax.Array:
        parts = self._split(rows).at[..., fragment, :].set(part)
        return parts.reshape(*rows.shape[:-1], -1)[..., : rows.shape[-1]]


def _encode(buckets: list[Bucket], parts: Named) -> jax.Array:
    """Encodes rows of each parameter as rows of bytes, so that all formats go in one message."""
    encoded = [wire.encode(bucket.join(parts), bucket.format) for bucket in buckets]
    return jnp.concatenate([x.view(jnp.uint8) for x in encoded], axis=1)


def _decode(buckets: list[Bucket], messages: jax.Array) -> Named:
    widths = [sum(bucket.spans) for bucket in buckets]
    sizes = [wire.message_bytes(n, x.format) for n, x in zip(widths, buckets, strict=True)]
    parts = Named()
    for bucket, width, x in zip(buckets, widths, jax.lax.split(messages, sizes, 1), strict=True):
        message = x.view(wire.message_dtype(bucket.format))
        parts |= bucket.split(wire.decode(message, bucket.format, width))
    return parts
