"""Fair timing on a noisy machine: contenders take turns, and are compared within a round."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping


@dataclasses.dataclass(frozen=True)
class Timing:
    rounds: list[float]  # seconds per call, in each round

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def speedup_over(self, other: "Timing") -> float:
        """The median of the ratios within a round, which cancels the machine's slow spells."""
        return statistics.median(b / a for a, b in zip(self.rounds, other.rounds, strict=True))

    def __str__(self) -> str:
        spread = (max(self.rounds) - min(self.rounds)) / self.seconds / 2
        return f"{self.seconds * 1e3:,.{1 if self.seconds < 0.1 else 0}f} ±{spread:.0%}"


def alternate(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    *,
    turn_seconds: float = 0.2,
    settle_seconds: float = 0.05,
) -> dict[str, Timing]:
    """Gives each contender a turn in every round. A contender returns when its work is done.

    A turn is one call or more. It starts with a pause, since a library's idle threads spin for a
    while and would slow the next one.
    """
    timings = {name: Timing([]) for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(settle_seconds)
            calls: list[float] = []
            while not calls or sum(calls) < turn_seconds:
                start = time.perf_counter()
                call()
                calls.append(time.perf_counter() - start)
            timings[name].rounds.append(statistics.median(calls))
    return timings
