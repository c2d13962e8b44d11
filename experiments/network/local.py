"""Local steps: the outer optimizer's settings, the loss and bytes, and a race on a slow link."""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np

from experiments import trials
from experiments.cluster.jobs import run_for_results, scratch
from experiments.cluster.networks import NO_DELAY, NO_RIGHTS, Limits, Switched, built
from experiments.findings import Finding, Row, gain, spread, table, within
from experiments.lab import Lab
from experiments.network.races import label
from experiments.network.slow_link import OURS, SlowRace
from experiments.workloads import Settings
from sunformer.checkpoints.workdir import Record, read_summary
from sunformer.cli.launch import PROGRAM
from sunformer.cluster.supervisor import run_once

SMALL: Settings = {
    "model.layers": 3,
    "model.width": 128,
    "train.batch_size": 32,
    "train.steps": 800,
    "data.validation_fraction": 0.05,
}
RECIPES: dict[str, Settings] = {
    "AdamW": {"optimizer.learning_rate": 1e-2},
    "Muon": {
        "model.family": "nanochat",
        "optimizer.name": "muon",
        "optimizer.learning_rate": 1e-2,
        "optimizer.schedule": "wsd",
    },
}
PERIOD = 24
MOST_LOSS = {2: 0.01, 4: 0.025}  # over the synchronous run's, by groups
_TUNED_ON: Settings = {"model.width": 64, "train.seed": 100}
_OUTER = [(1.0, 0.0), (1.0, 0.3), (0.7, 0.5), (0.8, 0.6), (0.6, 0.7)]  # rates and momenta
_LINKS = Limits(100), Limits(100, delay_ms=50)
_RACED: Settings = {
    "boost": "O2",
    "model.layers": 2,
    "model.width": 256,
    "train.batch_size": 16,
    "train.steps": 1600,  # of which half may go on reaching the loss
    "data.validation_fraction": 0.004,
    "optimizer.learning_rate": 2e-3,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 20,
}
_TARGET = 2.25
_CONTENDERS: list[tuple[str, dict[str, float]]] = [
    (OURS, {"optimizer.local_steps": 20}),
    (OURS, {"optimizer.local_steps": 20, "optimizer.fragments": 2}),
    ("torchft's DiLoCo", {"period": 20, "outer_rate": 0.8, "momentum": 0.6, "delay": 0}),
    (
        "torchft's DiLoCo",
        {"period": 20, "outer_rate": 0.8, "momentum": 0.6, "delay": 5, "alpha": 0.5},
    ),
    (
        "torchft's DiLoCo",
        {"period": 40, "outer_rate": 0.8, "momentum": 0.6, "delay": 5, "alpha": 0.5},
    ),
    ("PowerSGD", {"rank": 4}),
    ("PowerSGD", {"rank": 16}),
    ("PostLocalSGD", {"period": 20}),
    ("PostLocalSGD", {"period": 40}),
    ("DDP with accumulation", {"period": 2}),
    ("DDP with accumulation", {"period": 4, "rate": 3e-3}),
]


def _settings(lab: Lab, recipe: str) -> Settings:
    return SMALL | RECIPES[recipe] | lab.pick(trials.small_run(lab), {}, {})


def _loss(settings: Settings) -> float:
    return trials.final_loss(trials.new_loop(trials.config_of(settings)))["loss"]


def tuning(lab: Lab) -> Finding:
    """Tries the outer optimizer's settings on 4 simulated groups, with another width and seed."""
    local = {"mesh.data": 4, "optimizer.local_steps": PERIOD}
    outer = [
        local | {"optimizer.outer_learning_rate": rate, "optimizer.outer_momentum": momentum}
        for rate, momentum in lab.pick(_OUTER[:1], _OUTER, _OUTER)
    ]
    cases = [
        {"settings": _settings(lab, recipe) | lab.pick({}, _TUNED_ON, _TUNED_ON) | changes}
        for changes in ({}, *outer)
        for recipe in RECIPES
    ]
    synchronous, *losses = np.reshape(lab.sweep(_loss, cases, devices=4), (-1, len(RECIPES)))
    rows = [
        {"outer rate": rate, "momentum": momentum}
        | {name: f"{x:+.1%}" for name, x in zip(RECIPES, each / synchronous - 1, strict=True)}
        for (rate, momentum), each in zip(_OUTER, losses, strict=False)
    ]
    return table("Validation loss over the synchronous run's, on 4 groups", rows, lab.measured)


def _in_processes(settings: Settings, count: int) -> Record:
    """Runs the whole command on links of 100 Mbit/s. Returns its loss, and a host's mean bytes."""
    with built(Switched(count)) as hosts, scratch() as folder:
        if not hosts:
            return {}
        hosts.limit(_LINKS[0] if settings.get("optimizer.local_steps") else Limits())
        flags = (f"--config.{name}={x}" for name, x in (settings | {"boost": "O1"}).items())
        command = [
            *PROGRAM,
            "train",
            "--config=shakespeare_char",
            f"--workdir={folder}/run",
            *flags,
        ]
        if status := run_once(hosts, [*command, "--noprobe"]):
            sys.exit(status)
        summary = read_summary(folder / "run") or {}
        return {"loss": summary["val_loss"], "bytes": np.mean(hosts.sent_bytes())}


def losses(lab: Lab, recipes: list[str]) -> Finding:
    """Compares whole jobs at equal tokens. The bytes include the start and the last checkpoint."""
    finding = Finding("Local steps at equal tokens", results=(results := {}))
    rows: list[Row] = []
    once = {"train.eval_every": 0, "checkpoint.every": 0, "train.sample_tokens": 0}
    for recipe in recipes:
        settings = _settings(lab, recipe) | once
        seeds = [{"train.seed": x} for x in range(lab.seeds)]
        # The synchronous loss is the same on any mesh, and its bytes on any seed.
        plain = np.array(lab.sweep(_loss, [{"settings": settings | x} for x in seeds]))
        for count, limit in MOST_LOSS.items():
            local = settings | {"optimizer.local_steps": PERIOD}
            cases = [
                {"settings": x, "count": count} for x in (settings, *(local | x for x in seeds))
            ]
            synchronous, *runs = lab.sweep(_in_processes, cases, timed=True)
            if not synchronous:
                return Finding(finding.title, f"It {NO_RIGHTS}.", results={"skipped": NO_RIGHTS})
            results[f"{recipe}, {count}"] = {"synchronous": [*plain, synchronous], "local": runs}
            gaps = np.array(trials.values(runs)) / plain - 1
            fewer = synchronous["bytes"] / np.array(trials.values(runs, "bytes"))
            rows.append(
                {"inner optimizer": recipe, "groups": count, "synchronous loss": spread(plain)}
                | {"with local steps": spread(trials.values(runs)), "gap": spread(gaps, "+.1%")}
                | {"MB that a host sends": f"{synchronous['bytes'] / 1e6:,.0f}"}
                | {"times fewer": spread(fewer, ".0f")}
            )
            text = f"{count} groups with {recipe} keep the loss"
            finding.claims.append(within(text, "relative gap", np.maximum(gaps, 0), limit))
    finding.parts[""] = rows
    return finding


def race(toy: bool) -> Finding:
    title = f"Seconds to a validation loss of {_TARGET}, on 2 hosts"
    settings, target, contenders = _RACED, _TARGET, _CONTENDERS
    if toy:
        settings = _RACED | {"model.width": 16, "train.steps": 160}
        target, contenders = 4.0, list(dict(reversed(_CONTENDERS)).items())
    with built(Switched(2)) as hosts, scratch() as folder, contextlib.ExitStack() as stack:
        if not hosts:
            return Finding(title, f"It {NO_RIGHTS}.", results={"skipped": NO_RIGHTS})
        links = _LINKS if hosts.add_delay_line(_LINKS[1].delay_ms, stack) else _LINKS[:1]
        plan = SlowRace(hosts.owner, settings, target, contenders, list(links))
        (folder / "race.json").write_text(json.dumps(plan))
        command = [sys.executable, "-m", "experiments.network.slow_link", str(folder)]
        found = run_for_results(hosts, command, Path(folder))

    seconds = np.array([np.multiply(x["seconds"], x["steps"] or np.inf) for x in found])
    rows = [
        {
            "method": name,
            "settings": ", ".join(f"{k.split('.')[-1]} {x}" for k, x in options.items()),
        }
        | {"steps": f"{result['steps']:.0f}" if result["steps"] else "not reached"}
        | {
            label(link): f"{x:.0f}" if result["steps"] else ""
            for link, x in zip(links, times, strict=True)
        }
        for (name, options), result, times in zip(contenders, found, seconds, strict=True)
    ]
    finding = table(title, rows, found, "" if links == _LINKS else f"A delay {NO_DELAY}.")
    is_ours = np.array([name == OURS for name, _ in contenders])
    for link, times in zip(links, seconds.T, strict=True):
        ratio = times[~is_ours].min() / times[is_ours].min()
        finding.claims.append(gain("Local steps get there sooner", f"at {label(link)}", [ratio]))
    return finding
