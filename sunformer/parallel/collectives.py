"""Reduce-scatter, all-gather and all-reduce, for use inside `shard_map` or `pmap`.

Over N devices, device i owns row i of an (N, C) array. Over a pair of axes, outer first, devices
are numbered as `P(pair)` numbers them.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.parallel.timestamps import Phase, timestamp

AxisName = str | tuple[str, ...]


@runtime_checkable
class Collective(Protocol):
    """Two exchanges over one named axis. A pair of axes takes one call for each."""

    def reduce_scatter(self, x: jax.Array, axis_name: str) -> jax.Array:
        """From (N, C) to (C,): this device's row, summed over the devices."""

    def all_gather(self, x: jax.Array, axis_name: str) -> jax.Array:
        """From (C,) to (N, C): every device's row."""


def axes_of(axis_name: AxisName) -> tuple[str, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def reduce_scatter(collective: Collective, x: jax.Array, axis_name: AxisName) -> jax.Array:
    """Inner axis first, so that the slower outer links carry only a share."""
    for axis in reversed(axes_of(axis_name)):
        size, width = jax.lax.axis_size(axis), x.shape[1]
        if size > 1:
            rows = x.reshape(-1, size, width).swapaxes(0, 1).reshape(size, -1)
            x = collective.reduce_scatter(rows, axis).reshape(-1, width)
    return x[0]


def all_gather(collective: Collective, x: jax.Array, axis_name: AxisName) -> jax.Array:
    width, x = len(x), x[None]
    for axis in axes_of(axis_name):
        if (size := jax.lax.axis_size(axis)) > 1 or checks_variance(axis):
            rows = collective.all_gather(x.ravel(), axis)
            x = rows.reshape(size, -1, width).swapaxes(0, 1).reshape(-1, width)
    return x


def checks_variance(axis_name: AxisName) -> bool:
    """Whether this is inside `shard_map(check_vma=True)`."""
    return bool(jax.typeof(jax.lax.axis_index(axis_name)).manual_axis_type.varying)


class Xla:
    """The compiler's own collectives."""

    def reduce_scatter(self, x: jax.Array, axis_name: str) -> jax.Array:
        return jax.lax.psum_scatter(x, axis_name)

    def all_gather(self, x: jax.Array, axis_name: str) -> jax.Array:
        to = "invarying" if checks_variance(axis_name) else "varying"
        return jax.lax.all_gather(x, axis_name, to=to)


@dataclasses.dataclass(frozen=True)
class _Direction:
    """One way round a ring."""

    axis_name: str
    order: tuple[int, ...]
    arrived: Callable[[jax.Array], jax.Array]

    def send(self, x: jax.Array) -> jax.Array:
        pairs = list(zip(self.order, self.order[1:] + self.order[:1], strict=True))
        if x.dtype.itemsize != 2:
            return self.arrived(jax.lax.ppermute(x, self.axis_name, pairs))
        bits = jax.lax.bitcast_convert_type(x, jnp.uint16)  # or XLA's CPU widens it to send it
        return jax.lax.bitcast_convert_type(
            self.arrived(jax.lax.ppermute(bits, self.axis_name, pairs)), x.dtype
        )

    def behind(self, hops: jax.Array | int) -> jax.Array:
        """The device whose messages take `hops` hops to get here."""
        position = jnp.asarray(np.argsort(self.order))[jax.lax.axis_index(self.axis_name)]
        return jnp.asarray(self.order)[(position - hops) % len(self.order)]


def _row(x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(x, index, keepdims=False)


@dataclasses.dataclass(frozen=True)
class Ring:
    """Collectives on `lax.ppermute`. Each takes N - 1 hops, in a loop that is compiled once.

    Every method also takes a pair of axes, outer first, and then runs a ring at each level.

    Attributes:
      order: the devices' indices in the order that messages pass, or such a list by axis name.
      both_directions: sends half of each message each way round.
    """

    order: Sequence[int] | Mapping[str, Sequence[int]] | None = None
    both_directions: bool = False

    def reduce_scatter(self, x: jax.Array, axis_name: AxisName) -> jax.Array:
        """From (N, C) to (C,): this device's row, summed over the devices."""
        if x.ndim != 2 or len(x) != jax.lax.axis_size(axis_name):
            raise ValueError(f"x must be a matrix with a row for each device, got {x.shape}")
        if isinstance(axis_name, tuple | list):
            return reduce_scatter(self, x, axis_name)
        return self._go_round(
            x,
            axis_name,
            start=lambda way, rows: _row(rows, way.behind(1)),
            hop=lambda way, rows, total, n: way.send(total) + _row(rows, way.behind(n + 1)),
        )

    def all_gather(self, x: jax.Array, axis_name: AxisName) -> jax.Array:
        """From (C,) to (N, C): every device's row."""
        if x.ndim != 1:
            raise ValueError(f"x must be a vector, got shape {x.shape}")
        if isinstance(axis_name, tuple | list):
            return all_gather(self, x, axis_name)
        if len(order := self._order(axis_name)) == 2:  # one hop, which needs no buffer of rows
            is_local = jnp.arange(2)[:, None] == jax.lax.axis_index(axis_name)
            other = _Direction(axis_name, order, self._arrived).send(x)
            return jnp.where(is_local, x[None], other[None])

        def hop(way: _Direction, _: jax.Array, rows: jax.Array, n: jax.Array) -> jax.Array:
            arrived = way.send(_row(rows, way.behind(n - 1)))
            return jax.lax.dynamic_update_index_in_dim(rows, arrived, way.behind(n), 0)

        return self._go_round(
            x, axis_name, lambda way, row: jax.lax.broadcast(row, [len(way.order)]), hop
        )

    def all_reduce(self, x: jax.Array, axis_name: AxisName) -> jax.Array:
        """The sum over the devices of an array of any shape."""
        size = jax.lax.axis_size(axis_name)
        rows = jnp.pad(x.ravel(), (0, -x.size % size)).reshape(size, -1)
        total = self.all_gather(self.reduce_scatter(rows, axis_name), axis_name)
        return total.ravel()[: x.size].reshape(x.shape)

    def _go_round(
        self,
        x: jax.Array,
        axis_name: str,
        start: Callable[..., jax.Array],
        hop: Callable[..., jax.Array],
    ) -> jax.Array:
        """Splits `x`'s columns between the directions, and takes every hop in each."""
        order = self._order(axis_name)
        orders = [order, order[::-1]] if self.both_directions and x.shape[-1] > 1 else [order]
        ways = [_Direction(axis_name, each, self._arrived) for each in orders]
        lanes = list(zip(ways, jnp.array_split(x, len(ways), axis=-1), strict=True))
        results = jax.lax.fori_loop(
            1,
            len(order),
            lambda n, held: [hop(*lane, y, n) for lane, y in zip(lanes, held, strict=True)],
            [start(*lane) for lane in lanes],
        )
        return jnp.concatenate(results, axis=-1)

    def _arrived(self, message: jax.Array) -> jax.Array:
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
    """The trainer's, in which each hop is progress. That tells where in a ring a hang is."""

    def _arrived(self, message: jax.Array) -> jax.Array:
        return timestamp(Phase.HOP, message)
