"""What runs many calls at once, on this machine, Ray or Slurm, and how lost calls are repeated."""

import abc
import collections
import contextlib
import dataclasses
import logging
import math
import tempfile
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path

from sunformer.errors import UserError, argument
from sunformer.sweeps.calls import Call, Failed, Lost, Outcome, Returned, write_call

EXECUTORS = ("local", "ray", "slurm")
MOST_DEATHS, MOST_PREEMPTIONS = 3, 100  # of one call
log = logging.getLogger("sunformer")


@dataclasses.dataclass(frozen=True)
class Resources:
    """Where calls run, and what each gets. None leaves a choice to the executor."""

    executor: str = "local"
    quota: int | None = None  # the most at once
    cpus: int | None = None  # of each
    gpus: float | None = None  # of each: a whole number, or a share of one
    priority: int = 0  # below 0, others go first
    address: str | None = None  # of a Ray cluster
    partition: str | None = None  # of Slurm

    def __post_init__(self) -> None:
        if self.executor not in EXECUTORS:
            self._refuse("executor", f"must be one of {', '.join(EXECUTORS)}")
        for name in ("quota", "cpus"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or count < 1):
                self._refuse(name, "must be a whole number, at least 1")
        gpus = 0 if self.gpus is None else self.gpus
        is_number = isinstance(gpus, int | float) and math.isfinite(gpus)
        if not (is_number and (0.01 <= gpus < 1 or (gpus >= 0 and gpus % 1 == 0))):
            self._refuse("gpus", "must be a whole number, or a share of one such as 0.5")
        if type(self.priority) is not int:
            self._refuse("priority", "must be a whole number")
        if self.priority > 0 and self.executor != "slurm":
            self._refuse("priority", "can be raised only on Slurm; lower that of the other work")
        for name, executor in {"address": "ray", "partition": "slurm"}.items():
            if getattr(self, name) is not None and self.executor != executor:
                self._refuse(name, f"goes with {argument('executor')}={executor}")

    def _refuse(self, name: str, rule: str) -> None:
        raise UserError(f"{argument(name)}={getattr(self, name)!r} {rule}")


class Executor(abc.ABC):
    """Hands calls to an engine. On a cluster, `folder` must be one that all its hosts share."""

    def __init__(self, resources: Resources, folder: Path | None) -> None:
        self.resources, self.folder = resources, folder

    def run(
        self, calls: Sequence[Call], memory_bytes: int = 0
    ) -> Generator[tuple[int, Returned | Failed], None, None]:
        """Yields each call's index and outcome, as it ends. Each may take `memory_bytes`.

        A call whose process is pre-empted or dies is made again. Closing the generator stops those
        in progress, and waits while they save.
        """
        with tempfile.TemporaryDirectory(prefix="calls-", dir=self.folder) as scratch:
            left = {index: Path(scratch, str(index)).absolute() for index in range(len(calls))}
            for index, path in left.items():
                write_call(path, calls[index])
            losses = collections.Counter[tuple[int, bool]]()
            while left:
                with contextlib.closing(self._attempt(dict(left), memory_bytes)) as outcomes:
                    for index, outcome in outcomes:
                        if isinstance(outcome, Lost):
                            losses[index, outcome.is_preempted] += 1
                            count = losses[index, outcome.is_preempted]
                            if count < (MOST_PREEMPTIONS if outcome.is_preempted else MOST_DEATHS):
                                name = calls[index].log.stem
                                log.info("%s will be resumed, since %s", name, outcome.cause)
                                continue
                            outcome = Failed(f"{outcome.cause}, {count} times")
                        del left[index]
                        yield index, outcome

    @abc.abstractmethod
    def _attempt(
        self, paths: Mapping[int, Path], memory_bytes: int
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Starts the call in each file once, and yields its index and outcome as it ends."""

    def close(self) -> None:  # noqa: B027 - not every engine has something to release
        """Ends the processes and connections that were kept between calls."""
