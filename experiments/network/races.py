"""Whole steps on limited links, beside PyTorch and beside the cost model."""

import dataclasses
import json
import statistics
import sys
from collections.abc import Sequence

from experiments.cluster.jobs import run_for_results, scratch
from experiments.cluster.networks import Limits, Switched
from experiments.findings import Row
from experiments.network.contenders import OURS
from experiments.network.worker import Race
from experiments.workloads import Settings, timing_config
from sunformer.analysis.cost import CostModel
from sunformer.analysis.link_costs import exposed_share
from sunformer.analysis.machines import load_machine
from sunformer.checkpoints.workdir import Record
from sunformer.config.fields import MeshConfig
from sunformer.parallel.route import Route
from sunformer.perf.timing import Timing

Results = dict[Limits, Record]  # and then by contender


def run(hosts: Switched, race: Race) -> Results:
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
        fixed = [x for x in times if x in OURS and not x.startswith("auto")]
        how = f"{(route.bucket_bytes or 0) / 2**20:.0f} MB" + ", overlapped" * route.overlap
        row: Row = {"links": label(limits), "auto is": how + ", two levels" * (route.chips > 1)}
        row["over our best"] = _over(times, "auto", fixed)
        if theirs:
            row["over their best in float32"] = _over(
                times, "auto", [x for x in theirs if "16" not in x]
            )
        if {"auto, int8", "DDP, float16"} <= set(times):
            row["int8 over their best"] = _over(times, "auto, int8", theirs)
            free = Timing(results[Limits()]["DDP, float16"]["seconds"]).seconds
            row["the limit's share of DDP, float16"] = (
                f"{1 - free / times['DDP, float16'].seconds:.0%}"
            )
        rows.append(row)
    return rows


def _over(times: dict[str, Timing], ours: str, others: Sequence[str]) -> str:
    best = min(others, key=lambda x: times[x].seconds)
    return f"{times[ours].speedup_over(times[best]):.2f}× {best}"


def predictions(results: Results, settings: Settings, count: int) -> list[Row]:
    """The cost model's links alone: the step with no limit stands for the compute."""
    rows = []
    for limits, found in results.items():
        if not limits.megabits:
            continue
        links = {"group_link": limits.megabits * 125_000, "hop_seconds": limits.delay_ms / 1e3}
        machine = dataclasses.replace(load_machine("h100"), devices_per_chip=1, **links)  # type: ignore[arg-type]
        ring = CostModel(timing_config(settings), machine).ring(MeshConfig(count))
        row: Row = {"links": label(limits)}
        for name in ("ring", "ring, overlapped"):
            busy = timings(results[Limits()])[name].seconds
            said = busy + ring.seconds * (exposed_share(ring, busy) if "overlapped" in name else 1)
            row[name] = f"{said / timings(found)[name].seconds - 1:+.0%}"
        rows.append(row)
    return rows
