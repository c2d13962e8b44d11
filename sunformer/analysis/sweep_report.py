"""A sweep as one page, or as a paper's files: trials over their seeds, by field and by tokens."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

from matplotlib.figure import Figure

from sunformer.analysis import plots, run_settings, seed_plots
from sunformer.analysis.history import History, read_history
from sunformer.analysis.intervals import estimate
from sunformer.analysis.page import SECTIONS, Part, Rows, render, shown
from sunformer.checkpoints.ranking import cost_sign, logged_name
from sunformer.checkpoints.sweep_file import Sweep, SweepRun, Trial, read_sweep
from sunformer.checkpoints.workdir import Record, has_begun
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.trees import by_name

_MOST_CURVES = 10  # in a figure, as there are colours
_FAR_OFF = 3  # times the median error, above which a result would flatten the others in a figure
_STATED_ELSEWHERE = ("base", "given", "seeds")  # of the plan
Curves = dict[int, seed_plots.MeanCurve]  # by the trial's number


@dataclasses.dataclass(frozen=True)
class _Results:
    sweep: Sweep
    ranked: dict[int, Trial]  # by their numbers in the sweep's order, from the best to the worst
    histories: dict[str, History]  # of the runs that have begun, by name
    unreadable: dict[str, str]  # why, by name

    @property
    def metric(self) -> str:
        return logged_name(self.sweep.metric)

    @property
    def label(self) -> str:
        return self.metric.replace("val_", "validation ", 1)

    @property
    def x(self) -> str:
        """Returns what the curves are drawn by. A user's own arrays have no tokens."""
        records = (record for run in self.histories.values() for record in run.metrics)
        return "tokens" if all("tokens_seen" in record for record in records) else "step"

    def varied(self, trial: Trial) -> JsonObject:
        return {name: trial.settings.get(name) for name in self.sweep.varied}


def page(folder: Path) -> str:
    """Returns the HTML report of the sweep in `folder`, finished or not."""
    results = _read(folder)
    sections: dict[str, list[Part]] = {
        "Trials": [*_overview(results), shown(_trials(results, _mean_as_text))]
    }
    if by_field := _by_field(results):
        sections["By each varied field"] = [
            "A large dot is a trial's mean, a bar its interval, and a small dot a seed. A cross is "
            "a run of a trial that has no mean, and a triangle is one beyond the axis.",
            *by_field,
        ]
    sections[f"By {results.x}"] = [
        "A line is the mean of a trial's seeds, without any that failed, as far as all of them "
        "have come. A band is its interval."
        + f" The first {_MOST_CURVES} trials of the table that have begun are drawn."
        * (len(results.ranked) > _MOST_CURVES),
        *_curve_figures(results, _curves(results)),
    ]
    sections["Runs"] = [shown(_runs(results, with_settings=False))]
    sections["Settings"] = [shown(_settings(results))]
    return render(f"The sweep in {folder.resolve().name}", SECTIONS, sections=sections)


def paper_parts(folder: Path) -> dict[str, Figure | Rows]:
    """Returns the page's figures and tables by caption, and the numbers behind the curves."""
    results = _read(folder)
    curves = _curves(results)
    points = [
        {"trial": number, **results.varied(results.ranked[number]), "metric": metric, results.x: x}
        | point.columns()
        for metric, by_trial in curves.items()
        for number, curve in by_trial.items()
        for x, point in curve.items()
    ]
    figures = [*_by_field(results), *_curve_figures(results, curves)]
    return {
        "trials": _trials(results, lambda values: estimate(values).columns()),
        "runs": _runs(results, with_settings=True),
        "settings": _settings(results),
        "curves": points,
    } | {str(figure.get_label()): figure for figure in figures}


def _read(folder: Path) -> _Results:
    sweep = read_sweep(folder)
    histories, unreadable = {}, {}
    for name in (run.name for trial in sweep.trials for run in trial.runs):
        try:
            if has_begun(folder / name):
                histories[name] = read_history(folder / name)
        except (UserError, OSError) as error:
            unreadable[name] = str(error).replace(str(folder / name), name)
    sign = cost_sign(sweep.metric)

    def rank(numbered: tuple[int, Trial]) -> tuple[bool, float]:
        trial = numbered[1]
        costs = [sign * x for x in _values(trial)]
        return trial.mean is None, sum(costs) / len(costs) if costs else math.inf

    ranked = dict(sorted(enumerate(sweep.trials, start=1), key=rank))
    return _Results(sweep, ranked, histories, unreadable)


def _values(trial: Trial) -> list[float]:
    return [run.result for run in trial.runs if run.result is not None]


def _states(runs: list[SweepRun]) -> str:
    counts = collections.Counter(run.state for run in runs)
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def _overview(results: _Results) -> Iterator[str]:
    sweep = results.sweep
    runs = [run for trial in sweep.trials for run in trial.runs]
    better = "lower" if cost_sign(sweep.metric) > 0 else "higher"
    yield (
        f"Runs: {_states(runs) or 'none yet'}. A run's result is its best {results.label}, and "
        f"{better} is better. The best trial is first. A trial has a mean once every seed has "
        "finished."
    )
    if any(len(trial.runs) > 1 for trial in sweep.trials):
        yield "An interval is the 95% confidence interval of the mean over seeds, by Student's t."
    else:
        yield "With one seed there is no interval, so a difference may be chance."


def _mean_as_text(values: list[float]) -> JsonObject:
    found = estimate(values)
    return {"mean": found.mean} | ({"95% interval": found.interval()} if values[1:] else {})


def _trials(results: _Results, mean_columns: Callable[[list[float]], JsonObject]) -> Rows:
    return [
        {"trial": number, **results.varied(trial)}
        | ({} if trial.mean is None else mean_columns(_values(trial)))
        | {"runs": _states(trial.runs)}
        for number, trial in results.ranked.items()
    ]


def _runs(results: _Results, *, with_settings: bool) -> Rows:
    stated = {name: run_settings.stated(run) for name, run in results.histories.items()}
    differing = [x for x in run_settings.differing(list(stated.values())) if x != "train.seed"]
    rows = []
    for number, trial in results.ranked.items():
        for run in trial.runs:
            row: JsonObject = {"trial": number, "run": run.name, "seed": run.seed}
            row["state"] = run.state
            row[f"best {results.label}"] = math.nan if run.result is None else run.result
            if history := results.histories.get(run.name):
                row |= run_settings.costs(history)
            if with_settings:
                own = stated.get(run.name, {})
                row |= results.varied(trial) | {k: own[k] for k in differing if k in own}
            if error := run.error or results.unreadable.get(run.name):
                row["error"] = error
            rows.append(row)
    return rows


def _settings(results: _Results) -> Rows:
    """Tabulates how the sweep chose and judged its trials, and then what its runs used."""
    sweep, histories = results.sweep, results.histories.values()
    runs = [run for trial in sweep.trials for run in trial.runs]
    totals = list(map(run_settings.costs, histories))
    about: JsonObject = {"metric": f"best {results.label}", "trials": len(sweep.trials)}
    about["seeds"] = sorted({run.seed for run in runs})
    about |= {f"sweep.{k}": x for k, x in sweep.plan.items() if k not in _STATED_ELSEWHERE}
    for cost in ("tokens", "seconds"):
        about[f"{cost} of all runs"] = sum(x.get(cost, 0) for x in totals) or None
    planned = (sweep.base | trial.settings for trial in sweep.trials)
    stated = list(map(run_settings.stated, histories)) or list(map(run_settings.in_effect, planned))
    rows = [*run_settings.settings_table([about]), *run_settings.settings_table(stated)]
    return [row for row in rows if row["setting"] != "train.seed"]


def _by_field(results: _Results) -> list[Figure]:
    outcomes = [
        seed_plots.Outcome(results.varied(trial), _values(trial), trial.mean is not None)
        for trial in results.sweep.trials
    ]
    y = f"best {results.label}"
    values = [value for x in outcomes for value in x.results]
    is_error = cost_sign(results.sweep.metric) > 0 and min(values, default=0) > 0
    ceiling = _FAR_OFF * statistics.median(values) if is_error else math.inf
    return [seed_plots.field_figure(outcomes, x, y, ceiling) for x in results.sweep.varied]


def _curves(results: _Results) -> dict[str, Curves]:
    """Returns each trial's mean curves of the metric and of the training loss."""
    x = "tokens_seen" if results.x == "tokens" else "step"
    curves: dict[str, Curves] = {results.label: {}, "training loss": {}}
    for number, trial in results.ranked.items():
        kept = (results.histories.get(run.name) for run in trial.runs if run.state != "failed")
        logs = [history.metrics for history in kept if history and history.metrics]
        if logs:
            places = [plots.series(log, x) for log in logs]
            validation = [_validation(log, results.metric) for log in logs]
            training = list(map(plots.training_loss, logs))
            curves[results.label][number] = seed_plots.mean_curve(validation, places)
            curves["training loss"][number] = seed_plots.mean_curve(training, places)
    return curves


def _validation(log: list[Record], metric: str) -> plots.Curve:
    """Returns a metric by step. It may be an entry of another, as in `val_f1/spam`."""
    validations = [by_name(x, lambda y: y is None) for x in log if "val_loss" in x]
    return plots.series(validations, metric)


def _curve_figures(results: _Results, curves: dict[str, Curves]) -> list[Figure]:
    varied = results.sweep.varied
    title = f"trial: {seed_plots.fields_label(varied)}" if varied else "trial"

    def name(number: int) -> str:
        values = seed_plots.values_label(results.ranked[number].settings, varied)
        return f"{number}: {values}" if varied else str(number)

    return [
        seed_plots.mean_curves_figure(
            {name(k): by_trial[k] for k in list(by_trial)[:_MOST_CURVES]}, results.x, y, title
        )
        for y, by_trial in curves.items()
    ]
