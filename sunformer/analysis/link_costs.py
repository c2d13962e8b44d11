"""What a device sends and waits for: in the optimizer's ring, and along the mesh's other axes."""

import math
from typing import NamedTuple

from sunformer.analysis.machines import Machine
from sunformer.config.fields import Config
from sunformer.models.architecture import Architecture
from sunformer.models.sharding import Layout
from sunformer.ops import wire
from sunformer.parallel.axes import EXPERT, SEQUENCE
from sunformer.parallel.buckets import plan_buckets
from sunformer.parallel.exchange import NETWORK_BUCKET_BYTES
from sunformer.precision.policy import Policy
from sunformer.training.optimizer import transports


class RingCost(NamedTuple):
    levels: tuple[int, int]  # devices in each ring, the outer first
    sent_bytes: int  # by one device
    hops: int
    transfer_seconds: float
    latency_seconds: float

    @property
    def seconds(self) -> float:
        return self.transfer_seconds + self.latency_seconds


def bandwidth(machine: Machine, stride: int, size: int) -> float:
    """Of a ring of devices that lie `stride` apart. It moves at the pace of its slowest link."""
    per_chip, span = machine.devices_per_chip, stride * size
    if per_chip % span == 0:
        return machine.chip_link
    near = span <= per_chip * machine.chips_per_group
    rings_through_a_chip = min(stride, per_chip)
    between = (machine.group_link if near else machine.far_link) / rings_through_a_chip
    return min(between, machine.chip_link) if stride < per_chip else between


def ring_cost(
    config: Config, policy: Policy, layout: Layout, machine: Machine, outer: int
) -> RingCost:
    """Reduce-scatters of gradients, and all-gathers of updates or weights, one after another."""
    settings, devices = config.optimizer, layout.mesh.data or 1
    shapes = {name: layout.block_shape(name) for name in layout.shapes}
    most, scatters, gathers = settings.bucket_bytes or NETWORK_BUCKET_BYTES, 1, 1
    if layout.mesh.fsdp:  # each weight goes alone, whenever it is used
        most, scatters = 0, config.train.micro_batches
        gathers = scatters * (1 + config.model.remat)
    formats = transports(settings, policy, layout).values()
    ways = zip(formats, (scatters, gathers), strict=True)
    buckets = [x for format, n in ways for x in n * plan_buckets(shapes, format, devices, most)]
    shard = sum(wire.message_bytes(sum(x.spans), x.format) for x in buckets)

    levels, sent, transfer, inside = (outer, devices // outer), 0, 0.0, 1
    for size in reversed(levels):  # the inner ring carries the shards of all the outer ones
        own = (size - 1) * shard * devices // (inside * size)
        transfer += own / bandwidth(machine, inside * layout.mesh.per_replica, size)
        sent, inside = sent + own, inside * size
    hops = len(buckets) * sum(size - 1 for size in levels)
    return RingCost(levels, sent, hops, transfer, hops * machine.hop_seconds)


def exposed_share(ring: RingCost, busy_seconds: float) -> float:
    """Of the ring's time, what overlap cannot hide.

    Half goes beside the forward pass, which is a third of the compute, and half beside the rest.
    Each is a pipeline: the longer side's time, and one bucket's share of the shorter's.
    """
    if not ring.seconds:
        return 0
    half, buckets = ring.seconds / 2, ring.hops / 2 / sum(x - 1 for x in ring.levels)
    passes = busy_seconds / 3, 2 * busy_seconds / 3
    return sum(max(half - x, 0) + min(half, x) / buckets for x in passes) / ring.seconds


def axis_seconds(
    a: Architecture, layout: Layout, machine: Machine, tokens: int, pieces: int
) -> dict[str, float]:
    """By axis, for so many micro-batches of `tokens` on a device. All is taken as float32."""
    mesh, forward = layout.mesh, 1 + a.remat
    blocks = (a.layers + a.encoder_layers) * pieces

    def exchanges(count: float, floats: float, stride: int, size: int) -> float:
        """Each passes every device's `floats` to all the others, in shares."""
        each = 4 * floats / size / bandwidth(machine, stride, size) + machine.hop_seconds
        return count * (size - 1) * each

    def summing_gradients(axis: str, stride: int) -> float:
        whole = (name for name in layout.shapes if layout.replicated_along(name, (axis,)))
        floats = sum(math.prod(layout.block_shape(name)) for name in whole)
        return exchanges(2, floats / (mesh.data or 1) ** mesh.fsdp, stride, getattr(mesh, axis))

    branches = 2 * blocks + (a.layers * pieces if a.encoder_layers else 0)
    keys = 2 * tokens * a.kv_heads * a.head_size / mesh.tensor * mesh.sequence
    routed = tokens * a.width * mesh.expert if a.experts else 0
    expert_stride = mesh.tensor * mesh.sequence
    return {
        "tensor axis": exchanges(2 * (forward + 1) * branches, tokens * a.width, 1, mesh.tensor),
        "sequence axis": exchanges((forward + 2) * blocks, keys, mesh.tensor, mesh.sequence)
        + summing_gradients(SEQUENCE, mesh.tensor),
        "expert axis": exchanges(2 * (forward + 1) * blocks, routed, expert_stride, mesh.expert)
        + summing_gradients(EXPERT, expert_stride),
    }
