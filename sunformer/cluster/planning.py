"""Orders the processes on the mesh, so that its rings avoid slow links.

A ring is as slow as its slowest link. The order says who is whose neighbour, and with two levels
who shares a group. Each place does the same sums whoever has it, so no result changes by a bit.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from sunformer.cluster.links import Links
from sunformer.cluster.records import Attempt, read_versioned, unless_damaged, write_versioned

_ALL_ORDERS_UP_TO = 7  # processes
_CLEAR_WIN = 1.5  # anything less may be the probe's noise, and the ranks stay in order
_MOST_MOVES = 200


@dataclasses.dataclass(frozen=True)
class Plan:
    links: Links
    order: list[int]  # the rank at each place
    seconds: float  # predicted, for a step's exchange
    default_seconds: float  # with the ranks in order

    def save(self, attempt: Attempt) -> None:
        matrices = {name: x.tolist() for name, x in vars(self.links).items()}
        write_versioned(attempt.folder / "links.json", vars(self) | {"links": matrices})

    @classmethod
    def load(cls, attempt: Attempt) -> "Plan | None":
        path = attempt.folder / "links.json"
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

    def times(self, order: np.ndarray) -> np.ndarray:
        return self.seconds[order[self.senders], order[self.receivers]]


def plan(links: Links, shape: Sequence[int], size: float, *, one_way: bool) -> Plan:
    """For a mesh of chips, groups and then any other axes, and `size` bytes of gradients."""
    count = len(links.delay)
    places = np.repeat(np.arange(count), math.prod(shape) // count).reshape(shape)
    stages = []
    for axis, length in enumerate(shape):
        # Chips exchange only a group's share. The other axes carry activations, at a guess as much.
        sent = 2 * size * (length - 1) / length / (shape[1] if axis == 0 else 1)
        seconds = links.seconds(sent, 2 * (length - 1))
        seconds = seconds if one_way and axis < 2 else np.maximum(seconds, seconds.T)
        if length > 1:
            stages.append(_Rings(places.ravel(), np.roll(places, -1, axis).ravel(), seconds))

    default = np.arange(count)
    if count <= _ALL_ORDERS_UP_TO:
        orders = list(map(np.array, itertools.permutations(default)))
    else:
        orders = [_improved(stages, x) for x in (default, _chain(links.seconds(size)))]
    best = min(orders, key=lambda x: _cost(stages, x))
    if _seconds(stages, default) < _CLEAR_WIN * _seconds(stages, best):
        best = default
    return Plan(links, best.tolist(), _seconds(stages, best), _seconds(stages, default))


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
