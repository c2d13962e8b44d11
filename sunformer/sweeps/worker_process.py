"""Starts a worker with its share of a machine, hands it calls, and stops it."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from sunformer.perf.allocator import huge_page_environment
from sunformer.perf.gpu_share import WORKER_SHARE
from sunformer.perf.machine import THREADS
from sunformer.sweeps.calls import Outcome, lost_with, read_outcome

WORKER_COMMAND = (sys.executable, "-P", "-m", "sunformer.sweeps.worker")
_LOWEST_NICENESS = 19


def worker_environment(cpus: int | None, gpus: float | None) -> dict[str, str]:
    """Returns the variables that keep a worker to its threads, and to its share of a GPU.

    With `gpus` of 0 it computes on the CPU. None leaves it all the cores, or whatever JAX finds.
    """
    environment = {"TQDM_DISABLE": "1"}  # its output is a file
    environment["JAX_NUM_PROCESSES"] = "1"  # even on a node that is one rank of a scheduler's job
    if cpus:
        environment |= dict.fromkeys((THREADS, "OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(cpus))
    if gpus == 0:
        environment["JAX_PLATFORMS"] = "cpu"
    elif gpus and gpus < 1:
        environment[WORKER_SHARE] = str(gpus)
    return environment | huge_page_environment()


class Worker:
    """A process that makes calls one after another, and keeps its imports between them."""

    def __init__(self, environment: Mapping[str, str], priority: int = 0) -> None:
        self._process = subprocess.Popen(
            WORKER_COMMAND,
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # so that Ctrl-C reaches it once, through its caller
        )
        if priority:
            niceness = min(os.getpriority(os.PRIO_PROCESS, 0) - priority, _LOWEST_NICENESS)
            os.setpriority(os.PRIO_PROCESS, self._process.pid, niceness)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, path: Path) -> Outcome:
        """Waits for the call in that file to end, or for the process to."""
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(os.fsencode(path) + b"\n")
        has_replied = self._process.stdout.readline()
        status = 0 if has_replied else self._process.wait()
        return read_outcome(path) or lost_with(status)

    def interrupt(self) -> None:
        """Asks it to end. A run in progress saves first."""
        self._process.terminate()

    def close(self) -> None:
        """Ends it, and waits for any save."""
        self.interrupt()
        self._process.communicate()
