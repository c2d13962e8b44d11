"""A user's collective or whole gradient exchange that keeps state, as error feedback does."""

import dataclasses
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from sunformer.parallel.collectives import AxisName
from sunformer.parallel.shards import shard_shape, to_rows
from sunformer.trees import Params, Tree, by_name, map_named


@runtime_checkable
class GradientExchange(Protocol):
    """The protocol of a whole exchange, like DDP's communication hook. Each device has a state."""

    def init(self, grads: Params) -> Tree:
        """Returns this device's first state, from zeros in the gradients' shapes."""

    def all_reduce(self, grads: Params, axis_name: AxisName, state: Tree) -> tuple[Params, Tree]:
        """Returns the sum of the devices' gradients, the same on each, and the new state."""


@runtime_checkable
class StatefulCollective(Protocol):
    """The protocol of a collective with a state for each parameter on each device."""

    def init(self, x: jax.Array) -> Tree:
        """Returns the first state, from zeros (N, C)."""

    def reduce_scatter(
        self, x: jax.Array, axis_name: AxisName, state: Tree
    ) -> tuple[jax.Array, Tree]:
        """Returns this device's row (C,) of x (N, C), summed over the devices, and a new state."""

    def all_gather(self, x: jax.Array, axis_name: str) -> jax.Array:
        """Returns every device's x (C,), stacked as (N, C)."""


@dataclasses.dataclass(frozen=True)
class StatefulReduction:
    """Runs either protocol on a tree of gradients.

    A collective gets one parameter at a time, so that no choice of buckets changes its state.
    """

    user: GradientExchange | StatefulCollective

    def init(self, like: Params, axis_name: AxisName) -> Tree:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), like)
        if not isinstance(self.user, StatefulCollective):
            return self.user.init(zeros)
        count = jax.lax.axis_size(axis_name)
        return {name: self.user.init(to_rows(x, count)) for name, x in by_name(zeros).items()}

    def reduce(self, grads: Params, axis_name: AxisName, state: Tree) -> tuple[Params, Tree]:
        """Returns the sum, or a collective's shards of it, and the new state."""
        if not isinstance(self.user, StatefulCollective):
            return _checked(self.user.all_reduce(grads, axis_name, state), grads, state)
        count = jax.lax.axis_size(axis_name)
        sums, after = {}, {}
        for name, x in by_name(grads).items():
            rows = to_rows(x, count)
            result = self.user.reduce_scatter(rows, axis_name, state[name])
            sums[name], after[name] = _checked(result, rows[0], state[name])
        return map_named(lambda k, x: sums[k].reshape(shard_shape(x.shape, count)), grads), after


def _checked(result: Tree, like: Tree, state: Tree) -> Tree:
    """Returns a user's sum and state, if they are shaped as they must be."""

    def described(tree: Tree) -> dict[str, str]:
        return {name: f"{x.dtype}{list(x.shape)}" for name, x in by_name(tree).items()}

    if not (isinstance(result, tuple) and len(result) == 2):
        raise ValueError("a collective that has init must return a pair: the sum, and its state")
    for what, got, wanted in zip(("sum", "state"), result, (like, state), strict=True):
        if described(got) != described(wanted):
            name = min(described(got).items() ^ described(wanted).items())[0]
            raise ValueError(
                f"the collective's {what} has {described(got).get(name, 'nothing')} at {name!r}, "
                f"and must have {described(wanted).get(name, 'nothing')}"
            )
    return result
