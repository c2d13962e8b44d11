"""Orders the processes on the mesh, so that its rings avoid slow links.

A ring is as slow as its slowest link. The order says who is whose neighbour, and with two levels
who shares a group. What leaves a group of close ranks is taken to share one uplink. Each place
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

_ALL_ORDERS_UP_TO = 7  # processes
_CLEAR_WIN = 1.5  # anything less may be the probe's noise, and the ranks stay in order
_MOST_MOVES = 200
_ANY_SIZE = 1e9  # bytes of gradients, enough that bandwidth decides


@dataclasses.dataclass(frozen=True)
class Plan:
    links: Links
    order: list[int]  # the rank at each place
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
    """Those along one axis of the mesh, which all run at once."""

    senders: np.ndarray  # places
    receivers: np.ndarray
    seconds: np.ndarray  # that the rings take, were this the slowest pair of ranks in them
    group: np.ndarray  # by rank

    def times(self, order: np.ndarray) -> np.ndarray:
        senders, receivers = order[self.senders], order[self.receivers]
        source = self.group[senders]
        leaves = source != self.group[receivers]
        sharing = np.bincount(source, leaves)[source]
        return self.seconds[senders, receivers] * np.where(leaves, sharing, 1)


def plan(links: Links, shape: Sequence[int], size: float, *, one_way: bool) -> Plan:
    """For a mesh of chips, groups and then any other axes, and `size` bytes of gradients."""
    count, group = len(links.delay), np.zeros(len(links.delay), int)
    for number, ranks in enumerate(groups(links)):
        group[ranks] = number
    alone = _unshared(links, group)
    places = np.repeat(np.arange(count), math.prod(shape) // count).reshape(shape)
    stages = []
    for axis, length in enumerate(shape):
        # Chips exchange only a group's share. The other axes carry activations, at a guess as much.
        sent = 2 * size * (length - 1) / length / (shape[1] if axis == 0 else 1)
        seconds = alone.seconds(sent, 2 * (length - 1))
        seconds = seconds if one_way and axis < 2 else np.maximum(seconds, seconds.T)
        if length > 1:
            stages.append(_Rings(places.ravel(), np.roll(places, -1, axis).ravel(), seconds, group))

    default = np.arange(count)
    if count <= _ALL_ORDERS_UP_TO:
        orders = list(map(np.array, itertools.permutations(default)))
    else:
        orders = [_improved(stages, x) for x in (default, _chain(links.seconds(size)))]
    best = min(orders, key=lambda x: _cost(stages, x))
    if _seconds(stages, default) < _CLEAR_WIN * _seconds(stages, best):
        best = default
    return Plan(links, best.tolist(), _seconds(stages, best), _seconds(stages, default))


def plan_together(links: Links, jobs: Sequence[Sequence[int]]) -> list[list[int]]:
    """The order of each job's one ring. A job is its ranks' hosts, and `links` are the hosts'.

    Each in turn takes its best ring, on links whose bandwidth it shares with the others' rings.
    """
    orders: list[list[int]] = [[] for _ in jobs]
    for turn in [*range(len(jobs))] * 2:
        orders[turn], rings = [], np.ones_like(links.bandwidth)
        for job, order in zip(jobs, orders, strict=True):
            hosts = np.array(job)[order]
            np.add.at(rings, (hosts, np.roll(hosts, -1)), 1)
        left = Links(links.delay, links.bandwidth / rings).among(jobs[turn])
        is_ring = (count := len(jobs[turn])) > 1
        orders[turn] = plan(left, (1, count), _ANY_SIZE, one_way=True).order if is_ring else [0]
    return orders


def _unshared(links: Links, group: np.ndarray) -> Links:
    """The probe times several pairs at once, so only a sender's best link out had the uplink alone.

    A link that is slower than that sharing explains keeps its own figure.
    """
    leaves = group[:, None] != group
    best = np.where(leaves, links.bandwidth, 0).max(1, keepdims=True)
    shared = leaves & (links.bandwidth * (np.bincount(group)[group, None] + 1) > best)
    return Links(links.delay, np.where(shared, best, links.bandwidth))


def _seconds(stages: list[_Rings], order: np.ndarray) -> float:
    return float(sum(stage.times(order).max() for stage in stages))


def _cost(stages: list[_Rings], order: np.ndarray) -> float:
    """The mean makes it progress to drop one of two equally slow links."""
    return sum(x.max() + 0.01 * x.mean() for x in (stage.times(order) for stage in stages))


def _chain(seconds: np.ndarray) -> np.ndarray:
    """Each rank is followed by the nearest that is left, which keeps a host's ranks together."""
    order, left = [0], set(range(1, len(seconds)))
    while left:
        order.append(min(left, key=lambda x: seconds[order[-1], x] + seconds[x, order[-1]]))
        left.remove(order[-1])
    return np.array(order)


def _improved(stages: list[_Rings], order: np.ndarray) -> np.ndarray:
    for _ in range(_MOST_MOVES):
        better = min(_moves(stages, order), key=lambda x: _cost(stages, x))
        if _cost(stages, better) > _cost(stages, order) * (1 - 1e-6):
            break
        order = better
    return order


def _moves(stages: list[_Rings], order: np.ndarray) -> Iterator[np.ndarray]:
    """Each end of an axis' slowest links swaps with another place, or reverses the way to it."""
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
