"""Divides a batch's rows among the processes and devices of a mesh."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.batch import AnyBatch, Batch, Packing
from sunformer.data.batches import Split
from sunformer.errors import UserError
from sunformer.parallel.axes import ALL, BATCH, CHIP, SEQUENCE
from sunformer.parallel.mesh import from_host, local_positions
from sunformer.parallel.sequence import by_device
from sunformer.trees import Tree


@dataclasses.dataclass(frozen=True)
class BatchLoader:
    """A data loader that shards each global batch over the mesh.

    A batch that the devices and micro-batches do not divide is padded with rows of no weight.
    """

    mesh: Mesh
    rows: int
    length: int
    micro_batches: int
    has_images: bool = False

    @property
    def groups(self) -> int:
        """Returns the number of data-parallel groups. The devices in one have the same rows."""
        return math.prod(self.mesh.shape[axis] for axis in BATCH)

    @property
    def micro_batch_rows(self) -> int:
        """Returns the number of rows in one micro-batch on one device."""
        return -(-self.rows // (self.groups * self.micro_batches))

    @property
    def specs(self) -> Tree:
        """Returns a batch's partition specs. Images may be large, so their patches are sharded."""
        if not self.has_images or self.mesh.shape[SEQUENCE] == 1:
            return P(BATCH)
        rows: Tree = P(BATCH)
        packing = Packing(gather_positions=rows, patches=cast(Tree, P(BATCH, SEQUENCE)))
        return Batch(rows, rows, rows, rows, packing)

    @property
    def first_device(self) -> int:
        """Returns the index in the mesh of this process's first device."""
        return local_positions(self.mesh)[0]

    def require_rows_for_each_chip(self) -> None:
        """Refuses a batch that leaves a group of local steps only padding to learn from."""
        chips = self.mesh.shape[CHIP]
        each = self.micro_batch_rows * self.micro_batches * self.groups // chips
        if each * (chips - 1) >= self.rows:
            raise UserError(
                f"a batch's {self.rows} rows leave none for the last of {chips} groups that take "
                "local steps; make train.batch_size a multiple of "
                f"{self.groups * self.micro_batches}"
            )

    def batch(self, split: Split, seed: int, step: int) -> AnyBatch:
        share, rows = self._local_rows(split.rows, self.micro_batches)
        return self._global_batch(split.get_batch(seed, step, share), share, rows)

    def eval_batches(self, split: Split) -> Iterator[AnyBatch]:
        """Yields all of a split, in batches of one micro-batch's size."""
        rows = -(-split.rows // self.micro_batches)
        share, padded = self._local_rows(rows)
        return (
            self._global_batch(batch, share, padded) for batch in split.eval_batches(rows, share)
        )

    def stop_flags(self, stop: bool = False) -> np.ndarray | jax.Array:
        """Returns a flag for each device, which tells the others if this process wants to stop."""
        stops = np.full(self.mesh.size, stop, np.float32)
        alone = jax.process_count() == 1
        return stops if alone else from_host(stops, NamedSharding(self.mesh, P(ALL)))

    def on_devices(self, batch: AnyBatch) -> AnyBatch:
        """Starts an asynchronous copy of a batch to the devices."""
        return jax.device_put(
            batch, jax.tree.map(functools.partial(NamedSharding, self.mesh), self.specs)
        )

    def _local_rows(self, rows: int, pieces: int = 1) -> tuple[range, int]:
        """Returns this process's rows of a batch padded to equal pieces, and the padded size."""
        each = -(-rows // (self.groups * pieces)) * pieces
        group_size = self.mesh.size // self.groups
        first = self.first_device // group_size
        last = (self.first_device + len(self.mesh.local_devices) - 1) // group_size
        return range(first * each, (last + 1) * each), each * self.groups

    def _global_batch(self, batch: AnyBatch, share: range, rows: int) -> AnyBatch:
        """Assembles the global batch of `rows` rows from this process's `share` of them."""

        def join(spec: P, x: np.ndarray) -> jax.Array:
            def part(index: tuple[slice, ...] | None) -> np.ndarray:
                own, *rest = index or [slice(None)]
                start, stop, _ = own.indices(rows)
                return x[start - share.start : stop - share.start, *rest]

            sharding = NamedSharding(self.mesh, spec)
            return jax.make_array_from_callback((rows, *x.shape[1:]), sharding, part)

        if isinstance(self.specs, Batch) and isinstance(batch, Batch):
            patches = by_device(np.asarray(batch.packing.patches), self.mesh.shape[SEQUENCE])
            batch = batch._replace(packing=batch.packing._replace(patches=patches))
        elif jax.process_count() == 1:
            return batch
        return jax.tree.map(join, jax.tree.broadcast(self.specs, batch), batch)
