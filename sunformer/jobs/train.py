"""`sunformer.train`, which `sunformer train` calls.

With several processes, all take the same steps, and each writes its own part of a checkpoint. The
first alone writes the other files.
"""

import contextlib
import functools
import gc
import logging
import os
from collections.abc import Callable, Mapping, Sequence

import optax
from flax import nnx
from tqdm import tqdm

from sunformer.analysis.plots import plot_run
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.provenance import record_start
from sunformer.checkpoints.restoring import load_into
from sunformer.checkpoints.workdir import MetricsLog, read_summary, write_json
from sunformer.config.fields import Config, Options
from sunformer.config.files import updated
from sunformer.errors import UserError
from sunformer.files import JsonObject, PathName
from sunformer.jobs import monitoring, reporting, signals
from sunformer.jobs.data_arguments import Data, split_data_arguments
from sunformer.jobs.hooks import Logger, deferring, progress, records, saving, validate, validation
from sunformer.jobs.resolve import Run, resolve
from sunformer.jobs.settings import config_for, workdir_for
from sunformer.jobs.signals import Interrupted, Preemption
from sunformer.jobs.user_hooks import UserHook, checked_hooks, metrics_from, views_for
from sunformer.logs import log_shown
from sunformer.models.block import Block
from sunformer.parallel import processes
from sunformer.precision.policy import Policy
from sunformer.tasks.base import Task
from sunformer.tasks.objective import LossFunction
from sunformer.tasks.registry import name_of_task
from sunformer.training import memory, snapshot
from sunformer.training.diagnosis import check_outcome
from sunformer.training.loop import Hook
from sunformer.training.losses import Metrics
from sunformer.training.model_def import Trainable
from sunformer.training.parts import CustomParts, UserModel, resolve_parts

log = logging.getLogger("sunformer")


def train(
    config: Config | PathName | None,
    workdir: PathName | None,
    *,
    overrides: Mapping[str, object] | None = None,
    task: type[Task] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    hooks: Sequence[UserHook] = (),
    model: UserModel | Callable[..., UserModel] | None = None,
    block: type[Block] | None = None,
    data: Data | None = None,
    validation_data: Data | None = None,
    objective: LossFunction | None = None,
    trainable: Trainable | None = None,
    policy: Policy | None = None,
    profile: bool = False,
    probe: bool = True,
    timestamps: bool | None = None,
    order: Sequence[int] | None = None,
) -> JsonObject | None:
    """Trains, or resumes the run in `workdir`. The first process returns the summary.

    Ctrl-C, or SIGTERM to any process, saves the run and then raises `KeyboardInterrupt`.

    Args:
      config: a preset's name, a file or a `Config`. None is the run's own, or the default.
      workdir: None is a new folder under runs/.
      overrides: settings by dotted name, such as `{"train.steps": 30}`.
      task: a subclass of `sunformer.Task`, in place of the config's task.
      optimizer: any optax transformation, in place of the config's rule, rate and schedule.
      hooks: each is called as `hook(step, metrics)` at every logged step, in the first process.
        It also gets `weights` and `model` if it names them, and a dict that it returns is logged.
      model: an NNX module, which gets the final weights, or what makes one from `rngs=`; or a Linen
        module.
      block: a subclass of `sunformer.Block`, for the config's model.
      data, validation_data: a path; or records, as a list, a DataFrame or an Arrow table; or for an
        `objective`, a dict of arrays, each with a row for every example.
      objective: `objective(model, batch, context)` gives a `sunformer.Loss`.
      trainable: glob patterns over parameters' paths, a function of a path, or an NNX filter.
      policy: a `sunformer.Policy`, in place of the config's. The run keeps it as policy.json.
      profile, probe, timestamps, order: the command's flags.
    """
    hooks = checked_hooks(hooks)
    if task is not None:
        overrides = {**(overrides or {}), "task": name_of_task(task)}
    overrides, tables, arrays = split_data_arguments(data, validation_data, overrides)
    folder = workdir_for(workdir)
    config = config_for(config, folder, overrides)
    if policy is not None:
        if not isinstance(policy, Policy) or "precision.policy" in (overrides or {}):
            raise UserError(
                "policy must be a sunformer.Policy; give a name as precision.policy alone"
            )
        config = updated(config, {"precision.policy": "policy.json"})
    given = CustomParts(
        model, block, *arrays, objective, trainable, optimizer, policy, tables=tables
    )
    options = Options(profile, probe, timestamps, order)

    with Preemption(folder).watching() as preemption:
        processes.start(config.mesh.devices)
        preemption.joined()
        if not workdir:
            folder = preemption.workdir = workdir_for(processes.broadcast(str(folder)))
        preemption.check()
        shown = log_shown() if processes.is_rank_zero() else contextlib.nullcontext()
        with shown, resolve(*resolve_parts(config, given), folder, options) as run:
            if processes.is_rank_zero():
                _lead(run, preemption, hooks, profile)
            else:
                _run(run, preemption, (), profile)
            if isinstance(model, nnx.Module):
                weights = snapshot.whole_weights(run.loop.trainer, run.loop.state, averaged=True)
                load_into(model, weights)
            preemption.check()
            return read_summary(folder) if processes.is_rank_zero() else None


def _lead(run: Run, preemption: Preemption, hooks: Sequence[UserHook], profile: bool) -> None:
    """Runs rank 0's part: the steps, and the files that are written before and after them."""
    loop, workdir, history = run.loop, run.workdir, run.history
    reporting.log_start(loop, workdir, run.int8_watch.guarded)
    first_step, relogs = loop.step, bool(history.unlogged)
    if first_step < loop.last or relogs:
        history.write_settings(workdir, loop.trainer.model_def.policy)
        record_start(workdir, first_step)
        (workdir / "summary.json").unlink(missing_ok=True)  # of a shorter run that this extends
    else:
        history.write_place_of_base(workdir)
        if history.replaced:  # none that changes the result, or `resolve` would have refused
            log.warning(
                "The run has finished, so it is not repeated with the new %s; to compare speeds, "
                "use a new workdir",
                ", ".join(history.replaced),
            )
        else:
            log.info("The run has finished already")
    with contextlib.closing(MetricsLog(workdir, first_step, relogs)) as metrics_log:
        loggers = [*map(_adding, hooks), lambda record, _: metrics_log.write(record)]
        view_names = [name for hook in hooks for name in views_for(hook)]
        _run(run, preemption, loggers, profile, view_names)
    if not read_summary(workdir):
        reporting.write_sample(loop, workdir)
        summary = reporting.summary(loop, loop.step - first_step, history, workdir)
        write_json(workdir / "summary.json", summary)
    plot_run(workdir)


def _adding(hook: UserHook) -> Logger:
    """Returns the logger that calls a user's hook, and adds its metrics to the record."""
    return lambda record, views: record.update(metrics_from(hook, record, views))


def _run(
    run: Run,
    preemption: Preemption,
    loggers: Sequence[Logger],
    profile: bool,
    view_names: Sequence[str] = (),
) -> None:
    """Compiles the step and runs the loop with its hooks. Every process must call this."""
    loop, workdir, attempt, history, originals, int8_watch = run
    trainer, config = loop.trainer, loop.trainer.config
    is_first = processes.is_rank_zero()
    with monitoring.records(trainer, attempt, loop.step), contextlib.ExitStack() as stack:
        preemption.check()
        if loop.step < loop.last:
            log.info("Compiling the step")
            memory.check_compiled(trainer, loop.compiled())
            reporting.log_attention(loop)
            _compile_the_rest(run, preemption)
        if profile:
            reporting.write_profile(loop, workdir)
        errors, checkpoints = list[Exception](), Checkpoints(workdir)
        view_names = processes.broadcast(view_names)
        loggers = [deferring(x, errors) for x in loggers]
        in_time = functools.partial(preemption.check, after=signals.VALIDATION_SECONDS)
        begin_record, log_record = records(loop, history, int8_watch, loggers, view_names, in_time)
        assess = validation(loop, history, in_time), log_record, int8_watch.hook(loop, history)
        if history.unlogged:
            _finish_saved_step(run, preemption, assess, checkpoints)
        gc.collect()  # or what tracing left behind stalls an early step, and spoils the times
        preemption.check()

        bar = tqdm(
            initial=loop.step,
            total=config.train.steps,
            unit="step",
            mininterval=1,
            disable=not is_first or bool(os.environ.get("TQDM_DISABLE")),
        )
        save = saving(loop, history, checkpoints, originals)
        hooks = (
            progress(trainer, stack.enter_context(bar)),
            begin_record,
            *assess,
            save,
            _recompiling(run, preemption, checkpoints),
        )
        pauses = [config.train.eval_every, config.checkpoint.every, int8_watch.interval]
        if view_names:
            pauses.append(config.train.log_every)
        with preemption.unsaved():
            try:
                loop.run(hooks, pauses, lambda: preemption.is_asked() or bool(errors))
            except Interrupted:  # in a validation, or else with the step saved already
                loop.stopped = True
                if history.unlogged:
                    save(loop.step, {})
            finally:
                checkpoints.wait()
            checkpoints.finish(config.checkpoint.keep)
            processes.broadcast(None)  # nobody leaves before the last save is whole
            preemption.step = loop.step
        if errors:
            raise errors[0]
        if loop.step < loop.last:
            raise preemption.interruption()
        preemption.check()
        history.validation = history.validation or validate(loop, in_time)
        check_outcome(trainer, history.losses, history.validation["val_loss"])


def _compile_the_rest(run: Run, preemption: Preemption) -> None:
    """Compiles what the hooks will run, now that a signal would find no step unsaved."""
    loop = run.loop
    preemption.check()  # also a barrier: Gloo gives up on a group's first meeting after 30 seconds
    loop.trainer.compile_evaluation(loop.state, loop.dataset.validation)
    run.int8_watch.compile(loop)


def _recompiling(run: Run, preemption: Preemption, checkpoints: Checkpoints) -> Hook:
    """Returns the hook that compiles a replaced trainer, once its step's checkpoint is whole."""
    loop = run.loop

    def compile_anew(step: int, _: Metrics) -> None:
        if loop.is_compiled or loop.stopped:
            return
        checkpoints.finish(loop.trainer.config.checkpoint.keep)
        preemption.step = step
        preemption.check()
        with preemption.saved():
            loop.compiled()
            _compile_the_rest(run, preemption)

    return compile_anew


def _finish_saved_step(
    run: Run, preemption: Preemption, hooks: Sequence[Hook], checkpoints: Checkpoints
) -> None:
    """Validates and logs the step at which a signal cut the validation short.

    Its checkpoint gets the validation, by which the best one is chosen. It keeps `unlogged` unless
    it is the last, so that another resume from it would repeat the int8 guard's decision too.
    """
    loop, history = run.loop, run.history
    for hook in hooks:
        hook(loop.step, {})
    changes = {name: history.info()[name] for name in ("validation", "val_loss")}
    if loop.step == loop.last:
        changes["unlogged"] = None
    if processes.is_rank_zero():
        checkpoints.amend(loop.step, changes)
    if loop.step < loop.last and not loop.is_compiled:
        loop.compiled()
        _compile_the_rest(run, preemption)
