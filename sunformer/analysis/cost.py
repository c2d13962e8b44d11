"""The cost model behind `sunformer plan`: a step's time, memory and MFU on a given machine.

It uses the tile planner, schedule and dtypes of the real step.
"""

import collections
import dataclasses
import itertools
import math

from sunformer.analysis.footprint import Footprint
from sunformer.analysis.kernel_costs import Kernel
from sunformer.analysis.link_costs import (
    RingCost,
    axis_seconds,
    exposed_share,
    outer_cost,
    ring_cost,
)
from sunformer.analysis.machines import Machine
from sunformer.config.fields import Config, MeshConfig, check_mesh_settings, overlap_refusal
from sunformer.data.batches import Work
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture
from sunformer.models.sharding import Layout, fitting_sizes
from sunformer.ops import newton_schulz
from sunformer.ops.attention import Tiling, choose_tiling
from sunformer.ops.dtypes import dtype_of
from sunformer.ops.muon import is_hidden_matrix
from sunformer.ops.tiles import with_defaults
from sunformer.parallel.axes import EXPERT, TENSOR
from sunformer.parallel.mesh import in_a_group, local_groups
from sunformer.tasks.masked_lm import MASKED_SHARE
from sunformer.training.efficiency import attention_pairs, step_flops
from sunformer.training.local_steps import LocalStepsUpdater
from sunformer.training.trainer import make_trainer


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class CostModel:
    """The cost model of one config on one kind of machine. It holds shapes alone, of any size.

    Its methods take a mesh whose `data` is known. Bytes are one device's.
    """

    def __init__(self, config: Config, machine: Machine, a: Architecture | None = None) -> None:
        mixed = {"precision.policy": machine.half_format} if config.boost in ("O2", "O3") else {}
        one_device = dataclasses.replace(config, mesh=MeshConfig(data=1))
        trainer = make_trainer(one_device, mixed, architecture=a)
        self.machine = machine
        self.a, self.config = trainer.model_def.transformer, trainer.config
        self._model_def = trainer.model_def
        self._footprint = Footprint(trainer)
        self._names = sorted(trainer.sharding.layout.shapes, key=trainer.optimizer.exchange.turn)
        updater = trainer.updater
        self._outer_loop = updater.loop if isinstance(updater, LocalStepsUpdater) else None

    def predict(self, mesh: MeshConfig) -> JsonObject:
        """Returns a step's time, MFU, memory and traffic, as `sunformer plan` prints them."""
        if (mesh.data or 1) % mesh.chips:
            raise UserError(f"mesh.chips={mesh.chips} must divide mesh.data={mesh.data}")
        check_mesh_settings(self.config, mesh)
        machine, train, layout = self.machine, self.config.train, self._layout(mesh)
        groups = (mesh.data or 1) * mesh.expert  # of devices that share their examples
        micro_batches = train.micro_batches
        rows = math.ceil(train.batch_size / (groups * micro_batches))
        kernels, activations = self._kernels(layout, rows, micro_batches)
        ring = self.ring(mesh)
        tokens = math.ceil(rows * self.config.model.seq_len / mesh.sequence)
        seconds = self._seconds(kernels)
        seconds |= axis_seconds(self.a, layout, machine, tokens, micro_batches)
        # Micro-batches run in a loop, which needs every weight and gives every gradient at once.
        hides = self.config.optimizer.overlap and micro_batches == 1
        share = exposed_share(ring, sum(self._seconds(kernels[:-1]).values())) if hides else 1
        seconds["ring bandwidth"] = share * ring.transfer_seconds
        seconds["ring latency"] = share * ring.latency_seconds
        between = {}
        if self._outer_loop:
            count = local_groups(mesh, 1)
            outer = outer_cost(self._outer_loop, layout, machine, count, sum(seconds.values()))
            seconds["local steps' exchange"] = outer.exposed_seconds
            between["local_steps"] = {"groups": count, "sent_bytes": round(outer.sent_bytes)}
        total = sum(seconds.values())
        memory = self._footprint.parts(layout, round(activations))

        half = self._model_def.formats["blocks/0/attention/qkv"].operand_dtype != "float32"
        peak = (machine.peak_half if half else machine.peak_float32) / machine.devices_per_chip
        unused = groups - math.ceil(train.batch_size / (rows * micro_batches))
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
            **between,
        }

    def busy_seconds(self, mesh: MeshConfig, rows: int, micro_batches: int) -> float:
        """Returns a step's seconds without communication, for micro-batches of `rows` a device."""
        kernels, _ = self._kernels(self._layout(mesh), rows, micro_batches)
        return sum(self._seconds(kernels).values())

    def ring(self, mesh: MeshConfig, *, best: bool = False) -> RingCost:
        """Returns the data axis' ring cost at `mesh.chips`, or at its `best` value, even 1."""
        layout = self._layout(mesh)
        choices = _divisors(layout.mesh.data or 1) if best else [layout.mesh.chips]
        arguments = self.config, self._model_def.policy, layout, self.machine
        costs = (ring_cost(*arguments, outer, self._names) for outer in choices)
        return min(costs, key=lambda cost: cost.seconds)

    def best_mesh(self, devices: int, budget: float, groups: int = 1) -> MeshConfig:
        """Returns the fastest mesh within `budget` bytes a device, or else the smallest.

        Local steps keep their number of `groups`, which changes the mathematics.
        """
        a = self.a
        costs = {}
        # A device's two chunks of a row should each be a tile or more.
        sequence_sizes = [
            n
            for n in _divisors(devices)
            if n == 1 or (n * 128 <= self.config.model.seq_len and not a.has_relative_bias)
        ]
        is_whole = self.config.optimizer.collective == "replicated" or self._outer_loop
        sharded = [False] if is_whole else [False, True]
        sizes = fitting_sizes(a, TENSOR), sequence_sizes, fitting_sizes(a, EXPERT), sharded
        for tensor, sequence, expert, fsdp in itertools.product(*sizes):
            data, left = divmod(devices, tensor * sequence * expert)
            if not left and not (fsdp and data == 1):
                mesh = MeshConfig(data, 1, tensor, sequence, expert, fsdp)
                if self.config.optimizer.overlap and overlap_refusal(self.config, mesh):
                    continue
                if self._outer_loop and data % groups:
                    continue
                chips = groups if self._outer_loop else self.ring(mesh, best=True).levels[0]
                mesh = dataclasses.replace(mesh, chips=chips)
                predicted = self.predict(mesh)
                costs[mesh] = max(predicted["memory_bytes"], budget), predicted["step_seconds"]
        return min(costs, key=costs.__getitem__)

    def best_tiles(self) -> dict[str, object]:
        """Returns the attention fusion and tiles that the planner picks, as config fields."""
        names = ("kernels.attention_fusion", "kernels.query_tile", "kernels.key_tile")
        return dict(zip(names, self._planned_tiling("auto"), strict=True))

    def _layout(self, mesh: MeshConfig) -> Layout:
        """Returns the layout on a mesh, or with local steps on one of its groups."""
        if self._outer_loop:
            mesh = in_a_group(dataclasses.replace(mesh, chips=local_groups(mesh, 1)))
        return Layout(self.a, self._model_def.shapes, mesh)

    def _tiling(self) -> Tiling:
        kernels, length = self.config.kernels, self.config.model.seq_len
        if kernels.attention_fusion == "none":
            return Tiling("none", length, length)
        planned = self._planned_tiling(kernels.attention_fusion)
        queries, keys = with_defaults((kernels.query_tile, kernels.key_tile), planned[1:])
        if planned.fusion == "coarse":
            keys = planned.key_tile
        return Tiling(planned.fusion, queries, keys)

    def _planned_tiling(self, fusion: str) -> Tiling:
        length, machine = self.config.model.seq_len, self.machine
        dtype = self._model_def.formats["blocks/0/attention/core"].activation_dtype
        size = dtype_of(dtype).itemsize if dtype == machine.half_format else 4
        shape = length, length, self.a.head_size
        return choose_tiling(*shape, machine.fast_memory_bytes, fusion=fusion, operand_bytes=size)

    def _work(self, rows: float) -> Work:
        """Returns the work of `rows` examples of full length, in the encoder too."""
        a, T = self.a, self.config.model.seq_len
        pairs = rows * attention_pairs(T, T, a.causal)
        per_row = T if a.causal or a.labels else MASKED_SHARE * T
        predictions = rows if a.pools else rows * per_row
        source = (rows * T, rows * T * T, rows * T * T) if a.encoder_layers else ()
        return Work(rows * T, pairs, predictions, *source)

    def _seconds(self, kernels: list[Kernel]) -> dict[str, float]:
        seconds: dict[str, float] = collections.defaultdict(float)
        for kernel in kernels:
            for cause, time in kernel.seconds(self.machine).items():
                seconds[cause] += time
        return seconds

    def _kernels(self, layout: Layout, rows: int, micro_batches: int) -> tuple[list[Kernel], float]:
        """Returns a step's kernels, and its peak bytes of activations."""
        work = self._work(rows / layout.mesh.sequence)
        length = self.config.model.seq_len
        kernels, activations = self._footprint.passes(layout, work, length, self._tiling())
        kernels = [x.repeated(micro_batches) for x in kernels]
        return [*kernels, self._optimizer(layout, micro_batches)], activations

    def _optimizer(self, layout: Layout, micro_batches: int) -> Kernel:
        # On a shard: the norm, then AdamW's 4 reads and 3 writes. On what the device holds: adding
        # the update, and adding up the micro-batches.
        sharded = self.config.optimizer.collective != "replicated"
        shard = sum(self._footprint.sizes(layout, sharded).values())
        local = sum(self._footprint.sizes(layout, layout.mesh.fsdp).values())
        accumulations = micro_batches if micro_batches > 1 else 0
        passes = 8 * shard + 3 * local * (1 + accumulations)
        flops = 0.0
        if self.config.optimizer.name == "muon":
            shapes = (x for k, x in layout.shapes.items() if is_hidden_matrix(k, min(len(x), 2)))
            sharers = layout.mesh.expert * ((layout.mesh.data or 1) if sharded else 1)
            flops = sum(map(newton_schulz.flops, shapes)) / sharers
        return Kernel("the optimizer", flops, 4 * passes, len(layout.shapes))
