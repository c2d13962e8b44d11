"""Chooses a route from the measured links: the ring's levels, its buckets, and overlap."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sunformer.cluster.links import Links, groups
from sunformer.cluster.planning import Plan, plan
from sunformer.cluster.ring_cost import ring_traffic
from sunformer.parallel.exchange import NETWORK_BUCKET_BYTES
from sunformer.parallel.route import Route

_WORTH_TWO_LEVELS = 1.1  # times as fast as one ring
_FEWEST_BUCKETS, _MOST_BUCKETS = 3, 32  # of a pipeline
_STAGE_SECONDS, HOP_LAUNCH_SECONDS = 1e-3, 5e-4  # of the host, for a bucket and for each hop
_MOST_LAUNCHING = 0.15  # of a step
_OPEN_SHARE = 0.3
_FAR_SECONDS = 5e-3  # of delay, which no local network has
_FAST = 6e8  # bytes a second
_DELAY_SHARE = 0.05  # of a message's time


class Load(NamedTuple):
    """One process's gradient bytes and compute time in a step."""

    size: int  # bytes of gradients, in float32
    compute_seconds: float


def best_plan(
    links: Links, shape: Sequence[int], load: Load, *, one_way: bool, may_group: bool
) -> tuple[Plan, int]:
    """Returns a plan and its count of groups: `shape[0]`, unless a hierarchical ring is faster."""
    flat = plan(links, shape, load.size, one_way=one_way)
    sizes = [len(x) for x in groups(links)]
    count = len(sizes)
    if may_group and count > 1 and len(set(sizes)) == 1:
        grouped = plan(links, (count, shape[1] // count, *shape[2:]), load.size, one_way=one_way)
        if flat.seconds > _WORTH_TWO_LEVELS * grouped.seconds:
            return grouped, count
    return flat, shape[0]


def route_for(planned: Plan, chips: int, load: Load) -> Route:
    """Chooses the bucket size, and whether to overlap communication with compute."""
    links, ranks = planned.links, len(planned.order)
    fast = bool(links.seconds(_FAST, 0).max() < 1)
    delay = float(links.delay.max())
    if size := pipeline_bucket_bytes(load, ranks, chips, is_far=delay > _FAR_SECONDS):
        return Route(planned.order, chips, size, overlap=True, fast=fast)
    # What a bucket's hops cost beside its bytes. The plan counts them once.
    waiting = ring_traffic(ranks, 2 * load.size, 2).hops * delay
    sending = max(planned.seconds - waiting, waiting)
    least = max(load.size * waiting / (_DELAY_SHARE * sending), NETWORK_BUCKET_BYTES)
    return Route(planned.order, chips, _power_of_2(least), fast=fast)


def pipeline_bucket_bytes(load: Load, ranks: int, chips: int, is_far: bool = False) -> int | None:
    """Returns the bucket size for overlap, or None if launching the buckets would cost too much.

    The stages change how XLA rounds, so no measured rate has a say. They suit a link that is as
    slow as the compute can hide, and cost little on a faster one.
    """
    hops = 2 * (chips - 1 + ranks // chips - 1)
    launching = _STAGE_SECONDS + hops * HOP_LAUNCH_SECONDS  # for each bucket
    step_seconds = load.compute_seconds + load.size / _FAST
    if _FEWEST_BUCKETS * launching > _MOST_LAUNCHING * step_seconds:
        return None
    # Each bucket adds its launches, and about one bucket's share of the compute stays in the open.
    best = 0 if is_far else math.sqrt(_OPEN_SHARE * load.compute_seconds / launching)
    return _power_of_2(load.size / min(max(best, _FEWEST_BUCKETS), _MOST_BUCKETS))


def _power_of_2(size: float) -> int:
    """Rounds to a power of two, so that the probe's noise seldom changes the cached program."""
    return 2 ** round(math.log2(size))
