"""Checks that all the processes of a job see the same workdir."""

import contextlib
import os
import time
from pathlib import Path

import jax

from sunformer.errors import UserError
from sunformer.parallel import processes

_PATIENCE_SECONDS = 10.0  # a network file system may show a new file late


def require_shared(workdir: Path) -> None:
    """Refuses unless every process sees a file that rank 0 makes there. All must call this."""
    if jax.process_count() == 1:
        return
    name = f".shared-{os.urandom(8).hex()}"
    if processes.is_rank_zero():
        for left in workdir.glob(".shared-*"):  # by an attempt that was killed
            left.unlink()
        (workdir / name).touch()
    path = workdir / processes.broadcast(name)
    seen = processes.all_gather(_appears(path) and os.access(workdir, os.W_OK))
    if processes.is_rank_zero():
        path.unlink()
    if ranks := [str(rank) for rank, sees in enumerate(seen) if not sees]:
        raise UserError(
            f"rank {', '.join(ranks[:8])} cannot see or write rank 0's workdir {workdir}; each "
            "process writes its own part of a checkpoint, so put it on a file system that all "
            "hosts share"
        )


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        for folder in (path.parent.parent, path.parent):  # a listing renews what NFS has cached
            with contextlib.suppress(OSError):
                list(folder.iterdir())
    return True
