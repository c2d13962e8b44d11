"""What the records cost: the same loop with them and without, in turns.

Run as a script, it is one of the processes: python -m experiments.cluster.overhead FOLDER ROUNDS
"""

import contextlib
import json
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import jax

from experiments.cluster.jobs import run_for_results, scratch
from experiments.findings import Finding, table
from experiments.workloads import random_loop, timing_config
from sunformer.cluster.launcher import Local
from sunformer.jobs import monitoring
from sunformer.parallel import processes, timestamps
from sunformer.perf.allocator import keep_freed_memory, restart_with_huge_pages
from sunformer.perf.timing import Timing
from sunformer.training.loop import Loop
from sunformer.training.trainer import make_trainer

_TURN = 8  # steps: longer than a heartbeat


def measured(rounds: int) -> Finding:
    rows, results = [], {}
    for count in (1, 2):
        with scratch() as folder:
            command = [sys.executable, "-m", __spec__.name, str(folder), str(rounds)]
            results[count] = run_for_results(Local(count), command, folder)
        plain = results[count]["none"]
        for name, seconds in results[count].items():
            ratios = [a / b - 1 for a, b in zip(seconds, plain, strict=True)]
            low, middle, high = statistics.quantiles(ratios)
            error = 1.57 * (high - low) / rounds**0.5  # a 95% interval for the median
            cost = "" if name == "none" else f"{middle:+.1%} ±{error:.1%}"
            row = {"processes": count, "records": name, "step ms": Timing(seconds), "cost": cost}
            rows.append(row)
    return table("The cost of the records, on the shakespeare_char recipe", rows, results)


def _loop(timed: bool) -> Loop:
    loop = random_loop(make_trainer(timing_config(), timestamps=timed))
    loop.compiled()
    return loop


def _worker(folder: Path, rounds: int) -> None:
    processes.start(None)
    attempt, several = monitoring.join_attempt(folder, time.time()), jax.process_count() > 1
    loops = {"none": _loop(False), "by default": _loop(several)}
    if several:
        with mock.patch.object(timestamps, "are_native", return_value=False):
            loops["by callbacks"] = _loop(True)
    seconds: dict[str, list[float]] = {name: [] for name in loops}
    for number in range(rounds):
        for name, loop in list(loops.items())[:: 1 if number % 2 else -1]:
            records = monitoring.records(loop.trainer, attempt, loop.step)
            with contextlib.nullcontext() if name == "none" else records:
                processes.broadcast(None)
                before = loop.step_seconds
                list(loop.run_until(loop.step + _TURN))
                seconds[name].append((loop.step_seconds - before) / _TURN)
    if processes.is_rank_zero():
        (folder / "results.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    restart_with_huge_pages()
    keep_freed_memory()
    _worker(Path(sys.argv[1]), int(sys.argv[2]))
