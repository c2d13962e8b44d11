"""The training loop's hooks: progress bar, validation and early stopping, logs and checkpoints."""

import gc
import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence

import jax
from tqdm import tqdm

from sunformer.checkpoints.arrays import Arrays
from sunformer.checkpoints.manager import Checkpoint, Checkpoints
from sunformer.checkpoints.ranking import CONFUSIONS, require_metric
from sunformer.checkpoints.workdir import Record
from sunformer.config.fields import TrainConfig
from sunformer.data.batches import Split
from sunformer.data.mixture import BY_SOURCE
from sunformer.jobs.precision import Int8Watch
from sunformer.jobs.resuming import History
from sunformer.jobs.user_hooks import views_of
from sunformer.parallel import processes
from sunformer.parallel.mesh import on_host
from sunformer.parallel.regions import Shard
from sunformer.parallel.timestamps import Phase, note
from sunformer.perf.allocator import release_freed_memory
from sunformer.training import snapshot
from sunformer.training.loop import Hook, Loop
from sunformer.training.losses import Metrics
from sunformer.training.trainer import Trainer
from sunformer.trees import Tree, by_name

Logger = Callable[[Record, Mapping[str, Tree]], None]  # gets each record, and any `views_of`
_SKIPS_LOGGED = 5
_METRICS_LOGGED = 6
log = logging.getLogger("sunformer")


def progress(trainer: Trainer, bar: tqdm) -> Hook:
    def show(step: int, metrics: Metrics) -> None:
        bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
        bar.update()
        scaling = metrics["scaling"]
        if scaling.skipped_in_a_row == 1 and scaling.skipped_steps <= _SKIPS_LOGGED:
            log.info("Skipped step %d: %s", step, trainer.optimizer.scaling.explain(scaling))

    return show


def validate(loop: Loop, before_batch: Callable[[], object] = bool) -> Record:
    """Returns the validation's metrics under their names in the log."""
    scores = loop.validate(before_batch)
    if not loop.trainer.is_ours:  # whose metrics only a call can tell
        require_metric(scores, loop.trainer.config.train.best_metric)
    return {f"val_{name}": x for name, x in scores.items()}


def check_best_metric(trainer: Trainer, split: Split) -> None:
    """Refuses a `train.best_metric` that the task will not give, before any step."""
    metric = trainer.config.train.best_metric
    if metric == "loss":
        return
    blank = trainer.task.blank_metrics(split, trainer.model_def.architecture)
    if blank is not None:
        require_metric(blank, metric)


def _validates_at(step: int, train: TrainConfig) -> bool:
    return step == train.steps or bool(train.eval_every and step % train.eval_every == 0)


def validation(loop: Loop, history: History, before_batch: Callable[[], object]) -> Hook:
    """Returns the hook for validation and early stopping. Later hooks read it from `history`."""
    train = loop.trainer.config.train

    def run(step: int, _: Metrics) -> None:
        history.validation = {}
        if not _validates_at(step, train):
            return
        history.validation = validate(loop, before_batch)
        _log_validation(step, history.validation)
        history.compare(step, history.validation, train.best_metric)
        if train.patience and processes.broadcast(history.is_out_of_patience(train)):
            log.info(
                "Stopping: %d evaluations gave no better %s", train.patience, train.best_metric
            )
            loop.last = step

    return run


def _log_validation(step: int, validation: Record) -> None:
    numbers = [f"{k} {x:.4g}" for k, x in validation.items() if isinstance(x, float)]
    sources = [f"{k} {x:.4g}" for k, x in validation.get(f"val_{BY_SOURCE}", {}).items()]
    with tqdm.external_write_mode(sys.stderr):
        log.info("Step %d: %s", step, ", ".join(numbers[:_METRICS_LOGGED] + sources))


def deferring(logger: Logger, errors: list[Exception]) -> Logger:
    """Wraps a logger so that its error goes to `errors`, and the run can stop and save first."""
    own: list[Exception] = []

    def call(record: Record, views: Mapping[str, Tree]) -> None:
        try:
            if not own:
                logger(record, views)
        except Exception as error:
            own.append(error)
            errors.append(error)

    return call


def records(
    loop: Loop,
    history: History,
    int8_watch: Int8Watch,
    loggers: Sequence[Logger],
    view_names: Sequence[str],
    before_batch: Callable[[], object],
) -> tuple[Hook, Hook]:
    """Returns the hook that begins each logged step's record, and the one that logs it.

    The validation goes between them, and meanwhile the record is `history.unlogged`.
    Step 0 is the model before any update: its validation, and what the first step measured.
    With any `view_names`, the loop must pause at each logged step.
    """
    trainer = loop.trainer
    seconds_before = history.seconds

    def with_errors(validation: Record) -> Record:
        return validation | int8_watch.errors(loop, history, has_validated=bool(validation))

    is_fresh = not loop.step and trainer.config.train.eval_every
    at_the_start = with_errors(validate(loop, before_batch)) if is_fresh else {}
    first_views = views_of(loop, view_names) if is_fresh else {}

    def write(step: int, record: Record, views: Mapping[str, Tree]) -> None:
        numbers = {"step": step} | {k: x for k, x in record.items() if k != f"val_{CONFUSIONS}"}
        if not math.isnan(history.tokens_seen):
            numbers["tokens_seen"] = history.tokens_seen if step else 0
        for logger in loggers:
            logger(numbers, views)

    def begin(step: int, metrics: Metrics) -> None:
        history.add(step, float(metrics["loss"]), seconds_before + loop.step_seconds)
        history.tokens_seen += loop.dataset.train.tokens_in(loop.seed, step - 1)
        if step == 1 and at_the_start:
            start = {"mean_loss": history.mean_loss, "seconds": 0.0, "skipped_steps": 0}
            write(0, _record(trainer, step, metrics) | start | at_the_start, first_views)
            first_views.clear()
        train = trainer.config.train
        if step % train.log_every == 0 or _validates_at(step, train):
            totals = {"mean_loss": history.mean_loss, "seconds": history.seconds}
            history.unlogged = _record(trainer, step, metrics) | totals
            history.interval = (0.0, 0)

    def finish(step: int, _: Metrics) -> None:
        record, history.unlogged = history.unlogged, None
        if record:
            write(step, record | with_errors(history.validation), views_of(loop, view_names))

    return begin, finish


def _record(trainer: Trainer, step: int, metrics: Metrics) -> Record:
    state, optimizer = metrics["scaling"], trainer.optimizer
    record = {name: x.tolist() for name, x in metrics.items() if name != "scaling"}
    record["skipped_steps"] = state.skipped_steps.item()
    with on_host():  # an accelerator would first finish the step that it is busy with
        if optimizer.schedule:
            taken = step - 1 - record["skipped_steps"] + bool(state.skipped_in_a_row)  # before this
            record["learning_rate"] = float(optimizer.schedule(taken))
        if optimizer.scaling.mode != "none" or optimizer.scaling.layout.branches:
            for field, column in optimizer.scaling.metrics(state).items():
                record[field] = {name: x.item() for name, x in column.items()}
    return record


def saving(loop: Loop, history: History, checkpoints: Checkpoints, originals: Arrays) -> Hook:
    """Returns the hook that saves a checkpoint: at intervals, at validations and at the end.

    `originals` are this process's share of the unrounded values of the frozen weights.
    """
    keep, model_def = loop.trainer.config.checkpoint.keep, loop.trainer.model_def
    shapes = by_name(model_def.shapes)
    not_in_base = model_def.frozen.difference(history.about.get("base", ()))
    in_state = {name for name in not_in_base if not model_def.rounds(name, shapes[name])}
    unrounded = {f"weights/{name}": x for name, x in originals.items()}
    # There the arrays are views, and while one lives a step would have to copy the state.
    reads_state = jax.default_backend() == "cpu"

    def start_saving(step: int) -> None:
        if jax.process_count() == 1:
            arrays = snapshot.to_arrays(loop.trainer, loop.state, with_frozen=in_state)
            checkpoints.save(Checkpoint(step, arrays | unrounded, history.info()), keep)
        else:
            shards = snapshot.to_shards(loop.trainer, loop.state, with_frozen=in_state)
            shards |= {name: [Shard.whole(x)] for name, x in unrounded.items()}
            checkpoints.save_shards(step, shards, history.info(), keep)

    def save(step: int, _: Metrics) -> None:
        every = loop.trainer.config.checkpoint.every
        is_due = (every and step % every == 0) or history.validation or step == loop.last
        # A compilation may outlast a scheduler's notice, so none begins with steps unsaved.
        if step < loop.step or not (is_due or loop.stopped or not loop.is_compiled):
            return
        note(Phase.SAVING)
        release_freed_memory()  # of the last save and evaluation, so that use does not creep up
        start_saving(step)
        if reads_state and step < loop.last:
            checkpoints.finish(keep)
            gc.collect()  # Orbax leaves the views in cycles

    return save
