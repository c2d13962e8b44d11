"""Reduce-scatter, all-gather and all-reduce, for use inside `shard_map` or `pmap`.

Over N devices, device i owns row i of an (N, C) array. Over a pair of axes, outer first, devices
are numbered as `P(pair)` numbers them.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.errors import UserError
from sunformer.ops import wire
from sunformer.ops.dtypes import downcast
from sunformer.parallel.timestamps import Phase, timestamp
from sunformer.trees import Tree

AxisName = str | tuple[str, ...]
_MOST_SELECTED = 4  # rows; a choice among so few is fused into its reader, and copies nothing
INT8_NEEDS = "gradients can travel in int8 only with the collective 'ring' or 'xla'"


@runtime_checkable
class Collective(Protocol):
    """The protocol of a reduce-scatter and an all-gather over one named axis.

    A pair of axes takes one call for each.
    """

    def reduce_scatter(self, x: jax.Array, axis_name: str) -> jax.Array:
        """Returns this device's row (C,) of x (N, C), summed over the devices."""

    def all_gather(self, x: jax.Array, axis_name: str) -> jax.Array:
        """Returns every device's x (C,), stacked as (N, C)."""


def axes_of(axis_name: AxisName) -> tuple[str, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def reduce_scatter(collective: Collective, x: jax.Array, axis_name: AxisName) -> jax.Array:
    """Reduce-scatters (N, C) to (C,), inner axis first, so that slow outer links carry less."""
    for axis in reversed(axes_of(axis_name)):
        size, width = jax.lax.axis_size(axis), x.shape[1]
        if size > 1:
            rows = x.reshape(-1, size, width).swapaxes(0, 1).reshape(size, -1)
            x = collective.reduce_scatter(rows, axis).reshape(-1, width)
    return x[0]


def all_gather(collective: Collective, x: jax.Array, axis_name: AxisName) -> jax.Array:
    """All-gathers (C,) to (N, C), outer axis first."""
    width, x = len(x), x[None]
    for axis in axes_of(axis_name):
        if (size := jax.lax.axis_size(axis)) > 1 or checks_variance(axis):
            rows = collective.all_gather(x.ravel(), axis)
            x = rows.reshape(size, -1, width).swapaxes(0, 1).reshape(-1, width)
    return x


def psum(tree: Tree, axis_name: AxisName) -> Tree:
    """All-reduces a tree. XLA would copy it even over one device, which only its type may need."""
    is_needed = jax.lax.axis_size(axis_name) > 1 or checks_variance(axis_name)
    return jax.lax.psum(tree, axis_name) if is_needed else tree


def checks_variance(axis_name: AxisName) -> bool:
    """Returns whether this is traced inside `shard_map(check_vma=True)`."""
    return bool(jax.typeof(jax.lax.axis_index(axis_name)).manual_axis_type.varying)


@dataclasses.dataclass(frozen=True)
class Xla:
    """The compiler's own collectives. Narrow rows go straight to their owner, which sums them."""

    transport: str = "float32"

    def reduce_scatter(self, x: jax.Array, axis_name: str) -> jax.Array:
        if self.transport == "float32":
            return jax.lax.psum_scatter(x, axis_name)
        rows = jax.lax.all_to_all(wire.encode(x, self.transport), axis_name, 0, 0)
        return wire.decode(rows, self.transport, x.shape[1]).sum(0)

    def all_gather(self, x: jax.Array, axis_name: str) -> jax.Array:
        to = "invarying" if checks_variance(axis_name) else "varying"
        return jax.lax.all_gather(x, axis_name, to=to)


@dataclasses.dataclass(frozen=True)
class _Direction:
    """One way round a ring."""

    axis_name: str
    order: tuple[int, ...]
    on_arrival: Callable[[jax.Array], jax.Array]
    duplex: bool

    def send(self, x: jax.Array) -> jax.Array:
        """Sends x to the next device in the ring, and returns what the previous one sent."""
        if self.duplex and len(self.order) == 2:
            return self._swap(x)
        pairs = list(zip(self.order, self.order[1:] + self.order[:1], strict=True))
        # XLA's CPU would widen a 16-bit float to send it.
        sent = jax.lax.bitcast_convert_type(x, jnp.uint16) if x.dtype.itemsize == 2 else x
        arrived = jax.lax.ppermute(sent, self.axis_name, pairs)
        arrived = self.on_arrival(arrived)
        return jax.lax.bitcast_convert_type(arrived, x.dtype) if x.dtype.itemsize == 2 else arrived

    def _swap(self, x: jax.Array) -> jax.Array:
        """Swaps x between two devices, as a reduce-scatter of its bits with zeros.

        Gloo's permute asks for the other's message only behind its own, on the same connection, so
        the two would take turns on the link.
        """
        bits = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
        is_other = jnp.arange(2)[:, None] != jax.lax.axis_index(self.axis_name)
        rows = jnp.where(is_other, bits[None], 0)
        total = jax.lax.psum_scatter(rows, self.axis_name)
        return jax.lax.bitcast_convert_type(self.on_arrival(total), x.dtype)

    def gather(self, x: jax.Array) -> jax.Array:
        """All-gathers x with nothing between the hops, and sorts the rows at the end."""
        arrivals, owners = [x], [jax.lax.axis_index(self.axis_name)]
        for _ in self.order[1:]:
            arrivals.append(self.send(arrivals[-1]))
            owners.append(self.before(owners[-1]))
        if len(arrivals) > _MOST_SELECTED:
            return jnp.stack(arrivals)[jnp.argsort(jnp.stack(owners))]
        rows, indices = arrivals[-1][None], jnp.arange(len(arrivals))[:, None]
        for owner, arrived in zip(owners[:-1], arrivals[:-1], strict=True):  # so none runs early
            rows = jnp.where(indices == owner, arrived[None], rows)
        return rows

    def before(self, index: jax.Array) -> jax.Array:
        """Returns the index of the device that sends to that one."""
        size = len(self.order)
        if self.order == tuple(range(size)):
            return jax.lax.rem(index + (size - 1), size)
        return jnp.asarray(np.roll(self.order, 1)[np.argsort(self.order)])[index]


def _row(x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Ring:
    """Ring collectives on `lax.ppermute`. Each takes N - 1 hops, in a loop compiled once.

    Every method also takes a pair of axes, outer first, and then runs a hierarchical ring.

    Attributes:
      order: the devices' indices in the order that messages pass, or such a list by axis name.
      both_directions: sends half of each message each way round.
      transport: "bfloat16" or "int8" rounds a partial sum to send it. Sums are then float32.
      duplex: lets a ring of two CPU processes send both ways at once. It costs two more copies.
      unrolled: takes the hops with no loop, as a staged step needs.
    """

    order: Sequence[int] | Mapping[str, Sequence[int]] | None = None
    both_directions: bool = False
    transport: str = "float32"
    duplex: bool = False
    unrolled: bool = False

    def reduce_scatter(self, x: jax.Array, axis_name: AxisName) -> jax.Array:
        """Returns this device's row (C,) of x (N, C), summed over the devices."""
        if x.ndim != 2 or len(x) != jax.lax.axis_size(axis_name):
            raise ValueError(f"x must be a matrix with a row for each device, got {x.shape}")
        if isinstance(axis_name, tuple | list):
            return reduce_scatter(self, x, axis_name)
        if self.duplex and len(self._order(axis_name)) == 2 and self.transport == "float32":
            return self._on_arrival(jax.lax.psum_scatter(x, axis_name))  # which `_swap` would call

        def start(direction: _Direction, rows: jax.Array) -> Tree:
            owner = direction.before(jax.lax.axis_index(axis_name))
            return _row(rows, owner), owner

        def hop(direction: _Direction, rows: jax.Array, carry: Tree) -> Tree:
            total, owner = carry
            arrived = direction.send(wire.encode(total, self.transport))
            owner = direction.before(owner)
            return wire.decode(arrived, self.transport, rows.shape[1], _row(rows, owner)), owner

        return jnp.concatenate([total for total, _ in self._run_hops(x, axis_name, start, hop)])

    def all_gather(self, x: jax.Array, axis_name: AxisName) -> jax.Array:
        """Returns every device's x (C,), stacked as (N, C)."""
        if x.ndim != 1:
            raise ValueError(f"x must be a vector, got shape {x.shape}")
        if isinstance(axis_name, tuple | list):
            return all_gather(self, x, axis_name)
        order = self._order(axis_name)
        if self.unrolled or len(order) == 2:
            return jnp.concatenate(
                [way.gather(part) for way, part in self._halves(x, axis_name)], 1
            )

        def start(_: _Direction, row: jax.Array) -> Tree:
            return jax.lax.broadcast(row, [len(order)]), row, jax.lax.axis_index(axis_name)

        def hop(direction: _Direction, _: jax.Array, carry: Tree) -> Tree:
            rows, latest, owner = carry
            arrived, owner = direction.send(latest), direction.before(owner)
            return jax.lax.dynamic_update_index_in_dim(rows, arrived, owner, 0), arrived, owner

        return jnp.concatenate([rows for rows, *_ in self._run_hops(x, axis_name, start, hop)], 1)

    def all_reduce(self, x: jax.Array, axis_name: AxisName) -> jax.Array:
        """Sums an array of any shape over the devices, by a reduce-scatter and an all-gather."""
        size = jax.lax.axis_size(axis_name)
        rows = jnp.pad(x.ravel(), (0, -x.size % size)).reshape(size, -1)
        total = self.all_gather(self.reduce_scatter(rows, axis_name), axis_name)
        return total.ravel()[: x.size].reshape(x.shape)

    def _halves(self, x: jax.Array, axis_name: str) -> list[tuple[_Direction, jax.Array]]:
        """Splits `x`'s columns between the directions."""
        order, granule = self._order(axis_name), wire.granule(self.transport)
        half = -(-x.shape[-1] // (2 * granule)) * granule
        parts = jnp.split(x, [half], -1) if self.both_directions and half < x.shape[-1] else [x]
        directions = [
            _Direction(axis_name, each, self._on_arrival, self.duplex)
            for each in (order, order[::-1])
        ]
        return list(zip(directions, parts, strict=False))

    def _run_hops(
        self, x: jax.Array, axis_name: str, start: Callable[..., Tree], hop: Callable[..., Tree]
    ) -> list[Tree]:
        """Takes every hop in each direction, and returns what each carries at the end."""
        halves, count = self._halves(x, axis_name), jax.lax.axis_size(axis_name) - 1

        def hops(_: object, carry: list[Tree]) -> list[Tree]:
            return [hop(*each, y) for each, y in zip(halves, carry, strict=True)]

        carry = [start(*each) for each in halves]
        if count > 1 and not self.unrolled:
            return jax.lax.fori_loop(0, count, hops, carry)
        for number in range(count):
            carry = hops(number, carry)
        return carry

    def _on_arrival(self, message: jax.Array) -> jax.Array:
        return message

    def _order(self, axis_name: str) -> tuple[int, ...]:
        if checks_variance(axis_name):
            raise ValueError(
                "JAX types a ring's result as varying, so the ring needs pmap or "
                "shard_map(check_vma=False); collective='xla' also works with the check on"
            )
        devices = list(range(jax.lax.axis_size(axis_name)))
        order = self.order.get(axis_name) if isinstance(self.order, Mapping) else self.order
        if order is not None and sorted(order) != devices:
            raise ValueError(
                f"order must list each of the {len(devices)} devices of axis {axis_name!r} once, "
                f"got {list(order)}"
            )
        return tuple(map(int, devices if order is None else order))


class TimedRing(Ring):
    """A ring that writes a timestamp at each hop, which tells the trainer where a hang is."""

    def _on_arrival(self, message: jax.Array) -> jax.Array:
        return timestamp(Phase.HOP, message)


@dataclasses.dataclass(frozen=True)
class _Bfloat16Transport:
    """A wrapper that hands a user's collective bfloat16 rows, which it sums in that format."""

    collective: Collective

    def reduce_scatter(self, x: jax.Array, axis_name: str) -> jax.Array:
        return self.collective.reduce_scatter(downcast(x, "bfloat16"), axis_name).astype(x.dtype)

    def all_gather(self, x: jax.Array, axis_name: str) -> jax.Array:
        return self.collective.all_gather(x, axis_name)


def with_transport(collective: Collective, format: str) -> Collective:
    """Returns a collective like this one that sends partial sums in one of `wire.FORMATS`."""
    if format == "float32":
        return collective
    if isinstance(collective, Ring | Xla):
        collective = copy.copy(collective)  # a subclass may have a constructor of its own
        object.__setattr__(collective, "transport", format)
        return collective
    if format == "int8":
        raise UserError(INT8_NEEDS)
    return _Bfloat16Transport(collective)
