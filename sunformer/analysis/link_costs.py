"""A step's communication on a machine: the ZeRO or FSDP ring, and the mesh's other axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sunformer.analysis.machines import Machine
from sunformer.cluster.ring_cost import ring_traffic
from sunformer.config.fields import Config
from sunformer.models.architecture import Architecture
from sunformer.models.sharding import Layout
from sunformer.ops import wire
from sunformer.parallel.axes import EXPERT, SEQUENCE, TENSOR
from sunformer.parallel.buckets import plan_buckets, plan_pipeline
from sunformer.parallel.exchange import NETWORK_BUCKET_BYTES
from sunformer.parallel.outer_loop import OuterLoop
from sunformer.precision.policy import Policy
from sunformer.training.optimizer import transports


class RingCost(NamedTuple):
    """The predicted cost of one step's exchange along the data axis."""

    levels: tuple[int, int]  # devices in each ring, the outer first
    sent_bytes: int  # by one device
    hops: int
    transfer_seconds: float
    latency_seconds: float
    bucket_shares: tuple[float, ...]  # of the weights, in the forward pass's order

    @property
    def seconds(self) -> float:
        return self.transfer_seconds + self.latency_seconds


def bandwidth(machine: Machine, stride: int, size: int) -> float:
    """Returns the bytes a second of the slowest link in a ring of devices `stride` apart."""
    per_chip, span = machine.devices_per_chip, stride * size
    if per_chip % span == 0:
        return machine.chip_link
    near = span <= per_chip * machine.chips_per_group
    rings_through_a_chip = min(stride, per_chip)
    between = (machine.group_link if near else machine.far_link) / rings_through_a_chip
    return min(between, machine.chip_link) if stride < per_chip else between


def ring_cost(
    config: Config, policy: Policy, layout: Layout, machine: Machine, outer: int, names: list[str]
) -> RingCost:
    """Returns the cost of reduce-scattering gradients and all-gathering updates or weights.

    Buckets go one after another. `outer` is the size of the outer ring, or 1 for a single ring.
    `names` are the parameters in the forward pass's order.
    """
    settings, devices = config.optimizer, layout.mesh.data or 1
    shapes = {name: layout.block_shape(name) for name in names}
    plan = plan_pipeline if settings.overlap else plan_buckets
    bucket_bytes = settings.bucket_bytes or NETWORK_BUCKET_BYTES
    scatters = gathers = 1
    if layout.mesh.fsdp:  # each weight goes alone, whenever it is used
        bucket_bytes = 0
        scatters = config.train.micro_batches
        gathers = scatters * (1 + config.model.remat)
    formats = transports(settings, policy, layout).values()
    buckets = []
    for format, count in zip(formats, (scatters, gathers), strict=True):
        buckets += count * plan(shapes, format, devices, bucket_bytes)
    total_bytes = devices * sum(wire.message_bytes(sum(x.spans), x.format) for x in buckets)

    levels = outer, devices // outer
    sent_bytes, hops, transfer = 0, 0, 0.0
    for size, inner in ((levels[1], 1), levels):
        traffic = ring_traffic(size, total_bytes, len(buckets), inner)
        sent_bytes += round(traffic.sent_bytes)
        hops += traffic.hops
        transfer += traffic.seconds(0, bandwidth(machine, inner * layout.mesh.per_replica, size))
    matrices = {name: shape for name, shape in shapes.items() if len(shape) > 1}  # with the compute
    widths = [sum(x.spans) for x in plan(matrices, "float32", devices, bucket_bytes)]
    shares = tuple(x / sum(widths) for x in widths)
    return RingCost(levels, sent_bytes, hops, transfer, hops * machine.hop_seconds, shares)


def exposed_share(ring: RingCost, busy_seconds: float) -> float:
    """Returns the share of the ring's time that overlap with compute cannot hide.

    Half goes beside the forward pass, which is a third of the compute, and half beside the rest. In
    each a bucket's second part, its compute or its sending, waits for its first and for the last's.
    """
    if not ring.seconds:
        return 0

    def pipeline(shares: Sequence[float], first_seconds: float, second_seconds: float) -> float:
        first = second = 0.0
        for share in shares:
            first += share * first_seconds
            second = max(first, second) + share * second_seconds
        return second

    forward = pipeline(ring.bucket_shares, ring.seconds / 2, busy_seconds / 3)
    backward = pipeline(ring.bucket_shares[::-1], 2 * busy_seconds / 3, ring.seconds / 2)
    return (forward + backward - busy_seconds) / ring.seconds


class OuterCost(NamedTuple):
    """The predicted cost of local steps' exchanges, as a mean for one step."""

    sent_bytes: float  # by one device
    exposed_seconds: float


def outer_cost(
    loop: OuterLoop, layout: Layout, machine: Machine, groups: int, step_seconds: float
) -> OuterCost:
    """Returns the cost of exchanging each fragment behind the steps until the next one leaves.

    `layout` is one group's.
    """
    devices = groups * (layout.mesh.data or 1)
    shapes = {name: layout.block_shape(name) for name in layout.shapes}
    widths = {name: -(-math.prod(shape) // devices) for name, shape in shapes.items()}
    buckets = loop.plan(widths, {name: len(shape) for name, shape in shapes.items()})
    message = sum(wire.message_bytes(sum(x.spans), x.format) for x in buckets)
    traffic = ring_traffic(groups, 2 * groups * message, 2)
    seconds = traffic.seconds(machine.hop_seconds, bandwidth(machine, layout.mesh.devices, groups))
    interval = loop.period / loop.fragments
    return OuterCost(traffic.sent_bytes / interval, max(seconds / interval - step_seconds, 0))


def axis_seconds(
    a: Architecture, layout: Layout, machine: Machine, tokens: int, micro_batches: int
) -> dict[str, float]:
    """Returns the communication seconds of tensor, sequence and expert parallelism, by axis.

    Each micro-batch has `tokens` on a device. Everything is taken to be sent as float32.
    """
    mesh = layout.mesh
    forwards = 1 + a.remat
    blocks = (a.layers + a.encoder_layers) * micro_batches
    strides = {TENSOR: 1, SEQUENCE: mesh.tensor, EXPERT: mesh.tensor * mesh.sequence}

    def collectives(axis: str, count: int, floats: float) -> float:
        """Returns the seconds of `count` reduce-scatters or all-gathers of `floats` each."""
        size = getattr(mesh, axis)
        traffic = ring_traffic(size, count * 4 * floats, count)
        return traffic.seconds(machine.hop_seconds, bandwidth(machine, strides[axis], size))

    def gradient_all_reduce(axis: str) -> float:
        replicated = (name for name in layout.shapes if layout.replicated_along(name, (axis,)))
        floats = sum(math.prod(layout.block_shape(name)) for name in replicated)
        return collectives(axis, 2, floats / (mesh.data or 1) if mesh.fsdp else floats)

    branches = 2 * blocks + (a.layers * micro_batches if a.encoder_layers else 0)
    keys = 2 * tokens * a.kv_heads * a.head_size / mesh.tensor * mesh.sequence
    routed = tokens * a.width * mesh.expert if a.experts else 0
    ring_attention = collectives(SEQUENCE, (forwards + 2) * blocks, keys)
    moe_dispatch = collectives(EXPERT, 2 * (forwards + 1) * blocks, routed)
    return {
        "tensor axis": collectives(TENSOR, 2 * (forwards + 1) * branches, tokens * a.width),
        "sequence axis": ring_attention + gradient_all_reduce(SEQUENCE),
        "expert axis": moe_dispatch + gradient_all_reduce(EXPERT),
    }
