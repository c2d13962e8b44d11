"""What a sweep's workers do: check a trial before any starts, and train one run.

The trainer and Optuna take seconds to import, so only the process that uses them does.
"""

import contextlib
import math
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sunformer.checkpoints.locks import InUse
from sunformer.checkpoints.ranking import cost_of, cost_sign
from sunformer.checkpoints.workdir import Record, read_metrics
from sunformer.config.fields import Config
from sunformer.config.files import updated
from sunformer.errors import UserError

Curve = Mapping[int, float]  # a run's cost at each validation, by step; lower is better
_GPU_BACKENDS = ("cuda", "cudnn")
_RELEASE_SECONDS = 60  # for the run's last attempt to save, and to let go of its workdir


class RunSpec(NamedTuple):
    config: Config
    workdir: Path
    parts: Mapping[str, Any]  # arguments of `sunformer.train`
    from_main: Mapping[str, object]  # what the config names as `__main__:name`


class Needs(NamedTuple):
    steps: int
    eval_every: int
    memory_bytes: int  # of the host, besides the process itself


class Ended(NamedTuple):
    is_pruned: bool
    result: float | None  # the metric at the best validation


class _Pruned(Exception):
    """Makes `train` save and stop."""


def check_run(run: RunSpec, runs_here: bool) -> Needs:
    """Refuses what `train` would refuse before its first step, and edits of a run that has begun.

    Unless it `runs_here`, this machine's memory and back ends say nothing about it.
    """
    from sunformer.analysis import footprint
    from sunformer.checkpoints.manager import Checkpoints
    from sunformer.checkpoints.restoring import with_base
    from sunformer.jobs import edits
    from sunformer.jobs.data_arguments import split_data_arguments
    from sunformer.jobs.resolve import build_trainer
    from sunformer.jobs.user_hooks import checked_hooks
    from sunformer.training.fingerprint import fingerprint
    from sunformer.training.parts import CustomParts, resolve_parts

    vars(sys.modules["__main__"]).update(run.from_main)
    config, parts = run.config, dict(run.parts)
    checked_hooks(parts.pop("hooks", ()))
    if parts.get("policy") is not None:
        config = updated(config, {"precision.policy": "policy.json"})
    if not runs_here:
        portable = {k: "auto" for k, x in vars(config.kernels).items() if x in _GPU_BACKENDS}
        config = updated(config, {f"kernels.{name}": x for name, x in portable.items()})

    checkpoints = Checkpoints(run.workdir)
    try:
        saved = checkpoints.load_first_whole(checkpoints.steps()[::-1], checkpoints.open)
    except UserError:  # damage is this run's own failure, if it has to go on
        saved = None
    given = split_data_arguments(parts.get("data"), parts.get("validation_data"), None)
    parts["data"], parts["validation_data"] = given.arrays
    config = updated(config, given.overrides)
    config, custom = resolve_parts(config, CustomParts(**parts, tables=given.tables))
    job, trainer = build_trainer(config, custom, saved, run.workdir)
    if saved:
        saved = with_base(saved, job.config.model.pretrained)
        now = fingerprint(trainer, job.dataset.train, saved.info.get("fingerprint"))
        edits.refuse_edits(saved, now, trainer, run.workdir)
    if runs_here:
        footprint.check_fit(trainer, job.dataset)
    memory_bytes = footprint.host_bytes(trainer, job.dataset)
    return Needs(trainer.config.train.steps, trainer.config.train.eval_every, memory_bytes)


def train_run(run: RunSpec, finished: Sequence[Curve] = ()) -> Ended:
    """Trains or resumes a run. It is pruned if it falls behind the curves of `finished` runs."""
    from sunformer.jobs.train import train

    vars(sys.modules["__main__"]).update(run.from_main)
    metric = run.config.train.best_metric
    curve = read_curve(run.workdir, metric)

    def prune(step: int, record: Record) -> None:
        if step and "val_loss" in record:
            curve[step] = _cost(record, metric)
            if _poor_at(curve, finished) is not None:
                raise _Pruned

    hooks = [*run.parts.get("hooks", ()), *[prune] * bool(finished)]
    deadline = time.monotonic() + _RELEASE_SECONDS
    while _poor_at(curve, finished) is None:
        try:
            with contextlib.suppress(_Pruned):
                train(run.config, run.workdir, **{**run.parts, "hooks": hooks})
            break
        except InUse:
            if time.monotonic() > deadline:
                raise
            time.sleep(2)

    # A pruned run may take a step more before it stops, which must not change its result.
    curve = read_curve(run.workdir, metric)
    pruned_at = _poor_at(curve, finished)
    costs = [x for step, x in curve.items() if pruned_at is None or step <= pruned_at]
    lowest = min(costs, default=math.inf)
    return Ended(pruned_at is not None, cost_sign(metric) * lowest if lowest < math.inf else None)


def _poor_at(curve: Curve, finished: Sequence[Curve]) -> int | None:
    if not finished:
        return None
    from sunformer.sweeps.search import poor_at

    return poor_at(curve, finished)


def read_curve(workdir: Path, metric: str) -> dict[int, float]:
    """Reads the cost at each validation after the first step."""
    validated = (x for x in read_metrics(workdir) if x["step"] and "val_loss" in x)
    return {record["step"]: _cost(record, metric) for record in validated}


def _cost(record: Record, metric: str) -> float:
    """Returns the metric, signed so that lower is better. One that is no number is the worst."""
    cost = cost_of(record, metric)
    return cost if math.isfinite(cost) else math.inf
