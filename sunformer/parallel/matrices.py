"""Deals whole matrices to the devices that hold slices of them, for Muon's orthogonalization.

One all-to-all brings each device an equal share of the matrices, and another takes the results
back. So the optimizer's state stays sliced, as AdamW's is. Over N devices, the two send 1/N as much
as the matrices' reduce-scatter and all-gather do.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sunformer.ops import wire
from sunformer.ops.muon import Named, OfMatrices
from sunformer.parallel.buckets import Bucket, widest_format
from sunformer.parallel.exchange import Block, Exchange
from sunformer.parallel.shards import from_rows, to_rows


class _Group(NamedTuple):
    """Parameters whose blocks are alike, dealt out in turn from the device `first`."""

    block: Block
    names: list[str]
    first: int


@dataclasses.dataclass(frozen=True)
class WholeMatrices:
    """A `MapMatrices` for one mesh. `blocks` has each parameter's part on this data axis."""

    exchange: Exchange
    blocks: Mapping[str, Block]

    def __call__(self, function: OfMatrices, shards: Named) -> Named:
        devices = jax.lax.axis_size(self.exchange.axis_name) if self.exchange.collective else 1
        if devices == 1 or not shards:
            blocks = [self.blocks[name] for name in shards]
            held = [x.reshape(y.shape) for x, y in zip(shards.values(), blocks, strict=True)]
            results = zip(shards, _on_whole(function, held, blocks), strict=True)
            return {name: x.reshape(shards[name].shape) for name, x in results}

        groups = self._groups(list(shards), devices)
        format = widest_format(self.exchange.transport, shards)
        slices = [_dealt(group, shards, devices) for group in groups]
        stacks = [
            jax.vmap(from_rows, (1, None))(x, group.block.shape)
            for x, group in zip(self._all_to_all(slices, format), groups, strict=True)
        ]
        stacks = _on_whole(function, stacks, [group.block for group in groups])
        slices = [jax.vmap(to_rows, (0, None), 1)(x, devices) for x in stacks]
        mapped = Named()
        for group, x in zip(groups, self._all_to_all(slices, format), strict=True):
            for number, name in enumerate(group.names):
                own = x[(group.first + number) % devices, number // devices]
                mapped[name] = own.reshape(shards[name].shape)
        return mapped

    def _groups(self, names: list[str], devices: int) -> list[_Group]:
        """Groups the parameters. Each group goes on dealing where the last one stopped."""
        alike = collections.defaultdict[Block, list[str]](list)
        for name in names:
            alike[self.blocks[name]].append(name)
        groups, dealt = [], 0
        for block, members in alike.items():
            groups.append(_Group(block, members, dealt % devices))
            dealt += len(members)
        return groups

    def _all_to_all(self, arrays: list[jax.Array], format: str) -> list[jax.Array]:
        """Sends row i of each array (N, G, C) to device i, in one message."""
        padded = [wire.padded(x, wire.granule(format)) for x in arrays]
        rows = {str(number): x.reshape(len(x), -1) for number, x in enumerate(padded)}
        bucket = Bucket(format, {name: x.shape[1] for name, x in rows.items()})

        joined = bucket.join(rows)
        arrived = jax.lax.all_to_all(wire.encode(joined, format), self.exchange.axis_name, 0, 0)
        parts = bucket.split(wire.decode(arrived, format, joined.shape[1]))
        triples = zip(parts.values(), padded, arrays, strict=True)
        return [x.reshape(like.shape)[..., : sent.shape[-1]] for x, like, sent in triples]


def _dealt(group: _Group, shards: Named, devices: int) -> jax.Array:
    """Returns this device's slices (N, G, C) of each device's G matrices, padded with zeros."""
    slices = jnp.stack([shards[name].ravel() for name in group.names])
    slices = jnp.pad(slices, [(0, -len(slices) % devices), (0, 0)])
    by_device = slices.reshape(-1, devices, slices.shape[1]).swapaxes(0, 1)
    return jnp.roll(by_device, group.first, axis=0)


def _on_whole(
    function: OfMatrices, arrays: list[jax.Array], blocks: list[Block]
) -> list[jax.Array]:
    """Applies `function` to blocks that are gathered over the axis that cuts them, if any.

    Their rows or columns may then be in another order, which orthogonalization does not mind.
    """

    def gathered(x: jax.Array, block: Block) -> jax.Array:
        if block.axis is None:
            return x
        return jax.lax.all_gather(x, block.axis, axis=x.ndim + block.dimension, tiled=True)

    def own_part(x: jax.Array, block: Block) -> jax.Array:
        if block.axis is None:
            return x
        size = block.shape[block.dimension]
        start = size * jax.lax.axis_index(block.axis)
        return jax.lax.dynamic_slice_in_dim(x, start, size, x.ndim + block.dimension)

    return list(map(own_part, function(list(map(gathered, arrays, blocks))), blocks))
