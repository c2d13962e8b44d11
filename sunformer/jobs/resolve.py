"""Makes every automatic choice of a run, once: its task and shape, boost, tuning and the mesh.

With several processes, the first reads the data and the workdir, and tells the others.
"""

import contextlib
import dataclasses
import logging
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from sunformer.analysis.footprint import check_fit
from sunformer.cluster.records import Attempt
from sunformer.config import files as config_files
from sunformer.config.fields import Config, Options
from sunformer.data.dataset import Dataset
from sunformer.errors import UserError
from sunformer.infer.loading import open_model
from sunformer.infer.saved import with_base
from sunformer.jobs import monitoring, resuming, routing
from sunformer.jobs.hooks import check_best_metric
from sunformer.jobs.prepare import Job, first_state, first_weights, prepare
from sunformer.models.architecture import Architecture
from sunformer.parallel import processes
from sunformer.store.checkpoints import Checkpoint, Checkpoints, checksums
from sunformer.store.workdir import claim, is_run, read_metrics
from sunformer.training.loop import Loop
from sunformer.training.parts import Parts
from sunformer.training.setup import Setup
from sunformer.tuning import search

log = logging.getLogger("sunformer")


class Run(NamedTuple):
    loop: Loop  # at the step to go on from
    workdir: Path
    attempt: Attempt
    history: resuming.History


@contextlib.contextmanager
def resolve(config: Config, parts: Parts, workdir: Path, options: Options) -> Iterator[Run]:
    """The run that `workdir` holds, or a new one. The workdir is locked meanwhile."""
    with contextlib.ExitStack() as held:
        # In a function of its own, so that the weights that it read are freed.
        yield _resolve(config, parts, workdir, options, held)


def _resolve(
    config: Config, parts: Parts, workdir: Path, options: Options, held: contextlib.ExitStack
) -> Run:
    started = time.time()
    routing.check_order(options.order)
    if processes.is_first():
        job, saved, setup = _open(config, parts, workdir, held)
        _share(job, saved, workdir, held)
        processes.from_first(setup.chosen)  # some were timed, and all processes need the same
    else:
        job, saved = _receive(config, parts, workdir)
        setup = job.setup(processes.from_first(None))

    attempt = monitoring.join_attempt(workdir, started)
    route, narrower = routing.choose(setup, attempt, options, resuming.chips(saved, setup))
    timestamps = monitoring.wants_timestamps(setup, options.timestamps)
    is_open = resuming.choices(saved, job.config) is None
    chosen = setup.chosen | (search.choose(setup) | narrower if is_open else {})
    if route and route.overlap and route.bucket_bytes:  # it was tuned without overlap
        chosen.pop("optimizer.bucket_bytes", None)
    if chosen != setup.chosen or route or timestamps:
        setup = job.setup(chosen, route, timestamps)

    weights = {} if saved else first_weights(job, setup)
    # A run's best checkpoint changes as it goes on, so what came from one is kept.
    from_a_run = is_run(Path(job.config.model.pretrained or "").expanduser())
    left_there = frozenset() if from_a_run else setup.network.frozen
    base = checksums({name: x for name, x in weights.items() if name in left_there})
    state = resuming.restore(setup, saved) if saved else first_state(job, setup, weights)
    loop = Loop(setup, job.dataset, state, saved.step if saved else 0)
    history = resuming.History.of(job, setup, saved, base)
    for record in read_metrics(workdir):
        if "val_loss" in record and 0 < record["step"] <= loop.step:
            history.compare(record["step"], record, setup.config.train.best_metric)
    if setup.config.train.patience and processes.from_first(
        history.is_out_of_patience(setup.config.train)
    ):
        loop.last = loop.step
    return Run(loop, workdir, attempt, history)


def _open(
    config: Config, parts: Parts, workdir: Path, held: contextlib.ExitStack
) -> tuple[Job, Checkpoint | None, Setup]:
    """All that can be refused is refused here, before any weights are made."""
    saved = None
    if existed := is_run(workdir):
        held.enter_context(claim(workdir))
        saved = resuming.newest(workdir)
    job = prepare(config, saved, workdir, parts)
    if saved:
        resuming.refuse_changes(saved, job, workdir)
        saved = with_base(saved, job.config.model.pretrained)
    setup = job.setup(resuming.choices(saved, job.config))
    check_best_metric(setup, job.dataset.validation)
    check_fit(setup, job.dataset)
    if not existed:  # only now, so that a mistake leaves no workdir behind
        held.enter_context(_new_claim(workdir))
    if saved:
        log.info("Resuming from step %d", saved.step)
        resuming.warn_of_unseen_changes(saved, job.config, workdir)
    return job, saved, setup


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


def _share(job: Job, saved: Checkpoint | None, workdir: Path, held: contextlib.ExitStack) -> None:
    held.callback(shutil.rmtree, workdir / ".tokens", ignore_errors=True)  # a killed attempt's too
    if jax.process_count() > 1:
        if job.parts.data is None:
            job.dataset.save(workdir / ".tokens")
        described = config_files.to_json(job.config), dataclasses.asdict(job.architecture)
        processes.from_first([saved and saved.step, *described])


def _receive(asked: Config, parts: Parts, workdir: Path) -> tuple[Job, Checkpoint | None]:
    step, settings, architecture = processes.from_first(None)
    config = config_files.from_json(settings)
    saved = with_base(Checkpoints(workdir).load(step), config.model.pretrained) if step else None
    if parts.data is not None:  # which each process has by itself
        return prepare(asked, saved, workdir, parts), saved
    origin = None if saved or not config.model.pretrained else open_model(config.model.pretrained)
    a, dataset = Architecture.from_json(architecture), Dataset.mapped(workdir / ".tokens")
    return Job(config, a, dataset, origin, parts), saved
