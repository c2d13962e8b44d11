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
_WORTH_HIDING = 0.1  # of the compute
_FEWEST_BUCKETS, _LEAST_BUCKET_BYTES = 4, 1 << 20  # that make a pipeline
_MOST_BUCKETS = 32  # each is compiled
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
    fast = bool(planned.links.seconds(_FAST, 0).max() < 1)
    # What a bucket's hops cost beside its bytes. The plan counts them once.
    hops = ring_traffic(len(planned.order), 2 * load.size, 2).hops
    waiting = hops * float(planned.links.delay.max())
    sending = max(planned.seconds - waiting, waiting)
    if (
        sending < _WORTH_HIDING * load.compute_seconds
        or load.size < _FEWEST_BUCKETS * _LEAST_BUCKET_BYTES
    ):
        least = max(load.size * waiting / (_DELAY_SHARE * sending), NETWORK_BUCKET_BYTES)
        return Route(planned.order, chips, _power_of_2(least), fast=fast)
    # Each bucket waits for its hops, and one bucket's share of the shorter work stays in the open.
    best = math.sqrt(min(sending, load.compute_seconds) / max(waiting, 1e-6))
    buckets = min(max(best, _FEWEST_BUCKETS), _MOST_BUCKETS)
    size = max(load.size / buckets, _LEAST_BUCKET_BYTES)
    return Route(planned.order, chips, _power_of_2(size), overlap=True, fast=fast)


def _power_of_2(size: float) -> int:
    """Rounds to a power of two, so that the probe's noise seldom changes the cached program."""
    return 2 ** round(math.log2(size))
