"""What the experiments share: fair timing, tables, and results that say where they came from."""

import dataclasses
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sunformer.perf.machine import core_count, processor_name
from sunformer.train.workdir import write_json

_SETTLE_SECONDS = 0.05  # a library's idle threads spin for a while, and would slow the next one
_TURN_SECONDS = 0.2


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


def alternate(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, Timing]:
    """Gives each contender a turn in every round. A contender returns when its work is done."""
    timings = {name: Timing([]) for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            calls: list[float] = []
            while sum(calls) < _TURN_SECONDS:
                start = time.perf_counter()
                call()
                calls.append(time.perf_counter() - start)
            timings[name].rounds.append(statistics.median(calls))
    return timings


def environment() -> str:
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "optax"))
    return (
        f"{processor_name()}, {core_count()} cores, Python {platform.python_version()}, "
        + ", ".join(versions)
    )


def table(title: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """Markdown, with the union of the rows' keys as columns."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in cells)


def publish(stem: Path, sections: Sequence[str], raw: Any) -> None:
    """Prints a report, and writes it as STEM.md with the raw results as STEM.json."""
    report = "\n".join([f"Measured on {environment()}.\n", *sections])
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(report, encoding="utf-8")
    write_json(stem.with_suffix(".json"), {"environment": environment(), "results": raw})
    print(report)
