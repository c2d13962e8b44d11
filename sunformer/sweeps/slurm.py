"""Runs calls as a Slurm job array. Slurm queues them, keeps the quota, and requeues the pre-empted.

sbatch's own variables, such as SBATCH_ACCOUNT, SBATCH_QOS and SBATCH_TIMELIMIT, pass other options.
"""

import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Generator, Mapping
from pathlib import Path

from sunformer.errors import UserError
from sunformer.sweeps.calls import Failed, Lost, Outcome, read_call, read_outcome
from sunformer.sweeps.executor import Executor, Resources
from sunformer.sweeps.worker_process import WORKER_COMMAND, worker_environment

_MOST_IN_AN_ARRAY = 1000  # Slurm's default MaxArraySize allows no more
_GPU_VARIABLES = ("SBATCH_GRES", "SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK")
_POLL_SECONDS = 2.0
_FILES_SECONDS = 60.0  # for a shared file system to show what a job that has ended wrote
_PREEMPTED = ("PREEMPTED", "TIMEOUT", "NODE_FAIL")
_ENDED = (*_PREEMPTED, "COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE")
_SIGTERM_STATUSES = ("15", str(143 << 8))  # as `wait` gives them, and squeue shows them
log = logging.getLogger("sunformer")


class SlurmExecutor(Executor):
    def __init__(self, resources: Resources, folder: Path) -> None:
        if not shutil.which("sbatch"):
            raise UserError("the executor slurm needs Slurm's sbatch; run this on a login node")
        super().__init__(resources, folder)
        self._name = "sunformer-" + hashlib.sha256(bytes(folder.resolve())).hexdigest()[:12]

    def _attempt(
        self, paths: Mapping[int, Path], memory_bytes: int
    ) -> Generator[tuple[int, Outcome], None, None]:
        self._cancel()  # what a sweep that was killed has left running
        indices = list(paths)
        try:
            for start in range(0, len(indices), _MOST_IN_AN_ARRAY):
                members = indices[start : start + _MOST_IN_AN_ARRAY]
                job = self._submit([paths[index] for index in members])
                log.info("Submitted Slurm job %s, an array of %d", job, len(members))
                for task, outcome in self._outcomes(job, [paths[index] for index in members]):
                    yield members[task], outcome
        except BaseException:
            self._cancel()
            raise

    def _submit(self, paths: list[Path]) -> str:
        """Submits an array with a task for each call, and returns its job id."""
        resources = self.resources
        cpus, gpus = resources.cpus or 1, resources.gpus
        names_gpus = any(os.environ.get(name) for name in _GPU_VARIABLES)
        if gpus is None and not names_gpus:
            gpus = 0
        options = [
            f"--job-name={self._name}",
            f"--array=0-{len(paths) - 1}" + (f"%{resources.quota}" if resources.quota else ""),
            f"--cpus-per-task={cpus}",
            f"--nice={-resources.priority}",
            *("--nodes=1", "--ntasks=1", "--requeue", "--output=/dev/null", "--parsable"),
        ]
        if resources.partition:
            options.append(f"--partition={resources.partition}")
        if gpus and not names_gpus:
            options.append(f"--gres=gpu:{gpus:g}" if gpus >= 1 else f"--gres=mps:{100 * gpus:.0f}")

        lines = ["#!/bin/sh"]
        for name, value in worker_environment(cpus, gpus).items():
            lines.append(f"export {name}={shlex.quote(value)}")
        lines.append("case $SLURM_ARRAY_TASK_ID in")
        for task, path in enumerate(paths):
            command = shlex.join([*WORKER_COMMAND, str(path)])
            lines.append(f"{task}) exec {command} >>{shlex.quote(str(read_call(path).log))} 2>&1;;")
        lines.append("esac\n")
        return _slurm("sbatch", *options, script="\n".join(lines)).strip().partition(";")[0]

    def _outcomes(self, job: str, paths: list[Path]) -> Generator[tuple[int, Outcome], None, None]:
        """Polls the queue, and yields each task's number and outcome once it has left."""
        left = dict(enumerate(paths))
        ended_at: dict[int, float] = {}
        while left:
            time.sleep(_POLL_SECONDS)
            try:
                states = self._states(job)
            except UserError as error:  # the jobs go on while the controller restarts
                log.warning("%s; trying again", error)
                continue
            for task, path in list(left.items()):
                # Slurm forgets a job some minutes after it has ended.
                state, status = states.get(str(task), ("COMPLETED", "0"))
                if state not in _ENDED:
                    continue
                outcome = read_outcome(path)
                waited = time.monotonic() - ended_at.setdefault(task, time.monotonic())
                if not outcome and state == "COMPLETED" and waited < _FILES_SECONDS:
                    continue
                del left[task]
                yield task, outcome or _without_outcome(state, status)

    def _states(self, job: str | None = None) -> dict[str, tuple[str, str]]:
        """Returns the state and the exit status of our tasks: one array's by number, or all."""
        columns = "--Format=ArrayJobID:30,ArrayTaskID:30,State:30,exit_code:30"
        shown = "--all", "--array", "--states=all", "--noheader"
        listing = _slurm("squeue", *self._ours(), *shown, columns)
        states = {}
        for array, task, state, status in map(str.split, listing.splitlines()):
            if job in (None, array):
                states[task if job else f"{array}_{task}"] = state, status
        return states

    def _cancel(self) -> None:
        """Cancels our jobs, and waits while they save."""
        _slurm("scancel", *self._ours())
        while any(state not in _ENDED for state, _ in self._states().values()):
            time.sleep(_POLL_SECONDS)

    def _ours(self) -> list[str]:
        return [f"--name={self._name}", f"--user={os.getuid()}"]


def _without_outcome(state: str, status: str) -> Outcome:
    if state == "CANCELLED":
        return Failed("its Slurm job was cancelled")
    is_preempted = state in _PREEMPTED or status in _SIGTERM_STATUSES
    return Lost(f"its Slurm job ended as {state}", is_preempted)


def _slurm(*command: str, script: str = "") -> str:
    """Runs one of Slurm's commands, and returns what it prints."""
    # The variables of squeue and scancel would filter the jobs, and change the columns.
    environment = {k: x for k, x in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    done = subprocess.run(command, input=os.fsencode(script), capture_output=True, env=environment)
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())
        raise UserError(f"{command[0]} failed: {reason}")
    return done.stdout.decode()
