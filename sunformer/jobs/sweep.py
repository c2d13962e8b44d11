"""`sunformer.sweep`, which `sunformer sweep` calls."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sunformer.checkpoints.locks import InUse, locked
from sunformer.checkpoints.sweep_file import Sweep, is_sweep, read_sweep
from sunformer.checkpoints.workdir import is_run
from sunformer.config.fields import Config
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject, PathName
from sunformer.jobs.settings import workdir_for
from sunformer.jobs.sweep_driver import REPORT, SweepDriver
from sunformer.jobs.sweep_plan import make_plan
from sunformer.logs import log_shown
from sunformer.parallel.processes import has_peers
from sunformer.sweeps.executor import Executor, Resources
from sunformer.sweeps.local import LocalExecutor
from sunformer.sweeps.opening import open_executor

_PRIVATE = ".sweep"  # has the lock, and the calls for a cluster
# The parts that `sunformer.train` takes from Python, each with the field that it replaces.
_PARTS = {
    "task": "task",
    "optimizer": "optimizer.name",
    "model": "model.module",
    "block": "model.block",
    "data": "data.arrays",
    "validation_data": "data.validation_arrays",
    "objective": "train.objective",
    "trainable": "train.trainable",
    "policy": "precision.policy",
    "hooks": None,
}


def sweep(
    config: Config | PathName | None,
    workdir: PathName | None,
    *,
    vary: Mapping[str, str | Iterable[object]] | None = None,
    seeds: int | None = None,
    overrides: Mapping[str, object] | None = None,
    trials: int | None = None,
    prune: bool | None = None,
    round_size: int | None = None,
    executor: str | None = None,
    quota: int | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    priority: int = 0,
    address: str | None = None,
    partition: str | None = None,
    **parts: Any,
) -> JsonObject:
    """Trains a run for each choice of the varied fields and each seed, or those that are left.

    Returns the `runs`, each with its state and result, and the `best` settings by field.

    Args:
      config, workdir, overrides: as for `train`. What is None is that of the sweep in `workdir`.
      vary: a list of values by dotted name, or for a search a range such as `"1e-4..1e-2"`.
      seeds: runs of each trial, from `train.seed` upwards. The default is 1.
      trials: how many choices a search tries. By default, the whole grid runs.
      prune: stops a run whose validations are worse than the median of earlier rounds'.
      round_size: trials that run together in a search or with pruning. The default is 4.
      executor: local (the default), ray or slurm. To go on with a cluster's sweep, name one.
      quota, cpus, gpus, priority, address, partition: the command's flags.
      parts: `train`'s task, optimizer, hooks, model and so on. Each run gets a copy.
    """
    resources = Resources(executor or "local", quota, cpus, gpus, priority, address, partition)
    folder = workdir_for(workdir)
    _refuse_folder(folder)
    if has_peers():
        raise UserError(
            "a sweep starts its own processes; run it once, and not once for each rank. If this is "
            "the only one, set JAX_NUM_PROCESSES=1"
        )
    overrides, parts = _with_task(overrides or {}, parts)
    stored = read_sweep(folder) if is_sweep(folder) else None
    if stored and stored.has_begun(folder):
        resources = _going_on(stored, resources, is_named=executor is not None)
    choices = {"seeds": seeds, "trials": trials, "prune": prune, "round_size": round_size}
    plan = make_plan(config, folder, stored, overrides, vary, parts.keys() - {"hooks"}, **choices)
    for part in parts:
        if _PARTS[part] in plan.space:
            raise UserError(f"{_PARTS[part]} cannot be varied beside the argument {part}")
    driver = SweepDriver(plan, folder, parts, stored)

    with log_shown(), contextlib.ExitStack() as stack:
        is_local = resources.executor == "local"
        checker = LocalExecutor(resources if is_local else Resources(quota=1, gpus=0))
        stack.callback(checker.close)
        memory_bytes = driver.check(checker, resources)
        stack.enter_context(_claim(folder))
        if stored != (read_sweep(folder) if is_sweep(folder) else None):
            raise UserError(f"another sweep ran in {folder} meanwhile; repeat the command")
        engine: Executor = checker
        if is_local:
            checker.fix_threads(driver.most_at_once, memory_bytes)
        else:
            checker.close()
            engine = open_executor(resources, folder / _PRIVATE)
            stack.callback(engine.close)
        driver.run(engine, memory_bytes)
        return driver.conclude()


def _going_on(stored: Sweep, resources: Resources, is_named: bool) -> Resources:
    """Keeps each run's threads, and refuses to move a cluster's sweep to this machine unasked."""
    if stored.executor != "local" and not is_named:
        raise UserError(
            f"this sweep ran on {stored.executor}; repeat its {argument('executor')} and the "
            f"settings that go with it, or set {argument('executor')}=local"
        )
    if stored.executor != resources.executor:
        return resources
    return dataclasses.replace(resources, cpus=resources.cpus or stored.cpus)


def _refuse_folder(folder: Path) -> None:
    if is_run(folder):
        raise UserError(f"{folder} holds one run, and a sweep needs a folder of its own")
    if (folder / REPORT).exists() and not is_sweep(folder):
        raise UserError(f"{folder} is not a sweep, and has its own {REPORT}; use a new folder")


@contextlib.contextmanager
def _claim(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / _PRIVATE))
        except InUse:
            raise UserError(f"another sweep is using {folder}; wait for it to end") from None
        yield


def _with_task(
    overrides: Mapping[str, object], parts: Mapping[str, Any]
) -> tuple[dict[str, object], dict[str, Any]]:
    """Returns the overrides with the name of any `task`, and the other parts that are given."""
    for name in parts.keys() - _PARTS.keys():
        raise UserError(f"sweep has no argument {name}; a run's parts are {', '.join(_PARTS)}")
    given = {name: x for name, x in parts.items() if x is not None}
    if "task" not in given:
        return dict(overrides), given
    from sunformer.tasks.registry import name_of_task

    return {**overrides, "task": name_of_task(given["task"])}, given
