"""Trains between real processes on limited links, beside PyTorch's DDP, ZeRO and FSDP.

python -m experiments.network [--parts=rates,jobs,in_memory,loss] [--ranks=2,4]

The first two need the right to make network namespaces, and are skipped without it.
"""

import contextlib
from pathlib import Path

import numpy as np
from absl import app, flags

from experiments import trials, workloads
from experiments.cluster.networks import NO_RIGHTS, Limits, Network, Switched, built
from experiments.findings import Finding, raw, spread, table, within
from experiments.lab import HAS_TORCH, Lab, run_parts
from experiments.network import races, sharing
from experiments.network.contenders import OURS, TOKENS_A_RANK, model
from experiments.network.worker import Race
from experiments.workloads import Settings, timing_config
from sunformer.parallel.mesh import simulate_devices
from sunformer.perf.allocator import keep_freed_memory, restart_with_huge_pages
from sunformer.training.trainer import make_trainer

PARTS = flags.DEFINE_list("parts", "rates,jobs,in_memory,loss", "which tables to make")
RANKS = flags.DEFINE_list("ranks", "2,4", "counts of processes")
RATES = flags.DEFINE_list("rates", "10000,2000,1000,250", "in Mbit/s")
TOKENS = flags.DEFINE_integer("tokens", TOKENS_A_RANK, "of each rank in a step; a multiple of 64")
ROUNDS = flags.DEFINE_integer("rounds", 5, "turns per contender")
COMPILED = flags.DEFINE_bool("compiled", False, "compiles PyTorch's steps")
STEPS = flags.DEFINE_integer("steps", 2000, "of each run whose loss is compared")
TOY = flags.DEFINE_bool("toy", False, "shrinks everything, to check that it runs")
OUT = flags.DEFINE_string("out", "results/network", "stem of the report's files")

_DELAYED = Limits(1000, 2)
_THEIRS = ["DDP", "DDP, float16", "ZeRO", "FSDP"] * HAS_TORCH


def _model(ranks: int) -> Settings:
    return model(ranks, TOKENS.value, TOY.value)


def _skipped(title: str) -> Finding:
    return Finding(title, f"It {NO_RIGHTS}.", results={"skipped": NO_RIGHTS})


def rates() -> Finding:
    finding = Finding("A step on limited links", results=(results := {}))
    for count in map(int, RANKS.value):
        with built(Switched(count)) as hosts:
            if not hosts:
                return _skipped(finding.title)
            limits = [Limits(), *(Limits(float(x)) for x in RATES.value)]
            if hosts.can_delay():
                limits.append(_DELAYED)
            else:
                finding.text = "This kernel has no netem, so no link has a delay."
            names = [x for x in OURS if "levels" not in x] + _THEIRS
            race = Race(hosts.owner, _model(count), names, limits, ROUNDS.value, COMPILED.value)
            found = races.run(hosts, race)
        results[count] = {races.label(k): x for k, x in found.items()}
        finding.parts |= {
            f"ms a step on {count} ranks": races.step_times(found),
            f"Speed on {count} ranks": races.ratios(found),
            f"The cost model's error on {count}": races.predictions(found, _model(count), count),
        }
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
    settings = _model(2) | {"mesh.data": 2}
    trainers = {
        name: make_trainer(timing_config(settings, OURS[name]))
        for name in ("auto", "replicated", "xla", "ring")
    }
    times = workloads.time_steps(trainers, 3 * ROUNDS.value)
    rows = [
        {"collective": name, "ms": x, "auto over it": f"{times['auto'].speedup_over(x):.2f}×"}
        for name, x in times.items()
    ]
    return table("A step on 2 devices in one process", rows, raw(times))


def loss() -> Finding:
    """Finished runs are kept, so the command can be given again after an interruption."""
    size, formats = "toy" if TOY.value else "full", ("float32", "bfloat16", "int8")
    with contextlib.closing(Lab(Path(OUT.value).with_suffix(".runs"), size)) as lab:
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


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    keep_freed_memory()
    simulate_devices(2)
    run_parts(PARTS.value, OUT.value, rates, jobs, in_memory, loss)


if __name__ == "__main__":
    app.run(main)
