"""Whole steps on limited links, beside PyTorch and beside the cost model."""

import dataclasses
import json
import statistics
import sys
from collections.abc import Sequence

from experiments.cluster.jobs import run_for_results, scratch
from experiments.cluster.networks import Limits
from experiments.findings import Row
from experiments.network.contenders import OURS
from experiments.network.worker import Race
from experiments.workloads import Settings, timing_config
from sunformer.analysis.cost import CostModel
from sunformer.analysis.link_costs import exposed_share
from sunformer.analysis.machines import load_machine
from sunformer.checkpoints.workdir import Record
from sunformer.cluster.launcher import Local
from sunformer.config.fields import MeshConfig
from sunformer.parallel.route import Route
from sunformer.perf.timing import Timing

Results = dict[Limits, Record]  # and then by contender


def run(hosts: Local, race: Race) -> Results:
    with scratch() as folder:
        (folder / "race.json").write_text(json.dumps(race))
        command = [sys.executable, "-m", "experiments.network.worker", str(folder)]
        found = run_for_results(hosts, command, folder)
    return dict(zip(race.limits, found, strict=True))


def label(limits: Limits) -> str:
    names = "{:,g} Mbit/s", "{:g} ms", "uplink {:,g} Mbit/s"
    return ", ".join(x.format(n) for x, n in zip(names, limits, strict=True) if n) or "no limit"


def timings(found: Record) -> dict[str, Timing]:
    return {name: Timing(x["seconds"]) for name, x in found.items()}


def step_times(results: Results) -> list[Row]:
    """Returns each contender's step times, and the bytes that a host sent at the last limits."""
    return [
        {"contender": name}
        | {label(limits): Timing(found[name]["seconds"]) for limits, found in results.items()}
        | {"sent, MB": f"{statistics.median(last['bytes']) / 1e6:.1f}"}
        for name, last in [*results.values()][-1].items()
    ]


def ratios(results: Results) -> list[Row]:
    rows = []
    for limits, found in results.items():
        times, route = timings(found), Route(*found["auto"]["route"])
        theirs = [x for x in times if x not in OURS]
        how = f"{(route.bucket_bytes or 0) / 2**20:.0f} MB" + ", overlapped" * route.overlap
        row: Row = {"links": label(limits), "auto is": how + ", two levels" * (route.chips > 1)}
        row["over the plain ring"] = f"{times['auto'].speedup_over(times['ring']):.2f}×"
        if theirs:
            in_float32 = [x for x in theirs if "16" not in x]
            row["over their best in float32"] = _over(times, "auto", in_float32)
            row["defaults and int8, over their best"] = _over(times, "defaults, int8", theirs)
        if Limits() in results:
            row["transfer hidden"] = _hidden(limits, found["auto"], results[Limits()]["auto"])
        rows.append(row)
    return rows


def _over(times: dict[str, Timing], ours: str, others: Sequence[str]) -> str:
    best = min(others, key=lambda x: times[x].seconds)
    return f"{times[ours].speedup_over(times[best]):.2f}× {best}"


def _hidden(limits: Limits, found: Record, unlimited: Record) -> str:
    """Returns 1 less the wait that the limit adds, over the bytes' time on the link.

    It is empty where that time is longer than the compute's.
    """
    if not limits.megabits:
        return ""
    transfer = statistics.median(found["bytes"]) / (limits.megabits * 125_000)
    waited, least = (statistics.median(x["waited"]) for x in (found, unlimited))
    compute = statistics.median(unlimited["seconds"]) - least
    return f"{min(1 - (waited - least) / transfer, 1):.0%}" if transfer < compute else ""


def predictions(results: Results, settings: Settings, count: int) -> list[Row]:
    """The cost model's links alone: the step with no limit stands for the compute."""
    rows = []
    for limits, found in results.items():
        if not limits.megabits:
            continue
        machine = dataclasses.replace(
            load_machine("h100"), devices_per_chip=1, group_link=limits.megabits * 125_000
        )
        row: Row = {"links": label(limits)}
        for name in ("ring", "auto"):
            route = Route(*found[name]["route"])
            overlaps = route.overlap and name == "auto"
            chosen = {"optimizer.overlap": overlaps, "optimizer.bucket_bytes": route.bucket_bytes}
            ring = CostModel(timing_config(settings, chosen), machine).ring(MeshConfig(count))
            busy = timings(results[Limits()])[name].seconds
            said = busy + ring.seconds * (exposed_share(ring, busy) if overlaps else 1)
            row[name] = f"{said / timings(found)[name].seconds - 1:+.0%}"
        rows.append(row)
    return rows
