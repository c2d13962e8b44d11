"""Makes every automatic choice of a run, once: its task and shape, boost, tuning and the mesh.

With several processes, the first reads the data and tells the others. Each reads its own part of
the weights, and of a checkpoint.
"""

import contextlib
import dataclasses
import functools
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from sunformer import plugins
from sunformer.analysis.footprint import check_fit
from sunformer.checkpoints.arrays import (
    Arrays,
    StoredArrays,
    own_share,
    shared_checksums,
    weights_in,
)
from sunformer.checkpoints.manager import Checkpoint
from sunformer.checkpoints.opening import open_model
from sunformer.checkpoints.restoring import saved_config, with_base
from sunformer.checkpoints.sharing import require_shared
from sunformer.checkpoints.workdir import (
    claim,
    has_begun,
    is_run,
    read_metrics,
    refuse_others_files,
)
from sunformer.cluster.records import Attempt
from sunformer.config import files as config_files
from sunformer.config.fields import Config, Options
from sunformer.data.dataset import Dataset
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.jobs import edits, monitoring, precision, resuming, routing
from sunformer.jobs.hooks import check_best_metric
from sunformer.jobs.own_model import explain_matmuls, with_nnx_model
from sunformer.jobs.prepare import Job, initial_state, initial_weights, prepare
from sunformer.jobs.settings import settings_of
from sunformer.models.architecture import Architecture
from sunformer.parallel import processes
from sunformer.tasks.registry import task_of
from sunformer.training.fingerprint import fingerprint
from sunformer.training.loop import Loop
from sunformer.training.parts import CustomParts
from sunformer.training.trainer import Trainer
from sunformer.tuning import search

log = logging.getLogger("sunformer")


class Run(NamedTuple):
    loop: Loop  # at the step to go on from
    workdir: Path
    attempt: Attempt
    history: resuming.History
    # This process's share of the frozen weights that checkpoints store and the state has rounded.
    originals: Arrays
    int8_watch: precision.Int8Watch


class _Traces(NamedTuple):
    fingerprint: JsonObject
    unjudged: list[str]  # the parts of which it cannot tell whether they were edited


@contextlib.contextmanager
def resolve(config: Config, parts: CustomParts, workdir: Path, options: Options) -> Iterator[Run]:
    """Yields the run that `workdir` holds, or a new one, and locks the workdir meanwhile."""
    with contextlib.ExitStack() as stack:
        # In a function of its own, so that the weights that it read are freed.
        yield _resolve(config, parts, workdir, options, stack)


def _resolve(
    config: Config, parts: CustomParts, workdir: Path, options: Options, stack: contextlib.ExitStack
) -> Run:
    started = time.time()
    routing.check_order(options.order)
    existed = processes.broadcast(processes.is_rank_zero() and _claim_run(workdir, stack))
    saved = None
    if existed:
        require_shared(workdir)
        saved = resuming.newest(workdir)
    if processes.is_rank_zero():
        job, trainer, traces = _open(config, parts, saved, workdir)
        if not existed:  # only now, so that a mistake leaves no workdir behind
            stack.enter_context(_new_claim(workdir))
    if not existed:
        require_shared(workdir)
    if processes.is_rank_zero():
        _share(job, workdir, stack)
        processes.broadcast(traces)
        processes.broadcast(trainer.chosen)  # another processor may choose otherwise
    else:
        job = with_nnx_model(_receive(config, parts, saved, workdir))
        traces = _Traces(*processes.broadcast(None))
        trainer = job.trainer(processes.broadcast(None))
    if saved:
        saved = with_base(saved, job.config.model.pretrained, shared_checksums)
        log.info("Resuming from step %d", saved.step)

    attempt = monitoring.join_attempt(workdir, started)
    route, narrower = routing.choose(trainer, attempt, options, resuming.chips(saved, trainer))
    timestamps = monitoring.wants_timestamps(trainer, options.timestamps)
    is_open = resuming.choices(saved, job.config) is None
    chosen = trainer.chosen | (search.choose(trainer) | narrower if is_open else {})
    if route and route.overlap and route.bucket_bytes:  # it was tuned without overlap
        chosen.pop("optimizer.bucket_bytes", None)
    if chosen != trainer.chosen or route or timestamps:
        trainer = job.trainer(chosen, route, timestamps)

    if not saved or saved.info.get("named_rows"):
        trainer = trainer.for_tokens_of(job.dataset.train)
    int8_watch = precision.Int8Watch(trainer, precision.is_guarded(trainer, saved))
    policy = precision.saved_policy(trainer, saved)
    if policy:
        trainer = trainer.with_policy(policy)

    weights = {} if saved else initial_weights(job, trainer)
    # A run's best checkpoint changes as it goes on, so what came from one is kept.
    from_a_run = is_run(Path(job.config.model.pretrained or "").expanduser())
    in_base_model = frozenset() if from_a_run else trainer.model_def.frozen
    base = shared_checksums({name: x for name, x in weights.items() if name in in_base_model})
    if saved:
        given = weights_in(saved.arrays)
        originals = _originals(trainer, given, saved.info.get("base", {}), workdir)
    else:
        originals = _originals(trainer, weights, base, workdir)
    state = resuming.restore(trainer, saved) if saved else initial_state(job, trainer, weights)
    loop = Loop(trainer, job.dataset, state, saved.step if saved else 0)
    if int8_watch.guarded and not policy and loop.step < loop.last:
        int8_watch.calibrate(loop)
    history = resuming.History.of(job, loop.trainer, saved, base, traces.fingerprint)
    if int8_watch.guarded:
        history.note_policy(loop.trainer)
    last_logged = loop.step - 1 if history.unlogged else loop.step
    for record in read_metrics(workdir):
        if "val_loss" in record and 0 < record["step"] <= last_logged:
            history.compare(record["step"], record, trainer.config.train.best_metric)
    if trainer.config.train.patience and processes.broadcast(
        history.is_out_of_patience(trainer.config.train)
    ):
        loop.last = loop.step
    if saved and traces.unjudged:
        same_data = not processes.broadcast(job.rereads_data)
        edits.refuse_visible_edits(
            saved, traces.unjudged, loop, history.replaced if same_data else None, workdir
        )
    if loop.step == loop.last:
        resuming.refuse_new_settings(history.replaced, trainer.config, workdir)
    plugins.remember(settings_of(job.config), workdir)
    return Run(loop, workdir, attempt, history, originals, int8_watch)


def _originals(
    trainer: Trainer, weights: StoredArrays, base: dict[str, int], workdir: Path
) -> Arrays:
    """Copies the weights that the run will round, and that no `base` has, into a nameless file.

    They are mapped from there, since in memory they would undo what `precision.frozen` saves.
    Each process takes its share, and writes that into checkpoints.
    """
    rounded = {k: x for k, x in weights.items() if trainer.model_def.rounds(k, x) and k not in base}
    names = list(own_share(rounded))
    if not names:
        return {}
    with tempfile.TemporaryFile(dir=workdir) as file:
        offsets = {}
        try:
            for name in names:
                offsets[name] = file.tell()
                file.write(np.ascontiguousarray(weights[name], np.float32).data)
            file.flush()
        except OSError as error:
            raise UserError(f"cannot write in {workdir}: {error.strerror}") from None
        whole = np.asarray(np.memmap(file, np.uint8, "r"))
    return {k: np.ndarray(weights[k].shape, np.float32, whole, offsets[k]) for k in names}


def _claim_run(workdir: Path, stack: contextlib.ExitStack) -> bool:
    """Locks the workdir if it holds a run, and returns whether it does."""
    refuse_others_files(workdir)
    existed = is_run(workdir)
    if existed:
        stack.enter_context(claim(workdir))
    return existed


def _open(
    config: Config, parts: CustomParts, saved: Checkpoint | None, workdir: Path
) -> tuple[Job, Trainer, _Traces]:
    """Builds the job and its trainer, and refuses what it can before any weights are made."""
    job, trainer = build_trainer(config, parts, saved, workdir)
    check_fit(trainer, job.dataset)
    if matmuls := explain_matmuls(trainer, job.dataset.train):
        log.info("The model's matmuls:\n%s", matmuls)
    now = fingerprint(trainer, job.dataset.train, saved.info.get("fingerprint") if saved else None)
    unjudged = edits.refuse_edits(saved, now, trainer, workdir) if saved else []
    return job, trainer, _Traces(now, unjudged)


def build_trainer(
    config: Config, parts: CustomParts, saved: Checkpoint | None, workdir: Path
) -> tuple[Job, Trainer]:
    """Reads the model and the data, and builds a trainer.

    It writes nothing in the workdir, and makes no weights.
    """
    if saved:
        _require_trust(saved, config, workdir)
    log.info("Reading the model and the data")
    job = with_nnx_model(_with_backends_of_origin(prepare(config, saved, parts)))
    if saved:
        resuming.refuse_changes(saved, job, workdir)
    choices = resuming.choices(saved, job.config)
    trainer = job.trainer(precision.automatic_policy(job) if choices is None else choices)
    check_best_metric(trainer, job.dataset.validation)
    return job, trainer


def _require_trust(saved: Checkpoint, config: Config, workdir: Path) -> None:
    """Requires trust in the code that a checkpoint names, whatever `config` says."""
    taken = [saved.info["config"]["chosen"]]
    if config.model.pretrained:  # whose model is then the one in the checkpoint
        taken.append({"model.block": saved.info["architecture"].get("block")})
        taken.append(config_files.flatten({"kernels": vars(saved_config(saved).kernels)}))
    for settings in taken:
        plugins.require_trust(settings, workdir)
        plugins.allow(settings)


def _with_backends_of_origin(job: Job) -> Job:
    """Gives the fields that are open the back ends that the pretrained run had of the user's."""
    if job.origin is None or job.origin.kernels is None:
        return job
    asked = vars(job.config.kernels)
    inherited = {
        f"kernels.{k}": x for k, x in vars(job.origin.kernels).items() if asked[k] == "auto"
    }
    return job._replace(config=config_files.updated(job.config, inherited))


@contextlib.contextmanager
def _new_claim(workdir: Path) -> Iterator[None]:
    """Locks a new workdir. If this made it, a run stopped with nothing to show removes it."""
    is_ours = not workdir.exists()
    with claim(workdir):
        if has_begun(workdir):
            raise UserError(
                f"another run began in {workdir} while this one read its data; choose another "
                "workdir, or repeat the command to resume that run"
            )
        try:
            yield
        except (KeyboardInterrupt, UserError):
            if is_ours and not read_metrics(workdir) and not (workdir / "checkpoints").exists():
                shutil.rmtree(workdir, ignore_errors=True)
            raise


def _share(job: Job, workdir: Path, stack: contextlib.ExitStack) -> None:
    """Sends the job from rank 0 to the others, whose `_receive` maps its tokens from a file."""
    stack.callback(shutil.rmtree, workdir / ".tokens", ignore_errors=True)  # a killed attempt's too
    if jax.process_count() > 1:
        if job.parts.data is None:
            job.dataset.save(workdir / ".tokens")
        described = config_files.to_json(job.config), dataclasses.asdict(job.architecture)
        revision = job.origin and job.origin.revision
        processes.broadcast([revision, *described])


def _receive(asked: Config, parts: CustomParts, saved: Checkpoint | None, workdir: Path) -> Job:
    revision, settings, architecture = processes.broadcast(None)
    config = config_files.from_json(settings)
    plugins.allow(settings_of(config))  # the first process has checked them
    if parts.data is not None:  # which each process has by itself
        return _with_backends_of_origin(prepare(asked, saved, parts))
    origin = None
    if config.model.pretrained and not saved:
        origin = open_model(config.model.pretrained, revision)
    a = Architecture.from_json(architecture)
    dataset = Dataset.mapped(workdir / ".tokens", functools.partial(task_of(a).collator, a))
    return Job(config, a, dataset, origin, parts)
