"""Moves trees between their unsharded form and one device's shards."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from sunformer.ops.dtypes import narrow
from sunformer.parallel import collectives
from sunformer.parallel.collectives import AxisName, Collective, Ring, Xla
from sunformer.parallel.shards import from_rows, in_buckets, shard_of, shard_shape, to_rows
from sunformer.parallel.timestamps import Timestamper, untimed
from sunformer.precision.master import widen
from sunformer.trees import Tree, by_name

COLLECTIVES: dict[str, Collective | None] = {"ring": Ring(), "xla": Xla(), "replicated": None}
NETWORK_BUCKET_BYTES = 4 << 20


def default_bucket_bytes() -> int:
    """Joining gradients costs a copy, which is worth little where a message is only another one."""
    in_memory = jax.default_backend() == "cpu" and jax.process_count() == 1
    return 128 << 10 if in_memory else NETWORK_BUCKET_BYTES


@dataclasses.dataclass(frozen=True)
class Exchange:
    axis_name: AxisName
    collective: Collective | None  # None: each device keeps everything
    bucket_bytes: int | None
    transport: str
    others: tuple[str, ...] = ()  # more mesh axes, over which parameters may be cut
    copies: Callable[[str], int] = lambda _: 1  # of a parameter along those, by its name
    elementwise: bool = False  # the optimizer is known to be so, and needs no probe
    timestamp: Timestamper = untimed

    @property
    def every_axis(self) -> tuple[str, ...]:
        return (*collectives.axes_of(self.axis_name), *self.others)

    def _bucket_columns(self) -> int:
        size = self.bucket_bytes or default_bucket_bytes()
        return size // (4 * jax.lax.axis_size(self.axis_name))

    def local_shards(self, tree: Tree) -> Tree:
        if self.collective is None:
            return widen(tree)
        count, index = jax.lax.axis_size(self.axis_name), jax.lax.axis_index(self.axis_name)
        return jax.tree.map(lambda x: shard_of(x, index, count), widen(tree))

    def reduce(self, grads: Tree) -> Tree:
        """This device's shards of the summed gradient, in float32."""
        leaves, structure = jax.tree.flatten(grads)
        count, collective = jax.lax.axis_size(self.axis_name), self.collective
        sent = [narrow(x, self.transport) for x in leaves]
        if collective is None:
            sums = jax.lax.psum(sent, self.axis_name)
        else:
            rows = in_buckets(
                lambda bucket: collectives.reduce_scatter(collective, bucket, self.axis_name),
                [to_rows(x, count) for x in sent],
                self._bucket_columns(),
            )
            sums = [
                row.reshape(shard_shape(x.shape, count)) for row, x in zip(rows, sent, strict=True)
            ]
        return jax.tree.unflatten(structure, widen(sums))

    def norm(self, shards: Tree) -> jax.Array:
        if self.collective is None and not self.others:
            return optax.tree.norm(shards)
        count = jax.lax.axis_size(self.axis_name)
        squares = (
            jnp.vdot(x, x) / self.copies(name) / (1 if x.ndim and self.collective else count)
            for name, x in by_name(shards).items()
        )
        return jnp.sqrt(jax.lax.psum(sum(squares), self.every_axis))

    def gather(self, shards: Tree, like: Tree) -> Tree:
        if (collective := self.collective) is None:
            return shards
        leaves, structure = jax.tree.flatten(like)
        rows = in_buckets(
            lambda bucket: collectives.all_gather(collective, bucket, self.axis_name),
            [x.ravel() for x in jax.tree.leaves(shards)],
            self._bucket_columns(),
        )
        return jax.tree.unflatten(structure, map(from_rows, rows, (x.shape for x in leaves)))


class Presharded(Exchange):
    """For weights that are kept as shards, and gathered where they are used."""

    def local_shards(self, tree: Tree) -> Tree:
        return widen(tree)

    def reduce(self, grads: Tree) -> Tree:
        return widen(grads)

    def gather(self, shards: Tree, like: Tree) -> Tree:
        return shards

    def gathered(self, shard: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """A weight in float32. The backward pass reduce-scatters its gradient."""
        like = jax.ShapeDtypeStruct(shape, jnp.float32)
        gather = jax.custom_vjp(lambda x: Exchange.gather(self, x, like))
        gather.defvjp(lambda x: (gather(x), None), lambda _, g: (Exchange.reduce(self, g),))
        return gather(widen(shard))


def make_exchange(
    axis_name: AxisName, collective: str | Collective, bucket_bytes: int | None, transport: str
) -> Exchange:
    named = isinstance(collective, str)
    if collective not in COLLECTIVES if named else not isinstance(collective, Collective):
        raise ValueError(
            f"collective must be one of {', '.join(COLLECTIVES)}, or have the methods "
            f"reduce_scatter and all_gather; got {collective!r}"
        )
    if transport not in ("float32", "bfloat16"):
        raise ValueError(
            f"transport must be 'float32' or 'bfloat16', got {transport!r}; unscaled gradients "
            "need float32's range"
        )
    if bucket_bytes is not None and bucket_bytes < 1:
        raise ValueError(f"bucket_bytes must be positive, got {bucket_bytes}")
    chosen = COLLECTIVES[collective] if isinstance(collective, str) else collective
    axes = collectives.axes_of(axis_name)
    return Exchange(axes if len(axes) > 1 else axes[0], chosen, bucket_bytes, transport)
