"""Predicts a training step on a machine, from the planner, schedule and dtypes of the real one."""

import collections
import dataclasses
import itertools
import math

from sunformer.analysis.footprint import Footprint
from sunformer.analysis.kernel_costs import Kernel
from sunformer.analysis.link_costs import RingCost, axis_seconds, exposed_share, ring_cost
from sunformer.analysis.machines import Machine
from sunformer.config.fields import Config, MeshConfig, check_mesh_settings
from sunformer.data.batches import Work
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture
from sunformer.models.sharding import Layout, fitting_sizes
from sunformer.ops.attention import Tiling, choose_tiling
from sunformer.ops.dtypes import dtype_of
from sunformer.ops.tiles import with_defaults
from sunformer.parallel.axes import EXPERT, TENSOR
from sunformer.tasks.masked_lm import MASKED_SHARE
from sunformer.training.efficiency import step_flops
from sunformer.training.trainer import make_trainer


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class CostModel:
    """One config on one kind of machine. It holds shapes alone, so any size of model will do.

    Its methods take a mesh whose `data` is known. Bytes are one device's.
    """

    def __init__(self, config: Config, machine: Machine, a: Architecture | None = None) -> None:
        mixed = {"precision.policy": machine.half_format} if config.boost in ("O2", "O3") else {}
        alone = dataclasses.replace(config, mesh=MeshConfig(data=1))
        self.machine, self._trainer = (
            machine,
            (trainer := make_trainer(alone, mixed, architecture=a)),
        )
        self.a, self.config = trainer.model_def.transformer, trainer.config
        self._footprint = Footprint(trainer)

    def predict(self, mesh: MeshConfig) -> JsonObject:
        if (mesh.data or 1) % mesh.chips:
            raise UserError(f"mesh.chips={mesh.chips} must divide mesh.data={mesh.data}")
        check_mesh_settings(self.config, mesh)
        machine, train, layout = self.machine, self.config.train, self._layout(mesh)
        groups, pieces = (mesh.data or 1) * mesh.expert, train.micro_batches
        rows = math.ceil(train.batch_size / (groups * pieces))
        kernels, activations = self._kernels(layout, rows, pieces)
        ring = self.ring(mesh)
        tokens = math.ceil(rows * self.config.model.seq_len / mesh.sequence)
        seconds = self._seconds(kernels) | axis_seconds(self.a, layout, machine, tokens, pieces)
        share = exposed_share(ring, sum(seconds.values())) if self.config.optimizer.overlap else 1
        seconds["ring bandwidth"] = share * ring.transfer_seconds
        seconds["ring latency"] = share * ring.latency_seconds
        total, memory = (
            sum(seconds.values()),
            self._footprint.parts(layout, round(activations)),
        )

        half = self._trainer.model_def.formats["blocks/0/attention/qkv"].operand_dtype != "float32"
        peak = (machine.peak_half if half else machine.peak_float32) / machine.devices_per_chip
        unused = groups - math.ceil(train.batch_size / (rows * pieces))
        return {
            "kind": "prediction",
            "machine": machine.name,
            "devices": mesh.devices,
            "idle_devices": unused * mesh.tensor * mesh.sequence,
            "step_seconds": total,
            "tokens_per_second": train.batch_size * self.config.model.seq_len / total,
            "mfu": step_flops(self.a, self._work(train.batch_size)) / (total * mesh.devices * peak),
            "bottleneck": max(seconds, key=seconds.__getitem__),
            "seconds": {cause: time for cause, time in seconds.items() if time},
            "memory_bytes": sum(memory.values()),
            "memory": memory,
            "fits": sum(memory.values()) <= machine.memory_bytes / machine.devices_per_chip,
            "traffic_bytes": round(sum(kernel.traffic for kernel in kernels)),
            "ring": {"levels": list(ring.levels), "sent_bytes": ring.sent_bytes, "hops": ring.hops},
        }

    def busy_seconds(self, mesh: MeshConfig, rows: int, pieces: int) -> float:
        """A step without its communication, with `pieces` micro-batches of `rows` on a device."""
        return sum(self._seconds(self._kernels(self._layout(mesh), rows, pieces)[0]).values())

    def ring(self, mesh: MeshConfig, *, best: bool = False) -> RingCost:
        """For `mesh.chips`, or for the best value of that, one ring included."""
        layout, choices = self._layout(mesh), _divisors(mesh.data or 1) if best else [mesh.chips]
        policy = self._trainer.model_def.policy
        costs = (ring_cost(self.config, policy, layout, self.machine, outer) for outer in choices)
        return min(costs, key=lambda cost: cost.seconds)

    def best_mesh(self, devices: int, budget: float) -> MeshConfig:
        """The fastest that fits, or the smallest if none does."""
        a, found = self.a, {}
        # A device's two chunks of a row should each be a tile or more.
        lengths = [
            n
            for n in _divisors(devices)
            if n == 1 or (n * 128 <= self.config.model.seq_len and not a.encoder_layers)
        ]
        sharded = [False, True][: 1 + (self.config.optimizer.collective != "replicated")]
        sizes = fitting_sizes(a, TENSOR), lengths, fitting_sizes(a, EXPERT), sharded
        for tensor, sequence, expert, fsdp in itertools.product(*sizes):
            data, left = divmod(devices, tensor * sequence * expert)
            if not left and not (fsdp and data == 1):
                mesh = MeshConfig(data, 1, tensor, sequence, expert, fsdp)
                mesh = dataclasses.replace(mesh, chips=self.ring(mesh, best=True).levels[0])
                said = self.predict(mesh)
                found[mesh] = max(said["memory_bytes"], budget), said["step_seconds"]
        return min(found, key=found.__getitem__)

    def best_tiles(self) -> dict[str, object]:
        """As config fields."""
        names = ("kernels.attention_fusion", "kernels.query_tile", "kernels.key_tile")
        return dict(zip(names, self._planned("auto"), strict=True))

    def _layout(self, mesh: MeshConfig) -> Layout:
        return Layout(self.a, self._trainer.model_def.shapes, mesh)

    def _tiling(self) -> Tiling:
        kernels, length = self.config.kernels, self.config.model.seq_len
        if kernels.attention_fusion == "none":
            return Tiling("none", length, length)
        planned = self._planned(kernels.attention_fusion)
        queries, keys = with_defaults((kernels.query_tile, kernels.key_tile), planned[1:])
        return Tiling(
            planned.fusion, queries, planned.key_tile if planned.fusion == "coarse" else keys
        )

    def _planned(self, fusion: str) -> Tiling:
        length, machine = self.config.model.seq_len, self.machine
        dtype = self._trainer.model_def.formats["blocks/0/attention/core"].activation_dtype
        size = dtype_of(dtype).itemsize if dtype == machine.half_format else 4
        shape = length, length, self.a.head_size
        return choose_tiling(*shape, machine.fast_memory_bytes, fusion=fusion, operand_bytes=size)

    def _work(self, rows: float) -> Work:
        """Every row is one example of full length, as is an encoder's."""
        a, T = self.a, self.config.model.seq_len
        pairs = rows * T * ((T + 1) / 2 if a.causal else T)
        predictions = rows * (1 if a.pools else T if a.causal or a.labels else MASKED_SHARE * T)
        source = (rows * T, rows * T * T, rows * T * T) if a.encoder_layers else ()
        return Work(rows * T, pairs, predictions, *source)

    def _seconds(self, kernels: list[Kernel]) -> dict[str, float]:
        seconds: dict[str, float] = collections.defaultdict(float)
        for kernel in kernels:
            for cause, time in kernel.seconds(self.machine).items():
                seconds[cause] += time
        return seconds

    def _kernels(self, layout: Layout, rows: int, pieces: int) -> tuple[list[Kernel], float]:
        """A step's kernels, and the most bytes of activations that it holds."""
        work, length = self._work(rows / layout.mesh.sequence), self.config.model.seq_len
        kernels, held = self._footprint.passes(layout, work, length, self._tiling())
        return [*(x.times(pieces) for x in kernels), self._optimizer(layout, pieces)], held

    def _optimizer(self, layout: Layout, pieces: int) -> Kernel:
        # On a shard: the norm, then AdamW's 4 reads and 3 writes. On what the device holds: adding
        # the update, and adding up the micro-batches.
        shards, held = (
            sum(self._footprint.sizes(layout, sharded).values())
            for sharded in (self.config.optimizer.collective != "replicated", layout.mesh.fsdp)
        )
        passes = 8 * shards + 3 * held * (1 + (pieces if pieces > 1 else 0))
        return Kernel("the optimizer", 0, 4 * passes, len(layout.shapes))
