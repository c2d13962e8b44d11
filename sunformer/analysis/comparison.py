"""Several runs on one page: `sunformer report A B C`."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sunformer.analysis import metrics, plots
from sunformer.analysis.history import History
from sunformer.analysis.page import Part, formatted, render
from sunformer.analysis.report import SECTIONS, origin
from sunformer.config.fields import RULE_FIELDS, SCHEDULE_FIELDS
from sunformer.files import JsonObject
from sunformer.training.parts import is_from_python

_OF_ANY_MODEL = ("model.module", "model.seq_len")  # the other fields are for our own
# An axis stops at this many times the highest first value, or a diverged run flattens the rest.
_LOSS_CEILING, _NORM_CEILING = 1.25, 100


def page(runs: Sequence[History]) -> str:
    """Returns the HTML page that compares the runs' outcomes, settings and curves."""
    names = short_names([run.workdir for run in runs])
    named = {f"{n}. {name}": run for n, (name, run) in enumerate(zip(names, runs, strict=True), 1)}
    origins = {name: _origins(run) for name, run in named.items()}
    sections: dict[str, list[Part]] = {
        "Runs": [[{"run": name} | _outcome(run) for name, run in named.items()], *_notes(named)],
        "Settings that differ": [_table("setting", {k: settings(x) for k, x in named.items()})],
    }
    training = {name: plots.training_loss(run.metrics) for name, run in named.items()}
    validation = {name: plots.series(run.metrics, "val_loss") for name, run in named.items()}
    ceiling = _LOSS_CEILING * _highest_start(*training.values(), *validation.values())
    for title, by_step in {"training loss": training, "validation loss": validation}.items():
        by_time = {name: _by_time(by_step[name], run.clock) for name, run in named.items()}
        sections[title.capitalize()] = [
            plots.curves_figure(by_step, "step", title, ceiling),
            plots.curves_figure(by_time, "seconds of training", title, ceiling),
        ]
    rates = {name: plots.series(run.metrics, "learning_rate") for name, run in named.items()}
    norms = {name: plots.series(run.metrics, "grad_norm") for name, run in named.items()}
    ceiling = _NORM_CEILING * _highest_start(*norms.values())
    sections["Learning rate and gradient norm"] = [
        plots.curves_figure(rates, "step", "learning rate"),
        plots.curves_figure(norms, "step", "gradient norm", ceiling),
    ]
    if others := _other_metrics(named):
        sections["Other metrics"] = others
    sections["Code and machines that differ"] = [_table("part", origins)]
    sections["Workdirs"] = [[{"run": k, "workdir": x.workdir} for k, x in named.items()]]
    return render(f"{len(runs)} runs compared", SECTIONS, sections=sections)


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
    unused = set[str]()
    if run.settings.get("model.module"):
        unused |= {name for name in run.settings if name.startswith("model.")} - {*_OF_ANY_MODEL}
    if is_from_python(run.settings.get("optimizer.name")):
        unused |= {f"optimizer.{name}" for name in (*RULE_FIELDS, *SCHEDULE_FIELDS)}
    return {name: x for name, x in run.settings.items() if name not in unused}


def differing(runs: Sequence[Mapping[str, object]]) -> list[str]:
    """Returns the keys whose values differ among the runs that have them."""
    return [
        key
        for key in sorted({key for run in runs for key in run})
        if any(run[key] != next(x[key] for x in runs if key in x) for run in runs if key in run)
    ]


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


def _origins(run: History) -> dict[str, str]:
    """Returns a run's commits, versions and machine. If a resume changed one, it lists each."""
    starts = list(map(origin, run.starts))
    keys = {key for start in starts for key in start}
    return {key: ", then ".join(dict.fromkeys(x[key] for x in starts if key in x)) for key in keys}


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


def _highest_start(*curves: plots.Curve) -> float:
    starts = (next((y for y in curve.values() if math.isfinite(y)), 0.0) for curve in curves)
    return max(abs(start) for start in starts) or math.inf


def _by_time(curve: plots.Curve, clock: Mapping[float, float]) -> plots.Curve:
    return {clock[step]: loss for step, loss in curve.items() if step in clock}
