"""Joins a run to the cluster's probe and records."""

import contextlib
import logging
import os
from pathlib import Path

import jax

from sunformer.cluster import links, planning
from sunformer.cluster.recorder import recording
from sunformer.cluster.records import ATTEMPT, Attempt, Status
from sunformer.parallel import processes, timestamps
from sunformer.parallel.axes import GROUP
from sunformer.training.setup import Setup

_MOST_BLAMED = 5
log = logging.getLogger("sunformer")


def join_attempt(workdir: Path, started: float) -> Attempt:
    """The launcher's, or a new one. Every process must call this."""
    if folder := os.environ.get(ATTEMPT):
        return Attempt(Path(folder))
    own = Attempt.begin(workdir, started).folder.name if processes.is_first() else None
    return Attempt(workdir / "cluster" / processes.from_first(own))


def planned_order(setup: Setup, attempt: Attempt) -> list[int] | None:
    """Probes the links, and orders the processes to avoid slow ones. All must call this."""
    if jax.process_count() == 1:
        return None
    measured = links.probe()
    if not processes.is_first():
        return processes.from_first(None)
    size = sum(4 * x.size for x in jax.tree.leaves(setup.network.shapes))
    plan = planning.plan(
        measured, setup.placement.mesh.devices.shape, size, one_way=_one_way(setup)
    )
    plan.save(attempt)
    for sentence in links.blame(measured).sentences()[:_MOST_BLAMED]:
        log.warning("%s", sentence)
    if plan.order != sorted(plan.order):
        log.info("Ranks take their places in the order %s, which avoids slow links", plan.order)
    return processes.from_first(plan.order)


def wants_timestamps(setup: Setup, asked: bool | None) -> bool:
    """By default, where there are devices to tell apart and marks cost next to nothing."""
    if asked is None and jax.process_count() > 1 and not timestamps.are_native():
        log.info("To find slow ranks and links here too, at some cost in speed, add --timestamps")
    return setup.placement.mesh.size > 1 and timestamps.are_native() if asked is None else asked


def records(setup: Setup, attempt: Attempt, step: int) -> contextlib.AbstractContextManager:
    mesh, upstream = setup.placement.mesh, None
    if _one_way(setup) and mesh.shape[GROUP] == mesh.size:
        upstream = mesh.devices.flat[setup.feed.first_device - 1].process_index
    start = Status(step=step, upstream=upstream, timed=setup.timestamps)
    return recording(attempt, start, len(mesh.local_devices) if setup.timestamps else 1)


def _one_way(setup: Setup) -> bool:
    return setup.optimizer.collective == "ring" and not setup.config.optimizer.both_directions
