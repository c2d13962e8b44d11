"""The timer for benchmarks and autotuning. Contenders take turns, since a machine is noisy."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping


@dataclasses.dataclass(frozen=True)
class Timing:
    """The seconds per call of one contender, in each round."""

    rounds: list[float]

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def speedup_over(self, other: "Timing") -> float:
        """Returns the median of the per-round ratios, which cancels the machine's slow spells."""
        return statistics.median(b / a for a, b in zip(self.rounds, other.rounds, strict=True))

    def __str__(self) -> str:
        spread = (max(self.rounds) - min(self.rounds)) / self.seconds / 2
        decimals = 1 if self.seconds < 0.1 else 0
        return f"{self.seconds * 1e3:,.{decimals}f} ±{spread:.0%}"


def time_call(call: Callable[[], object]) -> float:
    """Returns the wall-clock seconds of one call, which must block until its work is done."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def best_seconds(call: Callable[[], object], repeats: int) -> float:
    """Returns the shortest time of `repeats` calls, which leaves out compilation and noise."""
    return min(time_call(call) for _ in range(repeats))


def alternate(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    *,
    turn_seconds: float = 0.2,
    settle_seconds: float = 0.05,
) -> dict[str, Timing]:
    """Times the contenders in turns, one each a round. A call must block until its work is done.

    A turn is one call or more. It starts with a pause, since a library's idle threads spin for a
    while and would slow the next one.
    """
    timings = {name: Timing([]) for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(settle_seconds)
            calls: list[float] = []
            while not calls or sum(calls) < turn_seconds:
                calls.append(time_call(call))
            timings[name].rounds.append(statistics.median(calls))
    return timings
