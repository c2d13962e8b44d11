"""A whole run in a workdir: start or resume, train, evaluate, save and report.

With several processes, all take the same steps, and the first alone writes files.
"""

import contextlib
import dataclasses
import functools
import logging
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from sunformer.config import files as config_files
from sunformer.config.fields import MOST_STEPS, Config, Options, check
from sunformer.data.dataset import Dataset
from sunformer.errors import UserError
from sunformer.infer.saved import open_model, refuse_changes, replaced_settings, saved_choices
from sunformer.jobs import monitoring, reporting
from sunformer.jobs.resolve import Job, first_state, prepare
from sunformer.jobs.signals import Interrupted, deferred_signals
from sunformer.models.architecture import Architecture
from sunformer.parallel import processes
from sunformer.parallel.timestamps import Phase, note
from sunformer.perf.allocator import release_freed_memory
from sunformer.precision.policy import PRESETS
from sunformer.store.checkpoints import Checkpoint, Checkpoints
from sunformer.store.provenance import record_start
from sunformer.store.workdir import (
    MetricsLog,
    claim,
    is_run,
    read_metrics,
    read_summary,
    refuse_url,
    write_json,
)
from sunformer.training import memory, snapshot
from sunformer.training.diagnosis import check_outcome
from sunformer.training.loop import Loop
from sunformer.training.step import Trainer
from sunformer.tuning import search as tuning

log = logging.getLogger("sunformer")


def train(
    config: Config,
    workdir: Path,
    *,
    vet: Callable[[Trainer, Dataset], None] | None = None,
    **options: Any,
) -> dict[str, Any] | None:
    """Trains, or resumes what is in `workdir`. The first process returns the summary.

    `vet` may refuse the run, before any weights are made.
    """
    check(config)
    refuse_url(workdir)
    shared = workdir / ".tokens"
    new_run = functools.partial(_Run, workdir, Options(**options), time.time())
    if not processes.is_first():
        step, settings, architecture = processes.from_first(None)
        config = config_files.from_json(settings)
        saved = Checkpoints(workdir).load(step) if step else None
        origin = (
            None if saved or not config.model.pretrained else open_model(config.model.pretrained)
        )
        job = Job(config, Architecture.from_json(architecture), Dataset.mapped(shared), origin)
        new_run(job, job.trainer(), saved).follow()
        return None

    with contextlib.ExitStack() as cleanup:
        saved = None
        if existed := is_run(workdir):
            cleanup.enter_context(claim(workdir))
            saved = _newest(workdir)
        job = prepare(config, saved, workdir)
        if job.config.train.steps >= MOST_STEPS:
            raise UserError(f"train.epochs={config.train.epochs} is over 2**31 steps; lower it")
        trainer = job.trainer()
        if vet:
            vet(trainer, job.dataset)
        if not existed:  # only now, so that what those refuse leaves no workdir behind
            cleanup.enter_context(_new_claim(workdir))
        if saved:
            refuse_changes(saved, job.config, job.dataset.fingerprint, workdir)
            log.info("Resuming from step %d", saved.step)
        cleanup.callback(shutil.rmtree, shared, ignore_errors=True)  # a killed attempt's too
        if jax.process_count() > 1:
            job.dataset.save(shared)
            described = config_files.to_json(job.config), dataclasses.asdict(job.architecture)
            processes.from_first([saved and saved.step, *described])
        return new_run(job, trainer, saved).lead()


def _newest(workdir: Path) -> Checkpoint | None:
    read_metrics(workdir)  # damage there is reported before anything changes
    saved = Checkpoints(workdir).load_newest()
    if not saved and (workdir / "summary.json").exists():
        raise UserError(
            f"{workdir} holds the results of a finished run, but no checkpoint to go on from; "
            "use a new workdir"
        )
    return saved


@contextlib.contextmanager
def _new_claim(workdir: Path) -> Iterator[None]:
    """A folder that this makes goes again, if the run is stopped with nothing to show."""
    is_ours = not workdir.exists()
    with claim(workdir):
        try:
            yield
        except (KeyboardInterrupt, UserError):
            if is_ours and not read_metrics(workdir) and not (workdir / "checkpoints").exists():
                shutil.rmtree(workdir, ignore_errors=True)
            raise


class _Run:
    def __init__(
        self,
        workdir: Path,
        options: Options,
        started: float,
        job: Job,
        trainer: Trainer,
        saved: Checkpoint | None,
    ) -> None:
        attempt = monitoring.join_attempt(workdir, started)
        order = monitoring.planned_order(trainer, attempt) if options.probe else None
        timed = monitoring.wants_timestamps(trainer, options.timestamps)
        choices = saved_choices(saved, job.config) if saved else None
        choices = tuning.choose(trainer) if choices is None else choices
        if choices or order or timed:
            trainer = trainer.with_choices(choices, order=order, timed=timed)
        self.trainer, self.hub_files = trainer, job.origin.hub_files if job.origin else {}
        self.config, self.workdir, self.profile = trainer.config, workdir, options.profile
        self.checkpoints = Checkpoints(workdir)
        self.info: dict[str, Any] = {}
        self.losses: list[float] = []  # of the run's first step and of its latest
        self.before: list[dict[str, Any]] = []  # the settings that earlier steps had, where others
        self.replaced: dict[str, Any] = {}
        self.scaling_identity = snapshot.scaling_identity(
            trainer.scaling, trainer.policy, self.config.precision.rule
        )
        if saved:
            self.losses = saved.info.get("losses", [])
            self.before = saved.info["config"].get("before", [])
            self.replaced = replaced_settings(saved, self.config, trainer.policy)
            same = saved.info["scaling"] == self.scaling_identity
            state = snapshot.from_arrays(
                trainer.placement, trainer.policy, saved.arrays, keep_scales=same
            )
            self.loop = Loop(trainer, job.dataset, state, saved.step)
        else:
            self.loop = Loop(trainer, job.dataset, first_state(job, trainer))
        self.val_loss = saved.info["val_loss"] if saved else None
        self.recording = monitoring.records(trainer, attempt, self.loop.step)

    def follow(self) -> None:
        with self.recording:
            self._train()

    def lead(self) -> dict[str, Any]:
        """The first process's part: the steps, and the files around them."""
        loop, summary_path = self.loop, self.workdir / "summary.json"
        reporting.log_start(loop, self.workdir)
        first_step = loop.step
        if first_step < self.config.train.steps:
            self._write_settings()
            record_start(self.workdir, first_step)
            summary_path.unlink(missing_ok=True)  # of a shorter run that this one extends
        elif self.replaced:
            log.warning(
                "The run has finished, so the new %s had no effect; "
                "raise its length, or use a new workdir",
                ", ".join(self.replaced),
            )
        with contextlib.closing(MetricsLog(self.workdir, loop.step)) as metrics_log, self.recording:
            self._train(metrics_log)
        if summary := read_summary(self.workdir):
            return summary
        reporting.write_sample(loop, self.workdir, self.checkpoints)
        summary = reporting.summary(loop, loop.step - first_step, self.val_loss, self.workdir)
        write_json(summary_path, summary)
        return summary

    def _write_settings(self) -> None:
        stored = config_files.to_json(self.config, self.trainer.chosen)
        if self.replaced:
            self.before.append({"step": self.loop.step, "settings": self.replaced})
        if self.before:
            stored["before"] = self.before
        if self.config.precision.policy not in PRESETS:  # the run keeps its own copy
            stored["precision"]["policy"] = "policy.json"
            self.trainer.policy.save(self.workdir / "policy.json")
        write_json(self.workdir / "config.json", stored)
        self.info = {
            "config": stored,
            "policy": self.trainer.policy.to_json(),
            "scaling": self.scaling_identity,
            "tokenizer": self.loop.dataset.tokenizer.to_json(),
            "data_sha256": self.loop.dataset.fingerprint,
            "data_rules": self.loop.dataset.rules(),
            "architecture": dataclasses.asdict(self.trainer.architecture),
            "hub_files": self.hub_files,
        }

    def _train(self, metrics_log: MetricsLog | None = None) -> None:
        """Every process's part."""
        loop, train, checkpoint = self.loop, self.config.train, self.config.checkpoint
        hidden = not processes.is_first()
        if loop.step < train.steps:
            memory.check_compiled(self.trainer, loop.compiled())  # before the bar starts its clock
            reporting.log_attention(loop)
            processes.from_first(None)  # Gloo gives up on a group's first meeting after 30 seconds
        if self.profile:
            reporting.write_profile(loop, self.workdir)
        with (
            tqdm(
                initial=loop.step, total=train.steps, unit="step", mininterval=1, disable=hidden
            ) as bar,
            deferred_signals() as signals,
        ):
            while loop.step < train.steps and not loop.stopped:
                next_evaluation = _next_multiple(loop.step, train.eval_every, train.steps)
                pause = _next_multiple(loop.step, checkpoint.every, next_evaluation)
                for step, metrics in loop.run_until(pause, stop=lambda: bool(signals)):
                    bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
                    bar.update()
                    self._note_loss(step, float(metrics["loss"]))
                    self.val_loss = loop.validation_loss() if step == next_evaluation else None
                    reporting.log_skip(self.trainer, step, metrics)
                    if metrics_log and (step % train.log_every == 0 or self.val_loss is not None):
                        metrics_log.write(
                            reporting.record(self.trainer, step, metrics, self.val_loss)
                        )
                self._save()
            if processes.is_first():
                self.checkpoints.finish(checkpoint.keep)
            processes.from_first(None)  # nobody leaves before the last save is whole
        if loop.step < train.steps:
            raise Interrupted(signals[0] if signals else signal.SIGTERM, loop.step)
        if self.val_loss is None:
            self.val_loss = loop.validation_loss()
        check_outcome(self.trainer, self.losses, self.val_loss)

    def _note_loss(self, step: int, loss: float) -> None:
        """A run from before checkpoints kept its first loss goes on without."""
        if self.losses or step == 1:
            self.losses = [self.losses[0] if self.losses else loss, loss]

    def _save(self) -> None:
        note(Phase.SAVING)
        release_freed_memory()  # of the last save and evaluation, so that use does not creep up
        arrays = snapshot.to_arrays(self.trainer.placement, self.loop.state)
        if processes.is_first():
            info = self.info | {"val_loss": self.val_loss, "losses": self.losses}
            saved = Checkpoint(self.loop.step, arrays, info)
            self.checkpoints.save(saved, self.config.checkpoint.keep)


def _next_multiple(step: int, every: int, limit: int) -> int:
    return min((step // every + 1) * every, limit) if every else limit
