"""Joins a run to the cluster's records."""

import contextlib
import logging
import os
from pathlib import Path

import jax

from sunformer.cluster.recorder import recording
from sunformer.cluster.records import ATTEMPT, Attempt, Status
from sunformer.jobs.routing import is_one_way
from sunformer.parallel import processes, timestamps
from sunformer.parallel.axes import GROUP
from sunformer.training.trainer import Trainer

log = logging.getLogger("sunformer")


def join_attempt(workdir: Path, started: float) -> Attempt:
    """Returns the launcher's attempt, or begins a new one. Every process must call this."""
    if folder := os.environ.get(ATTEMPT):
        return Attempt(Path(folder))
    own = Attempt.begin(workdir, started).folder.name if processes.is_rank_zero() else None
    return Attempt(workdir / "cluster" / processes.broadcast(own))


def wants_timestamps(trainer: Trainer, asked: bool | None) -> bool:
    """Decides whether the step emits timestamps, which find stragglers.

    By default it does where there are several devices, and they cost next to nothing.
    """
    if asked is not None:
        return asked
    if jax.process_count() > 1 and not timestamps.are_native():
        log.info("To find slow ranks and links here too, at some cost in speed, add --timestamps")
    return trainer.sharding.mesh.size > 1 and timestamps.are_native()


def records(trainer: Trainer, attempt: Attempt, step: int) -> contextlib.AbstractContextManager:
    mesh, upstream = trainer.sharding.mesh, None
    if is_one_way(trainer) and mesh.shape[GROUP] == mesh.size:
        upstream = mesh.devices.flat[trainer.loader.first_device - 1].process_index
    start = Status(
        step=step,
        upstream=upstream,
        timed=trainer.timestamps,
        overlapped=trainer.optimizer.exchange.overlaps,
        local_steps=trainer.sharding.by_group,
    )
    return recording(attempt, start, len(mesh.local_devices) if trainer.timestamps else 1)
