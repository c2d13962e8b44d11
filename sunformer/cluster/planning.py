"""Topology-aware rank placement: orders the processes so that the mesh's rings avoid slow links.

A ring is as slow as its slowest link. The order says who is whose neighbour, and with two levels
who shares a group. What leaves a group of close ranks is taken to share one uplink. Each position
does the same sums whoever has it, so no result changes by a bit.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sunformer.cluster.links import Links, groups
from sunformer.cluster.records import read_versioned, unless_damaged, write_versioned
from sunformer.cluster.ring_cost import ring_traffic

_ALL_ORDERS_UP_TO = 7  # processes
_CLEAR_WIN = 1.5  # anything less may be the probe's noise, and the ranks stay in order
_MOST_MOVES = 200
_ANY_SIZE = 1e9  # bytes of gradients, enough that bandwidth decides


@dataclasses.dataclass(frozen=True)
class Plan:
    """The measured links, and the order of ranks that was chosen from them."""

    links: Links
    order: list[int]  # the rank at each position
    seconds: float  # predicted, for a step's exchange
    default_seconds: float  # with the ranks in order

    def save(self, path: Path) -> None:
        matrices = {name: x.tolist() for name, x in vars(self.links).items()}
        write_versioned(path, vars(self) | {"links": matrices})

    @classmethod
    def load(cls, path: Path) -> "Plan | None":
        with contextlib.suppress(FileNotFoundError), unless_damaged(path):
            stored = read_versioned(path)
            matrices = {name: np.array(x, float) for name, x in stored.pop("links").items()}
            return cls(Links(**matrices), **stored)
        return None


@dataclasses.dataclass(frozen=True)
class _Rings:
    """The rings along one axis of the mesh, which all run at once."""

    senders: np.ndarray  # positions
    receivers: np.ndarray
    seconds: np.ndarray  # that the rings take, were this the slowest pair of ranks in them
    group: np.ndarray  # by rank

    def times(self, order: np.ndarray) -> np.ndarray:
        """Returns each link's seconds under an order. Links that leave a group share its uplink."""
        senders, receivers = order[self.senders], order[self.receivers]
        source = self.group[senders]
        leaves = source != self.group[receivers]
        sharing = np.bincount(source, leaves)[source]
        return self.seconds[senders, receivers] * np.where(leaves, sharing, 1)


def plan(links: Links, shape: Sequence[int], size: float, *, one_way: bool) -> Plan:
    """Returns the order of ranks that makes the all-reduce of `size` bytes fastest.

    `shape` is the mesh's: the outer ring, the inner ring, and then any other axes.
    """
    count = len(links.delay)
    group = np.zeros(count, int)
    for number, ranks in enumerate(groups(links)):
        group[ranks] = number
    uncontended = _without_contention(links, group)
    positions = np.repeat(np.arange(count), math.prod(shape) // count).reshape(shape)
    stages = []
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        # The other axes carry activations, at a guess as much as the gradients.
        traffic = ring_traffic(length, 2 * size, 2, inner=shape[1] if axis == 0 else 1)
        seconds = uncontended.seconds(*traffic)
        if not one_way or axis >= 2:
            seconds = np.maximum(seconds, seconds.T)
        receivers = np.roll(positions, -1, axis)
        stages.append(_Rings(positions.ravel(), receivers.ravel(), seconds, group))

    default = np.arange(count)
    if count <= _ALL_ORDERS_UP_TO:
        orders = list(map(np.array, itertools.permutations(default)))
    else:
        starts = default, _nearest_neighbour_order(links.seconds(size))
        orders = [_local_search(stages, x) for x in starts]
    best = min(orders, key=lambda x: _cost(stages, x))
    if _seconds(stages, default) < _CLEAR_WIN * _seconds(stages, best):
        best = default
    return Plan(links, best.tolist(), _seconds(stages, best), _seconds(stages, default))


def plan_together(links: Links, jobs: Sequence[Sequence[int]]) -> list[list[int]]:
    """Returns the order of each job's one ring, for jobs that share a network.

    A job is its ranks' hosts, and `links` are the hosts'. Each in turn takes its best ring, on
    links whose bandwidth it shares with the others' rings.
    """
    orders: list[list[int]] = [[] for _ in jobs]
    for turn in [*range(len(jobs))] * 2:
        orders[turn] = []
        rings = np.ones_like(links.bandwidth)
        for job, order in zip(jobs, orders, strict=True):
            hosts = np.array(job)[order]
            np.add.at(rings, (hosts, np.roll(hosts, -1)), 1)
        left = Links(links.delay, links.bandwidth / rings).among(jobs[turn])
        count = len(jobs[turn])
        orders[turn] = plan(left, (1, count), _ANY_SIZE, one_way=True).order if count > 1 else [0]
    return orders


def _without_contention(links: Links, group: np.ndarray) -> Links:
    """Estimates each link's bandwidth when it has its group's uplink to itself.

    The probe times several pairs at once, so only a sender's best link out had the uplink alone. A
    link that is slower than that sharing explains keeps its own figure.
    """
    leaves = group[:, None] != group
    best = np.where(leaves, links.bandwidth, 0).max(1, keepdims=True)
    shared = leaves & (links.bandwidth * (np.bincount(group)[group, None] + 1) > best)
    return Links(links.delay, np.where(shared, best, links.bandwidth))


def _seconds(stages: list[_Rings], order: np.ndarray) -> float:
    return float(sum(stage.times(order).max() for stage in stages))


def _cost(stages: list[_Rings], order: np.ndarray) -> float:
    """Returns the search's objective: each axis' slowest link, with the mean to break ties.

    The mean makes it progress to drop one of two equally slow links.
    """
    return sum(x.max() + 0.01 * x.mean() for x in (stage.times(order) for stage in stages))


def _nearest_neighbour_order(seconds: np.ndarray) -> np.ndarray:
    """Follows each rank by the nearest that is left, which keeps a host's ranks together."""
    order, left = [0], set(range(1, len(seconds)))
    while left:
        order.append(min(left, key=lambda x: seconds[order[-1], x] + seconds[x, order[-1]]))
        left.remove(order[-1])
    return np.array(order)


def _local_search(stages: list[_Rings], order: np.ndarray) -> np.ndarray:
    for _ in range(_MOST_MOVES):
        better = min(_moves(stages, order), key=lambda x: _cost(stages, x))
        if _cost(stages, better) > _cost(stages, order) * (1 - 1e-6):
            break
        order = better
    return order


def _moves(stages: list[_Rings], order: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the orders one swap or one 2-opt reversal away, at the ends of the slowest links."""
    ends = set()
    for stage in stages:
        slowest = np.argsort(-stage.times(order), kind="stable")[:3]
        ends |= {*stage.senders[slowest], *stage.receivers[slowest]}
    for end, other in itertools.product(sorted(ends), range(len(order))):
        low, high = sorted((end, other))
        swapped, turned = order.copy(), order.copy()
        swapped[[low, high]] = order[[high, low]]
        turned[low : high + 1] = order[low : high + 1][::-1]
        yield from (swapped, turned)
