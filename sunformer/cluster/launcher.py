"""Starts a job's processes, on this machine unless a subclass says otherwise, and ends them."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from typing import Protocol

from sunformer.cluster.records import ATTEMPT, Attempt
from sunformer.parallel.processes import Launch
from sunformer.parallel.schedulers import LOOPBACK, free_port
from sunformer.perf.machine import THREADS, core_count, physical_cores

Process = subprocess.Popen[bytes]


class Job(Protocol):
    """A job's running processes. Rank 0's output is shown, and each other's is in rankR.log."""

    def exit_statuses(self) -> list[int | None]:
        """Returns each rank's exit status: None while it runs, and negative for a signal."""

    def interrupt(self, signal_number: int) -> None:
        """Asks the processes to save a checkpoint and exit."""

    def place(self, rank: int) -> str | None:
        """Returns the slot or host of a rank, which is left out if it keeps failing."""


class Launcher(Protocol):
    """What starts a job's processes: `Local`, or `Slurm`."""

    count: int  # of the next job's processes

    def running(
        self, command: Sequence[str], attempt: Attempt
    ) -> contextlib.AbstractContextManager[Job]:
        """Starts copies of a command that calls `processes.start`. None outlives the block."""

    def count_at(self, place: str) -> int:
        """Returns how many processes run at a slot or host."""

    def answers(self, place: str) -> bool:
        """Returns whether a process can be started at a slot or host at all."""

    def leave_out(self, place: str, count: int, attempt: Attempt) -> None:
        """Excludes a slot or host from later jobs, which have `count` processes."""


class Local:
    """The launcher for this machine. Each process has a slot: some cores, and any accelerator."""

    def __init__(self, count: int) -> None:
        self.count = self._slot_count = count
        self._slots = list(range(count))

    @contextlib.contextmanager
    def running(self, command: Sequence[str], attempt: Attempt) -> Iterator[Job]:
        slots = self._slots[: self.count]
        coordinator = f"{self.address(slots[0])}:{free_port()}"
        environment = os.environ | {ATTEMPT: str(attempt.folder)}
        if THREADS in environment:  # they draw on one quota
            environment[THREADS] = str(max(core_count() // self._slot_count, 1))
        with contextlib.ExitStack() as stack:
            children: list[Process] = []
            stack.callback(_kill, children)
            for rank, slot in enumerate(slots):
                log = stack.enter_context(attempt.file(rank, "log").open("wb")) if rank else None
                address = self.address(slot)
                launch = Launch(rank, self.count, slot, address, coordinator, self._slot_count)
                with _pinned_to_cores(slot, self._slot_count):
                    child = subprocess.Popen(
                        [*self.prefix(slot), *command],
                        env=environment | launch.environment(),
                        stdin=subprocess.PIPE,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,  # so that Ctrl-C reaches it once, through us
                    )
                children.append(child)
            yield _LocalJob(children, slots)

    def count_at(self, place: str) -> int:
        return 1

    def answers(self, place: str) -> bool:
        return True

    def leave_out(self, place: str, count: int, attempt: Attempt) -> None:
        self.count = count
        self._slots = [x for x in self._slots if _name(x) != place]

    def address(self, slot: int) -> str:
        return LOOPBACK

    def prefix(self, slot: int) -> list[str]:
        """Returns the words to put before a slot's command."""
        return []


class _LocalJob:
    def __init__(self, children: list[Process], slots: list[int]) -> None:
        self._children, self._slots = children, slots

    def exit_statuses(self) -> list[int | None]:
        return [child.poll() for child in self._children]

    def interrupt(self, signal_number: int) -> None:
        for child in self._children:
            child.send_signal(signal_number)
            child.send_signal(signal.SIGCONT)  # the others cannot save without one that is stopped

    def place(self, rank: int) -> str:
        return _name(self._slots[rank])


def _name(slot: int) -> str:
    return f"slot {slot}"


def _kill(children: list[Process]) -> None:
    """Kills all the processes at once, before any has time to complain of the others."""
    for child in children:
        child.kill()
    for child in children:
        child.communicate()


@contextlib.contextmanager
def _pinned_to_cores(slot: int, count: int) -> Iterator[None]:
    """Sets the CPU affinity that a child inherits, by which XLA sizes its thread pool."""
    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, _cpus_of_slot(physical_cores(allowed), slot, count))
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _cpus_of_slot(cores: list[list[int]], slot: int, count: int) -> list[int]:
    """Returns a slot's CPUs: whole cores, or hardware threads where there are too few.

    If those are too few as well, each slot gets one in turn, so that they keep the same pace.
    """
    if count > len(cores):
        cores = [[cpu] for core in cores for cpu in core]
    if count <= len(cores) or count % len(cores) == 0:
        size = max(len(cores) // count, 1)
        cores = cores[slot * size % len(cores) :][:size]
    return [cpu for core in cores for cpu in core]
