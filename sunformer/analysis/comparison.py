"""Several runs on one page: `sunformer report A B C`."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from sunformer.analysis import metrics, plots, report, run_settings
from sunformer.analysis.history import History
from sunformer.analysis.intervals import Estimate, estimate
from sunformer.analysis.page import SECTIONS, Part, Rows, formatted, render, shown
from sunformer.analysis.run_settings import differing
from sunformer.checkpoints.workdir import Record
from sunformer.config.fields import RULE_FIELDS, SCHEDULE_FIELDS
from sunformer.files import JsonObject
from sunformer.training.parts import is_from_python

_NORM_CEILING = 100  # times the highest first norm, or a diverged run flattens the rest


def page(runs: Sequence[History]) -> str:
    """Returns the HTML page that compares the runs' outcomes, settings and curves."""
    return render(f"{len(runs)} runs compared", SECTIONS, sections=_sections(_named(runs)))


def paper_parts(runs: Sequence[History]) -> dict[str, Figure | Rows]:
    """Returns the figures of one run or of several by caption, with tables of what they show."""
    named = _named(runs)
    stated = {name: run_settings.stated(run) for name, run in named.items()}
    varying = differing(list(stated.values()))
    parts: dict[str, Figure | Rows] = {
        "runs": [
            {"run": name, "state": run.state}
            | run_settings.costs(run)
            | {k: x for k, x in _numbers(run.last_validation).items() if k.startswith("val_")}
            | {k: x for k, x in stated[name].items() if k in varying}
            for name, run in named.items()
        ],
        "settings": run_settings.settings_table(list(stated.values())),
        "metrics": [{"run": k} | _numbers(x) for k, run in named.items() for x in run.metrics],
        "seeds": [row | mean.columns("last validation loss, ") for row, mean in _by_seed(named)],
    }
    sections = _sections(named) if runs[1:] else _loss_sections(named) | report.sections(runs[0])
    for heading, section in sections.items():
        parts |= {str(x.get_label() or heading): x for x in section if isinstance(x, Figure)}
    return parts


def _numbers(record: Record) -> Record:
    """Returns a record's single numbers, with NaN for one that was not finite."""
    return {
        name: math.nan if x is None else x
        for name, x in record.items()
        if not isinstance(x, dict | list)
    }


def _named(runs: Sequence[History]) -> dict[str, History]:
    names = short_names([run.workdir for run in runs])
    return {f"{n}. {name}": run for n, (name, run) in enumerate(zip(names, runs, strict=True), 1)}


def _by_seed(runs: Mapping[str, History]) -> list[tuple[JsonObject, Estimate]]:
    """Averages the last validation loss of each group of runs that differ only in their seed."""
    groups: dict[str, dict[str, History]] = {}
    for name, run in runs.items():
        if run.settings and run.state != "unfinished":
            others = run_settings.in_effect(run.settings) | {"train.seed": None}
            groups.setdefault(json.dumps(others), {})[name] = run
    found = []
    for group in groups.values():
        seeds = [run.settings["train.seed"] for run in group.values()]
        if len(set(seeds)) == len(seeds) > 1:  # a seed that is repeated is no new sample
            losses = [
                math.nan if run.state == "diverged" else run.summary.get("val_loss", math.nan)
                for run in group.values()
            ]
            found.append(({"runs": "; ".join(group)}, estimate(losses)))
    return found


def _loss_sections(runs: Mapping[str, History]) -> dict[str, list[Part]]:
    """Draws the training and the validation loss by step, by seconds and by tokens."""
    training = {name: plots.training_loss(run.metrics) for name, run in runs.items()}
    validation = {name: plots.series(run.metrics, "val_loss") for name, run in runs.items()}
    ceiling = plots.loss_ceiling(*training.values(), *validation.values())
    axes = {"seconds of training": {name: run.clock for name, run in runs.items()}}
    tokens = {name: plots.series(run.metrics, "tokens_seen") for name, run in runs.items()}
    if any(tokens.values()):
        axes["tokens"] = tokens
    sections: dict[str, list[Part]] = {}
    for title, by_step in {"training loss": training, "validation loss": validation}.items():
        figures: list[Part] = [plots.curves_figure(by_step, "step", title, ceiling)]
        for x, places in axes.items():
            curves = {name: _along(by_step[name], places[name]) for name in runs}
            figures.append(plots.curves_figure(curves, x, title, ceiling))
        sections[title.capitalize()] = figures
    return sections


def _sections(named: Mapping[str, History]) -> dict[str, list[Part]]:
    origins = {name: run_settings.origins(run) for name, run in named.items()}
    sections: dict[str, list[Part]] = {
        "Runs": [[{"run": name} | _outcome(run) for name, run in named.items()], *_notes(named)],
        "Settings that differ": [_table("setting", {k: settings(x) for k, x in named.items()})],
    }
    if groups := _by_seed(named):
        rows = [
            row | {"mean last validation loss": x.mean, "95% interval": x.interval()}
            for row, x in groups
        ]
        sections["Runs that differ only in their seed"] = [shown(rows)]
    sections |= _loss_sections(named)
    rates = {name: plots.series(run.metrics, "learning_rate") for name, run in named.items()}
    norms = {name: plots.series(run.metrics, "grad_norm") for name, run in named.items()}
    ceiling = _NORM_CEILING * plots.highest_start(*norms.values())
    sections["Learning rate and gradient norm"] = [
        plots.curves_figure(rates, "step", "learning rate"),
        plots.curves_figure(norms, "step", "gradient norm", ceiling),
    ]
    if others := _other_metrics(named):
        sections["Other metrics"] = others
    sections["Code and machines that differ"] = [_table("part", origins)]
    sections["Workdirs"] = [[{"run": k, "workdir": x.workdir} for k, x in named.items()]]
    return sections


def _other_metrics(runs: Mapping[str, History]) -> list[Part]:
    """Draws each further metric that is one number a step, with a curve for each run."""
    curves = {
        name: {
            k: x
            for group in metrics.curves_by_metric(run.metrics).values()
            for k, x in group.items()
        }
        for name, run in runs.items()
    }
    logged = dict.fromkeys(key for run in runs.values() for record in run.metrics for key in record)
    return [
        plots.curves_figure({name: own.get(key, {}) for name, own in curves.items()}, "step", key)
        for key in logged
        if key not in ("learning_rate", "grad_norm") and any(key in own for own in curves.values())
    ]


def short_names(workdirs: Sequence[Path]) -> list[str]:
    """Returns the shortest suffix of each path that tells it from the others."""
    paths = [workdir.resolve().parts for workdir in workdirs]

    def short(path: tuple[str, ...]) -> str:
        ends = (path[-size:] for size in range(1, len(path)))
        unique = (end for end in ends if [x[-len(end) :] for x in paths].count(end) == 1)
        return str(Path(*next(unique, path)))

    return list(map(short, paths))


def settings(run: History) -> JsonObject:
    """Returns a run's settings, without those that a user's model or optimizer left unused."""
    unused = run_settings.unused_by_model(run.settings)
    if is_from_python(run.settings.get("optimizer.name")):
        unused |= {f"optimizer.{name}" for name in (*RULE_FIELDS, *SCHEDULE_FIELDS)}
    return {name: x for name, x in run.settings.items() if name not in unused}


def _table(kind: str, runs: Mapping[str, Mapping[str, object]]) -> Part:
    """Tabulates the values that differ between runs, with the longer side down the page."""
    if not (keys := differing(list(runs.values()))):
        return "None, as far as the runs have recorded them."

    def cell(name: str, key: str) -> str:
        value = runs[name].get(key, "–")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    if len(runs) > len(keys):
        return [{"run": name} | {key: cell(name, key) for key in keys} for name in runs]
    return [{kind: key} | {name: cell(name, key) for name in runs} for key in keys]


def _outcome(run: History) -> dict[str, str]:
    losses = plots.series(run.metrics, "val_loss")
    figures = {
        "state": (run.state, ""),
        "steps": (run.steps, ","),
        "seconds": (run.training_seconds, ",.1f"),
        "last validation loss": (run.last_validation.get("val_loss"), ".5g"),
        "lowest": (min(filter(math.isfinite, losses.values()), default=None), ".5g"),
        "accuracy": (run.last_validation.get("val_accuracy"), ".1%"),
        "tokens a second": (run.summary.get("tokens_per_second"), ",.0f"),
        "MFU": (run.summary.get("mfu"), ".1%"),
    }
    return formatted(figures)


def _notes(runs: Mapping[str, History]) -> Iterator[str]:
    yield "Seconds are those of training, without compiling and evaluating."
    for note in dict.fromkeys(note for run in runs.values() for note in _caveats(run)):
        names = [name for name, run in runs.items() if note in _caveats(run)]
        yield f"{note}: {'every run' if len(names) == len(runs) else '; '.join(names)}"


def _caveats(run: History) -> list[str]:
    lacks = {key for x in run.metrics if "loss" in x for key in {"mean_loss", "seconds"} - x.keys()}
    caveats = {
        "Nothing is logged yet": not run.metrics,
        "The loss is of single steps, and not the mean of an interval": "mean_loss" in lacks,
        "The time is worked out from other records": "seconds" in lacks and run.clock,
        "The time is unknown, so no curve by time is drawn": "seconds" in lacks and not run.clock,
        "The settings are unknown": not run.settings,
        "The settings changed at a resume, and the last are shown": "before" in run.settings,
        "The code and the machine were not recorded": not run.starts,
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def _along(curve: plots.Curve, places: Mapping[float, float]) -> plots.Curve:
    """Turns a curve by step into one by `places`, such as each step's seconds."""
    return {places[step]: loss for step, loss in curve.items() if step in places}
