"""Divides a batch's rows among the processes and devices of a mesh."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.data.batches import AnyBatch, Split
from sunformer.parallel.axes import ALL, BATCH
from sunformer.parallel.mesh import from_host


@dataclasses.dataclass(frozen=True)
class Feed:
    """A batch that the devices and micro-batches do not divide is padded with rows of no weight."""

    mesh: Mesh
    rows: int
    length: int
    micro_batches: int

    @property
    def groups(self) -> int:
        """Of devices. Those in one group have the same rows."""
        return math.prod(self.mesh.shape[axis] for axis in BATCH)

    @property
    def rows_at_once(self) -> int:
        """In one micro-batch on one device."""
        return -(-self.rows // (self.groups * self.micro_batches))

    @property
    def first_device(self) -> int:
        """This process's, by its index in the mesh."""
        return list(self.mesh.devices.flat).index(self.mesh.local_devices[0])

    def batch(self, split: Split, seed: int, step: int) -> AnyBatch:
        share, rows = self._share(split.rows, self.micro_batches)
        return self._joined(split.draw(seed, step, share), share, rows)

    def sweep(self, split: Split) -> Iterator[AnyBatch]:
        """All of a split, in batches of one micro-batch's size."""
        share, padded = self._share(rows := -(-split.rows // self.micro_batches))
        return (self._joined(batch, share, padded) for batch in split.sweep(rows, share))

    def stop_flags(self, stop: bool = False) -> np.ndarray | jax.Array:
        """Whether this process wants to stop, for all of them to learn."""
        stops = np.full(self.mesh.size, stop, np.float32)
        alone = jax.process_count() == 1
        return stops if alone else from_host(stops, NamedSharding(self.mesh, P(ALL)))

    def on_devices(self, batch: AnyBatch) -> AnyBatch:
        """Starts to copy a batch there."""
        return jax.device_put(batch, NamedSharding(self.mesh, P(BATCH)))

    def _share(self, rows: int, pieces: int = 1) -> tuple[range, int]:
        """This process's rows of a batch that is padded to equal pieces, and the number of all."""
        each = -(-rows // (self.groups * pieces)) * pieces
        local, together = len(self.mesh.local_devices), self.mesh.size // self.groups
        first, last = self.first_device // together, (self.first_device + local - 1) // together
        return range(first * each, (last + 1) * each), each * self.groups

    def _joined(self, batch: AnyBatch, share: range, rows: int) -> AnyBatch:
        def join(x: np.ndarray) -> jax.Array:
            def part(index: tuple[slice, ...] | None) -> np.ndarray:
                start, stop, _ = (index or [slice(None)])[0].indices(rows)
                return x[start - share.start : stop - share.start]

            sharding = NamedSharding(self.mesh, P(BATCH))
            return jax.make_array_from_callback((rows, *x.shape[1:]), sharding, part)

        return batch if jax.process_count() == 1 else jax.tree.map(join, batch)
