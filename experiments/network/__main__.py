"""Trains between real processes on limited links, beside PyTorch's DDP, ZeRO and FSDP.

python -m experiments.network [--parts=rates,jobs,in_memory,loss,tuning,local,slow] [--ranks=2,4]

Most need the right to make network namespaces, and are skipped without it. `slow` races torchft,
from the extra `network`, and takes its delay from VDE's wirefilter.
"""

import collections
import contextlib
import importlib.util
import itertools
from pathlib import Path

import numpy as np
from absl import app, flags

from experiments import trials, workloads
from experiments.cluster.networks import NO_RIGHTS, Limits, Network, Switched, built
from experiments.findings import Finding, Row, raw, spread, table, within
from experiments.lab import HAS_TORCH, Lab, run_parts
from experiments.network import local, races, sharing
from experiments.network.contenders import OURS, model
from experiments.network.worker import Race
from experiments.workloads import timing_config
from sunformer.parallel.mesh import simulate_devices
from sunformer.perf.allocator import keep_freed_memory, restart_with_huge_pages
from sunformer.training.trainer import make_trainer

PARTS = flags.DEFINE_list(
    "parts", "rates,jobs,in_memory,loss,tuning,local,slow", "which tables to make"
)
RANKS = flags.DEFINE_list("ranks", "2,4", "counts of processes")
RATES = flags.DEFINE_list("rates", "10000,2000,1000,250", "in Mbit/s")
TOKENS = flags.DEFINE_list("tokens", "128,640,2048", "of each rank in a step; multiples of 64")
RECIPES = flags.DEFINE_list("recipes", list(local.RECIPES), "the inner optimizers of local steps")
ROUNDS = flags.DEFINE_integer("rounds", 5, "turns per contender")
COMPILED = flags.DEFINE_bool("compiled", False, "compiles PyTorch's steps")
STEPS = flags.DEFINE_integer("steps", 2000, "of each run whose loss is compared")
TOY = flags.DEFINE_bool("toy", False, "shrinks everything, to check that it runs")
OUT = flags.DEFINE_string("out", "results/network", "stem of the report's files")

_OURS = {name: OURS[name] for name in ("auto", "defaults, int8", "ring")}
_THEIRS = ["DDP", "DDP, float16", "ZeRO", "FSDP"] * HAS_TORCH


def _skipped(title: str) -> Finding:
    return Finding(title, f"It {NO_RIGHTS}.", results={"skipped": NO_RIGHTS})


def _lab() -> contextlib.closing[Lab]:
    """Finished runs are kept, so a command can be given again after an interruption."""
    size = "toy" if TOY.value else "full"
    return contextlib.closing(Lab(Path(OUT.value).with_suffix(".runs"), size))


def rates() -> Finding:
    finding = Finding("A step on limited links", results=(results := {}))
    limits = [Limits(), *(Limits(float(x)) for x in RATES.value)]
    tables = collections.defaultdict[str, list[Row]](list)
    for count, tokens in itertools.product(map(int, RANKS.value), map(int, TOKENS.value)):
        settings = model(count, tokens, TOY.value)
        with built(Switched(count)) as hosts:
            if not hosts:
                return _skipped(finding.title)
            race = Race(hosts.owner, settings, _OURS, _THEIRS, limits, ROUNDS.value, COMPILED.value)
            found = races.run(hosts, race)
        results[f"{count} ranks, {tokens} tokens"] = {races.label(k): x for k, x in found.items()}
        for caption, rows in {
            f"ms a step on {count} ranks": races.step_times(found),
            f"Speed on {count} ranks": races.ratios(found),
            f"The cost model's error on {count}": races.predictions(found, settings, count),
        }.items():
            tables[caption] += [{"tokens": f"{tokens:,}"} | row for row in rows]
    finding.parts |= tables
    return finding


def jobs() -> Finding:
    title = f"Two jobs on {sharing.HOSTS} hosts, with wires of {sharing.MEGABITS} Mbit/s"
    with built(Network(sharing.HOSTS)) as hosts:
        if not hosts:
            return _skipped(title)
        found = sharing.step_seconds(hosts, ROUNDS.value)
    times = races.timings(found)
    rows = [
        {"planned": name, "orders": found[name]["orders"], "the slower job's ms a step": x}
        | {"sooner by": f"{1 - x.seconds / times['apart'].seconds:.0%}"}
        for name, x in times.items()
    ]
    return table(title, rows, found)


def in_memory() -> Finding:
    settings = model(2, toy=TOY.value) | {"mesh.data": 2}
    trainers = {
        name: make_trainer(timing_config(settings, OURS[name]))
        for name in ("auto", "replicated", "xla", "ring")
    }
    times = workloads.time_steps(trainers, 3 * ROUNDS.value)
    rows = [
        {
            "collective": name,
            "ms": x,
            "over replicated": f"{x.speedup_over(times['replicated']):.2f}×",
        }
        for name, x in times.items()
    ]
    return table("A step on 2 devices in one process", rows, raw(times))


def loss() -> Finding:
    formats = "float32", "bfloat16", "int8"
    with _lab() as lab:
        ring = trials.small_run(lab) if TOY.value else {"train.steps": STEPS.value}
        ring |= {"mesh.data": 4, "optimizer.collective": "ring"}
        both = ({"optimizer.transport": x, "optimizer.weight_transport": x} for x in formats)
        cases = [{"settings": ring | x, "seeds": lab.seeds} for x in both]
        runs = lab.sweep(trials.train, cases, devices=4)
    losses = dict(zip(formats, map(trials.values, runs), strict=True))
    gaps = {name: np.subtract(x, losses["float32"]) for name, x in losses.items()}
    rows = [
        {"transport": name, "validation loss": spread(x, ".4f")}
        | {"over float32": spread(gaps[name], "+.4f")}
        for name, x in losses.items()
    ]
    finding = table("shakespeare_char on a ring of 4, by the format of both ways", rows, losses)
    finding.claims += [
        within(f"Transport in {x} keeps the loss", "loss over float32's", gaps[x], 0.01)
        for x in formats[1:]
    ]
    return finding


def tuning() -> Finding:
    with _lab() as lab:
        return local.tuning(lab)


def local_losses() -> Finding:
    with _lab() as lab:
        return local.losses(lab, RECIPES.value)


def slow() -> Finding:
    if not importlib.util.find_spec("torchft"):
        return Finding("A race on a slow link", "It needs the extra `network`.", results={})
    return local.race(TOY.value)


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    keep_freed_memory()
    simulate_devices(2)
    run_parts(
        PARTS.value, OUT.value, rates, jobs, in_memory, loss, tuning, slow, local=local_losses
    )


if __name__ == "__main__":
    app.run(main)
