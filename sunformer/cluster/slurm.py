"""Runs each attempt as a step of the Slurm allocation that the launcher is in."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from sunformer.cluster.launcher import Job, Process
from sunformer.cluster.records import ATTEMPT, Attempt
from sunformer.cluster.signals import STOPPING
from sunformer.errors import USER_ERROR_STATUS, UserError
from sunformer.files import write_atomically

# srun tells only one status for all its tasks, so a shell round each writes its host and its own.
_TASK = f"""\
file="${ATTEMPT}/rank$SLURM_PROCID"
echo "$SLURMD_NODENAME" >"$file.host"
[ "$SLURM_PROCID" = 0 ] || exec >"$file.log" 2>&1
trap : INT TERM
"$@"
status=$?
echo $status >"$file.exit"
exit $status"""
_ENDING_WITH_US = """\
import ctypes, os, signal, sys
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG
os.execvp(sys.argv[1], sys.argv[1:])"""
_SIGNALLED = 128  # a shell adds this to the number of the signal that ended its command
_LOOK_SECONDS = 0.1
_LAST_FILES_SECONDS = 3  # for those to show, once srun has ended
_ANSWER_SECONDS = 20  # for a host that may be down


class Slurm:
    """The launcher that starts processes with `srun`, as many on each host."""

    def __init__(self, count: int) -> None:
        hosts = os.environ.get("SLURM_JOB_NUM_NODES")
        if not hosts or not shutil.which("srun"):
            raise UserError("--slurm needs an allocation; run it in a batch script or under salloc")
        self.count = count
        self._per_host = -(-count // int(hosts))
        self._excluded: list[str] = []

    @contextlib.contextmanager
    def running(self, command: Sequence[str], attempt: Attempt) -> Iterator[Job]:
        options = [
            f"--ntasks={self.count}",
            f"--nodes={-(-self.count // self._per_host)}",
            f"--ntasks-per-node={self._per_host}",
            "--export=ALL",
            "--kill-on-bad-exit=0",  # we do, once we know who was first
        ]
        if self._excluded:
            options.append(f"--exclude={','.join(self._excluded)}")
        task = ["sh", "-c", _TASK, "sh", *command]
        with _srun([*options, *task], {ATTEMPT: str(attempt.folder)}) as srun:
            step = _SlurmJob(srun, attempt, self.count)
            yield step
            if step.exit_statuses()[0] is not None:  # its last words may still be on their way
                _exit_within(srun, _LAST_FILES_SECONDS)

    def count_at(self, place: str) -> int:
        return self._per_host

    def answers(self, place: str) -> bool:
        one = ["--ntasks=1", "--nodes=1", "--ntasks-per-node=1", f"--nodelist={place}", "true"]
        with _srun(one, {}) as srun:
            return _exit_within(srun, _ANSWER_SECONDS) == 0

    def leave_out(self, place: str, count: int, attempt: Attempt) -> None:
        self.count = count
        self._excluded.append(place)
        path = attempt.folder.with_name("exclude_hosts")
        earlier = path.read_text().replace(",", " ").split() if path.exists() else []
        write_atomically(path, ",".join(dict.fromkeys([*earlier, place])) + "\n")


@contextlib.contextmanager
def _srun(arguments: list[str], environment: dict[str, str]) -> Iterator[Process]:
    """Runs `srun` for the length of the block.

    The step may overlap an earlier one, which a host that is down keeps from ending.
    """
    with subprocess.Popen(
        [sys.executable, "-I", "-c", _ENDING_WITH_US, "srun", "--overlap", *arguments],
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    ) as srun:
        try:
            yield srun
        finally:
            srun.terminate()  # at which it kills its tasks
            _exit_within(srun, _ANSWER_SECONDS)
            srun.kill()


def _exit_within(srun: Process, seconds: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        srun.wait(seconds)
    return srun.returncode


class _SlurmJob:
    def __init__(self, srun: Process, attempt: Attempt, count: int) -> None:
        self._srun, self._attempt = srun, attempt
        self._statuses: list[int | None] = [None] * count
        self._looked = self._running = time.monotonic()

    def exit_statuses(self) -> list[int | None]:
        now = time.monotonic()
        if now < self._looked + _LOOK_SECONDS:
            return self._statuses
        self._looked = now
        names = self._attempt.names()
        for rank, known in enumerate(self._statuses):
            if known is None and f"rank{rank}.exit" in names:
                self._statuses[rank] = _status(self._read(rank, "exit"))
        srun_status = self._srun.poll()
        if srun_status is None:
            self._running = now
        elif now > self._running + _LAST_FILES_SECONDS:
            # A task with no status went with its shell.
            lost: int = -signal.SIGKILL if srun_status else 0
            if srun_status and not any(name.endswith(".host") for name in names):
                lost = USER_ERROR_STATUS  # srun refused to start any, and has said why
            self._statuses = [lost if status is None else status for status in self._statuses]
        return self._statuses

    def interrupt(self, signal_number: int) -> None:
        if self._attempt.statuses():
            (self._attempt.folder / "stop").touch()
        else:  # there is nothing to save yet
            self._srun.terminate()

    def place(self, rank: int) -> str | None:
        return self._read(rank, "host") or None

    def _read(self, rank: int, suffix: str) -> str:
        with contextlib.suppress(OSError):
            return self._attempt.file(rank, suffix).read_text().strip()
        return ""


def _status(text: str) -> int | None:
    """Parses a shell's exit status, making that of a signal negative.

    sunformer itself exits with 128 plus SIGINT or SIGTERM once it has saved, so those stay.
    """
    if not text:
        return None
    number = int(text) - _SIGNALLED
    return -number if number > 0 and number not in STOPPING else int(text)
