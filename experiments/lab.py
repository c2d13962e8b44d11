"""The harness of the ablations: sweeps that resume, and what an ablation hands to the report."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from experiments.harness import environment
from sunformer.analysis.plots import new_figure
from sunformer.cli.main import set_up_process
from sunformer.ops import native
from sunformer.parallel.mesh import simulate_devices
from sunformer.perf.machine import core_count
from sunformer.store.workdir import write_json

ROOT = Path(__file__).parents[1]
Case = dict[str, Any]
Rows = Sequence[Mapping[str, Any]]


def spread(samples: Any, spec: str = ".3f") -> str:
    """The mean, and half the range."""
    samples = np.array(samples, float)
    half = f" ±{np.ptp(samples) / 2:{spec.lstrip('+')}}" if samples.size > 1 else ""
    return f"{samples.mean():{spec}}{half}"


class Claim(NamedTuple):
    text: str
    measure: str
    result: str
    verdict: str  # held, tied, failed, or no result


def gain(text: str, measure: str, samples: Any, even: float, margin: float) -> Claim:
    """A claim that samples lie above `even`. It ties if they lie on both sides, or close by."""
    gaps = np.array(samples, float) - even
    if np.isnan(gaps).any():
        return Claim(text, measure, "a run stopped, or missed its target", "no result")
    tied = abs(gaps.mean()) <= margin or gaps.min() < 0 < gaps.max()
    verdict = "tied" if tied else "held" if gaps.mean() > 0 else "failed"
    return Claim(text, measure, spread(samples, ".2f" if even else "+.3f"), verdict)


def speed_up(text: str, measure: str, before: Any, after: Any) -> Claim:
    """From seconds in the same rounds. Under 5% is a tie."""
    return gain(text, measure, np.divide(before, after), 1, 0.05)


def within(text: str, measure: str, samples: Any, limit: float) -> Claim:
    """A claim that no sample is above `limit`."""
    held = (np.array(samples, float) <= limit).all()
    return Claim(
        text, f"{measure}, at most {limit:g}", spread(samples, ".2g"), "held" if held else "failed"
    )


@dataclasses.dataclass
class Finding:
    title: str
    text: str
    claims: list[Claim] = dataclasses.field(default_factory=list)
    parts: dict[str, Rows | Figure] = dataclasses.field(default_factory=dict)  # by caption

    def plot(self, caption: str, columns: int = 1) -> list[Any]:
        self.parts[caption], axes = new_figure(columns)
        for each in axes:
            each.grid(alpha=0.3)
        return axes


def dots(axes: Any, title: str, samples: Mapping[str, Any]) -> None:
    """A row for each name, with a dot for each seed or round."""
    for place, values in enumerate(samples.values()):
        axes.plot(np.array(values, float), [place] * len(values), "o", color="C0", alpha=0.6)
    axes.set(title=title, yticks=range(len(samples)), yticklabels=list(samples))
    axes.invert_yaxis()
    axes.locator_params("x", nbins=4)
    axes.figure.set_figheight(max(3, 1 + 0.27 * len(samples)))


def grid(**choices: Iterable[Any]) -> list[Case]:
    return [dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values())]


@functools.cache
def code_digest() -> str:
    """Of all that can change a measurement: the code, the presets, the versions and the machine.

    An ablation's own module counts only for its own measurements.
    """
    folders = (ROOT / name for name in ("sunformer", "configs", "experiments"))
    paths = sorted(
        x
        for folder in folders
        for x in folder.rglob("*")
        if x.suffix in (".py", ".h", ".cc", ".toml")
    )
    paths = [path for path in paths if path.parent.name != "ablations"]
    setting = f"{environment()} {native.library() and native.instruction_set()}"
    return hashlib.sha256(b"".join(x.read_bytes() for x in paths) + setting.encode()).hexdigest()


def _set_up(devices: int) -> None:
    set_up_process()
    simulate_devices(devices)


def _measure(path: Path, function: Callable[..., Any], case: Case) -> None:
    write_json(path, {"function": function.__qualname__, "case": case, "result": function(**case)})


class Lab:
    """`size` is toy, quick or full. `measured` collects the raw results."""

    def __init__(self, folder: Path, size: str, seeds: int | None = None) -> None:
        self.folder, self.size, self.measured = folder, size, list[Any]()
        self.seeds, self.rounds = seeds or self.pick(1, 2, 3), self.pick(2, 3, 9)
        self._pools: dict[tuple[int, bool], ProcessPoolExecutor] = {}
        (folder / "kept").mkdir(parents=True, exist_ok=True)

    def pick(self, toy: Any, quick: Any, full: Any) -> Any:
        return {"toy": toy, "quick": quick, "full": full}[self.size]

    def sweep(
        self,
        function: Callable[..., Any],
        cases: Sequence[Case],
        *,
        timed: bool = False,
        devices: int = 1,
    ) -> list[Any]:
        """`function(**case)` for each case, in other processes. Both must be fit for JSON.

        A result is kept, and serves again for the same case and code. Timed cases run one by one.
        """
        source = Path(sys.modules[function.__module__].__file__ or "").read_text(encoding="utf-8")
        keys = (
            json.dumps([code_digest(), source, function.__qualname__, devices, x]) for x in cases
        )
        paths = [
            self.folder / "kept" / f"{hashlib.sha256(x.encode()).hexdigest()[:20]}.json"
            for x in keys
        ]
        left = {path: case for path, case in zip(paths, cases, strict=True) if _read(path) is None}
        bar = {
            "desc": f"  {function.__name__}",
            "total": len(cases),
            "initial": len(cases) - len(left),
        }
        started = [
            self._pool(devices, timed).submit(_measure, path, function, x)
            for path, x in left.items()
        ]
        for future in tqdm(as_completed(started), unit="case", **bar):
            future.result()
        self.measured += (found := list(map(_read, paths)))
        return [entry["result"] for entry in found]

    def _pool(self, devices: int, timed: bool) -> ProcessPoolExecutor:
        if (devices, timed) not in self._pools:
            workers, spawn = (
                1 if timed else min(core_count(), 4),
                multiprocessing.get_context("spawn"),
            )
            self._pools[devices, timed] = ProcessPoolExecutor(workers, spawn, _set_up, (devices,))
        return self._pools[devices, timed]

    def close(self) -> None:
        """Ends the processes, and with them the memory that they hold."""
        while self._pools:
            self._pools.popitem()[1].shutdown(cancel_futures=True)


def _read(path: Path) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None
