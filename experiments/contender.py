"""Contenders that take turns, each in a process of its own.

This imports neither JAX nor PyTorch, whose memory counts.
"""

import contextlib
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from experiments.processes import status_bytes, workers


class Contender(NamedTuple):
    turn: Callable[[], float]  # does some work, and says how much: tokens without padding, say
    loss: Callable[[], float] | None = None  # on the validation data
    times_itself: bool = False  # then a turn gives its work in a second


class Outcome(NamedTuple):
    rates: list[float]  # work in a second, for each round
    peak: float  # bytes
    loss: float | None


Maker = Callable[[], Contender]
_own: list[Contender] = []


def of_call(load: Callable[[], Callable[[], float]], times_itself: bool = False) -> Contender:
    return Contender(load(), times_itself=times_itself)


def in_turns(
    makers: Mapping[str, Maker], rounds: int, usual_malloc: Collection[str] = ()
) -> dict[str, Outcome]:
    """Times the contenders in turns, a process each. A first round, which compiles, is left out."""
    with contextlib.ExitStack() as stack:
        pools = [
            stack.enter_context(workers(1, None) if x in usual_malloc else workers())
            for x in makers
        ]
        for pool, make in zip(pools, makers.values(), strict=True):
            pool.submit(_start, make).result()
        turns = [[pool.submit(_turn).result() for pool in pools] for _ in range(rounds + 1)]
        ends = [pool.submit(_finish).result() for pool in pools]
    each = zip(makers, zip(*turns[1:], strict=True), ends, strict=True)
    return {name: Outcome(list(rates), *end) for name, rates, end in each}


def _start(make: Maker) -> None:
    _own.append(make())


def _turn() -> float:
    time.sleep(0.2)  # the last contender's threads may still spin
    began, work = time.perf_counter(), _own[0].turn()
    return work if _own[0].times_itself else work / (time.perf_counter() - began)


def _finish() -> tuple[float, float | None]:
    loss = _own[0].loss() if _own[0].loss else None
    return status_bytes("VmHWM"), loss
