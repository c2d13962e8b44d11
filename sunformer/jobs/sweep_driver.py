"""Takes a sweep from its plan to its report: checks, rounds of runs, and their records."""

import contextlib
import dataclasses
import functools
import logging
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from sunformer import plugins
from sunformer.checkpoints.ranking import cost_sign
from sunformer.checkpoints.sweep_file import (
    Sweep,
    SweepRun,
    Trial,
    write_sweep,
)
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject, write_atomically
from sunformer.jobs.settings import settings_of
from sunformer.jobs.sweep_plan import Plan
from sunformer.jobs.sweep_runs import Ended, Needs, RunSpec, check_run, read_curve, train_run
from sunformer.sweeps import space as spaces
from sunformer.sweeps.calls import Call, Failed, Returned
from sunformer.sweeps.executor import Executor, Resources

REPORT = "report.html"
_MOST_CHECKED = 32  # trials that each get a trainer beforehand; of more, enough for every value
_PROCESS_BYTES = 1 << 30  # of a worker that has compiled a small step
log = logging.getLogger("sunformer")


class SweepDriver:
    """Chooses each round's trials, hands their runs to an executor, and records how they end."""

    def __init__(
        self, plan: Plan, folder: Path, parts: Mapping[str, Any], stored: Sweep | None
    ) -> None:
        self._plan, self._folder, self._parts = plan, folder, parts
        self._metric = plan.base.train.best_metric
        earlier = stored.trials if stored and stored.has_begun(folder) else []
        self._earlier_settings = [trial.settings for trial in earlier]
        self._earlier_runs = {run.name: run for trial in earlier for run in trial.runs}
        if plan.trials is None:
            settings = spaces.grid(plan.space)
        else:
            settings = [trial.settings for trial in earlier[: plan.trials]]
        self.sweep = Sweep(
            settings_of(plan.base),
            list(plan.space),
            self._metric,
            [self._trial(x) for x in settings],
            plan.to_json(),
        )

    @property
    def most_at_once(self) -> int:
        """Returns the number of runs in a whole round, whether or not some have ended."""
        return min(self._round_size, self._plan.trial_count) * self._plan.seeds

    @property
    def _round_size(self) -> int:
        plan = self._plan
        return plan.round_size if plan.trials or plan.prune else plan.trial_count

    def _trial(self, settings: JsonObject) -> Trial:
        """Returns a trial whose runs are pending, except those that have ended and still exist."""
        runs = []
        for seed in self._plan.seed_values:
            name = spaces.run_name(settings, seed)
            run = self._earlier_runs.get(name)
            kept = ("finished", "pruned") if self._plan.prune else ("finished",)
            is_kept = run and run.state in kept and (self._folder / name).is_dir()
            runs.append(dataclasses.replace(run) if run and is_kept else SweepRun(name, seed))
        return Trial(settings, runs)

    def _spec(self, settings: JsonObject, seed: int) -> RunSpec:
        config = self._plan.config_of(settings, seed)
        main = vars(sys.modules["__main__"])
        names = [
            x.removeprefix("__main__:") for x in plugins.references(settings_of(config)).values()
        ]
        from_main = {name: main[name] for name in names if name in main}
        for part in (self._parts.get("task"), self._parts.get("block")):
            if part is not None and getattr(part, "__module__", None) == "__main__":
                from_main[part.__qualname__] = part
        parts = {name: x for name, x in self._parts.items() if name != "task"}
        workdir = self._folder.absolute() / spaces.run_name(settings, seed)
        return RunSpec(config, workdir, parts, from_main)

    def check(self, checker: Executor, resources: Resources) -> int:
        """Refuses a mistake in any trial, and returns the memory that the largest run needs."""
        plan, is_local = self._plan, resources.executor == "local"
        to_come = spaces.extremes(plan.space) if plan.trials else spaces.grid(plan.space)
        for settings in to_come:
            with _naming(settings):
                for seed in (plan.seed_values[0], plan.seed_values[-1]):
                    plan.config_of(settings, seed)
        chosen = self._to_check(
            to_come if len(to_come) <= _MOST_CHECKED else spaces.extremes(plan.space)
        )

        log.info("Checking the settings, the model and the data")
        needs: list[Needs] = []
        with tempfile.TemporaryDirectory() as scratch:
            specs = [self._spec(x, plan.seed_values[0]) for x in chosen]
            calls = [
                Call(
                    functools.partial(check_run, x, is_local),
                    Path(scratch, "check.log"),
                    _devices(x),
                )
                for x in specs
            ]
            with contextlib.closing(checker.run(calls, _PROCESS_BYTES)) as outcomes:
                for index, outcome in outcomes:
                    if isinstance(outcome, Failed):
                        with _naming(chosen[index]):
                            raise UserError(outcome.traceback or outcome.message)
                    needs.append(cast(Needs, outcome.value))
        if plan.prune:
            _require_prunable(plan, needs)
        if resources.gpus and not is_local:  # the checker counted on a CPU
            return _PROCESS_BYTES
        return _PROCESS_BYTES + max(x.memory_bytes for x in needs)

    def _to_check(self, to_come: list[JsonObject]) -> list[JsonObject]:
        """Returns the settings whose runs have not begun, and a few of those that have.

        Those tell if the data or a part was edited, so one serves all that differ only in numbers.
        """
        seed = self._plan.base.train.seed

        def has_begun(settings: JsonObject) -> bool:
            return (self._folder / spaces.run_name(settings, seed) / "checkpoints").exists()

        def texts(settings: JsonObject) -> tuple[str, ...]:
            return tuple(x for x in settings.values() if isinstance(x, str))

        planned = [trial.settings for trial in self.sweep.trials] + to_come
        wanted = set(map(texts, planned))
        begun = filter(has_begun, self._earlier_settings + planned)
        by_texts = {texts(x): x for x in begun if texts(x) in wanted}
        return [*by_texts.values(), *(x for x in to_come if not has_begun(x))]

    def run(self, executor: Executor, memory_bytes: int) -> None:
        plan, trials = self._plan, self.sweep.trials
        (self._folder / "logs").mkdir(exist_ok=True)
        plugins.remember(self.sweep.base, self._folder)
        for settings in spaces.extremes(plan.space):
            plugins.remember(settings, self._folder)
        runs = plan.trial_count * plan.seeds
        left = runs - sum(run.state != "pending" for trial in trials for run in trial.runs)
        log.info(
            "%d of %d runs are left. Each has its log in %s", left, runs, self._folder / "logs"
        )

        self.sweep.executor, self.sweep.cpus = executor.resources.executor, executor.resources.cpus
        size = self._round_size
        for start in range(0, plan.trial_count, size):
            missing = min(start + size, plan.trial_count) - len(trials)
            if missing > 0:
                trials += map(self._trial, self._suggest(missing))
            write_sweep(self._folder, self.sweep)
            self._run_round(executor, memory_bytes, trials[start : start + size], trials[:start])

    def _suggest(self, count: int) -> list[JsonObject]:
        from sunformer.sweeps.search import suggest

        sign = cost_sign(self._metric)
        tried = [(x.settings, None if x.mean is None else sign * x.mean) for x in self.sweep.trials]
        return suggest(self._plan.space, tried, count, self._plan.base.train.seed)

    def _run_round(
        self, executor: Executor, memory_bytes: int, trials: list[Trial], earlier: list[Trial]
    ) -> None:
        finished = []
        if self._plan.prune:
            names = [run.name for trial in earlier for run in trial.runs if run.state == "finished"]
            finished = [read_curve(self._folder / name, self._metric) for name in names]
        runs, calls = [], []
        for trial in trials:
            for run in (x for x in trial.runs if x.state == "pending"):
                try:
                    spec = self._spec(trial.settings, run.seed)
                except UserError as error:  # a search may draw values that do not go together
                    self._record(run, Failed(str(error)))
                    continue
                function = functools.partial(train_run, spec, finished)
                calls.append(Call(function, self._log_of(run), _devices(spec)))
                runs.append(run)
        with contextlib.closing(executor.run(calls, memory_bytes)) as outcomes:
            for index, outcome in outcomes:
                self._record(runs[index], outcome)

    def _log_of(self, run: SweepRun) -> Path:
        return self._folder / "logs" / f"{run.name}.log"

    def _record(self, run: SweepRun, outcome: Returned | Failed) -> None:
        if isinstance(outcome, Failed):
            run.state, run.error = "failed", outcome.message
            log.warning("%s failed: %s", run.name, outcome.message)
        else:
            ended = cast(Ended, outcome.value)
            run.state = "pruned" if ended.is_pruned else "finished"
            run.result = ended.result
            result = "unknown" if run.result is None else f"{run.result:.4g}"
            log.info("%s %s, with %s %s", run.name, run.state, self._metric, result)
        write_sweep(self._folder, self.sweep)

    def conclude(self) -> JsonObject:
        """Writes the report, and returns what the command prints."""
        from sunformer.analysis.sweep_report import page

        write_atomically(self._folder / REPORT, page(self._folder))
        runs = [
            {"workdir": str(self._folder / run.name), "settings": trial.settings} | vars(run)
            for trial in self.sweep.trials
            for run in trial.runs
        ]
        if all(run["state"] == "failed" for run in runs):
            raise UserError(f"every run failed; the first one with: {runs[0]['error']}")
        best = self.sweep.best()
        return {
            "runs": runs,
            "best": best.settings if best else None,
            "metric": self._metric,
            "best_mean": best.mean if best else None,
            "failed": sum(run["state"] == "failed" for run in runs),
            "report": str(self._folder / REPORT),
        }


def _devices(spec: RunSpec) -> int:
    return spec.config.mesh.devices or 1


@contextlib.contextmanager
def _naming(settings: JsonObject) -> Iterator[None]:
    """Names a trial in the message of a mistake."""
    try:
        yield
    except UserError as error:
        if not settings:
            raise
        raise UserError(f"with {spaces.describe(settings)}: {error}") from None


def _require_prunable(plan: Plan, needs: list[Needs]) -> None:
    """Refuses to prune runs that cannot be compared at the same step before their end."""
    prune = argument("prune")
    if len({(x.steps, x.eval_every) for x in needs}) > 1:
        raise UserError(
            f"{prune} compares runs step by step, and these differ in train.steps or "
            "train.eval_every; leave it out"
        )
    if not 0 < needs[0].eval_every < needs[0].steps:
        raise UserError(f"{prune} needs validations before the end; lower train.eval_every")
    if plan.trial_count <= plan.round_size:
        raise UserError(
            f"{prune} compares a run with earlier rounds, and these {plan.trial_count} trials "
            f"make one round; lower {argument('round_size')}"
        )
