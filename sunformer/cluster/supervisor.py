"""Watches a job, ends it at a fault, and starts it again without the places that keep failing."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sunformer.cluster.detector import Fault, Kind, Rank, detect
from sunformer.cluster.launcher import Job, Launcher
from sunformer.cluster.records import Attempt
from sunformer.cluster.watcher import Watcher
from sunformer.errors import USER_ERROR_STATUS
from sunformer.files import harmless

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ORDERLY = (USER_ERROR_STATUS, *(128 + number for number in _SIGNALS))
_POLL_SECONDS, LOOK_SECONDS = 0.02, 0.2  # at exit statuses, and at records
_ORDERLY_SECONDS = 30  # for the first process to exit, after another has in an orderly way
_CAUSE_SECONDS = 0.5  # for the cause of a failure to show, after its first effect
_OVER_SECONDS = 10  # without a slowdown, before it counts as over
_LOG_LINES = 20
log = logging.getLogger("sunformer")


@dataclasses.dataclass(frozen=True)
class Rules:
    max_restarts: int = 5
    strikes: int = 2  # faults, after which a place is left out
    patience: float = 1800  # seconds for one compilation, evaluated batch or save
    slow_seconds: float = 60  # lost to a slowdown, before a restart is worth trying


class _Outcome(NamedTuple):
    status: int
    fault: Fault | None = None
    place: str | None = None


@dataclasses.dataclass
class _Slowdown:
    seen: float
    lost: float = 0


class Supervisor:
    """`command(count)` is what each of that many processes runs, or None if they are no fit."""

    def __init__(
        self,
        launcher: Launcher,
        command: Callable[[int], Sequence[str] | None],
        workdir: Path,
        rules: Rules,
        detector: Callable[[Sequence[Rank], float], list[Fault]] = detect,
    ) -> None:
        self._launcher, self._command, self._workdir = launcher, command, workdir.absolute()
        self._rules, self._detect = rules, detector
        self._strikes = collections.Counter[Any]()  # by place, or by the places of a link
        self._signals: list[int] = []
        self._restarts = 0

    def run(self) -> int:
        """Returns an exit status."""
        made = [x for x in (self._workdir, *self._workdir.parents) if not x.exists()]
        with _collecting(self._signals):
            for self._restarts in itertools.count():
                attempt = Attempt.begin(self._workdir, time.time())
                command = self._command(self._launcher.count) or ()
                with self._launcher.running(command, attempt) as job:
                    outcome = self._watch(job, attempt)
                if not outcome.fault or self._signals or not self._restart(attempt, outcome):
                    break
        if not (outcome.fault or self._restarts or attempt.statuses()):  # it never began to train
            shutil.rmtree(attempt.folder)
            with contextlib.suppress(OSError):
                for folder in (attempt.folder.parent, *made):
                    folder.rmdir()
        return 128 + self._signals[0] if self._signals and outcome.status else outcome.status

    def _watch(self, job: Job, attempt: Attempt) -> _Outcome:
        watcher, passed_on = Watcher(attempt, self._launcher.count), 0
        slowdowns: dict[Any, _Slowdown] = {}
        stopping_for: _Outcome | None = None
        next_look = 0.0
        while True:
            time.sleep(_POLL_SECONDS)
            for number in self._signals[passed_on:]:
                job.interrupt(number)
                passed_on += 1
            watcher.note_exits(statuses := job.exit_statuses())
            if set(statuses) == {0}:
                return _Outcome(0)
            if statuses[0] in _ORDERLY or (self._signals and statuses[0]):  # it has said why
                if stopping_for and statuses[0] == stopping_for.status:
                    return stopping_for
                return _Outcome(statuses[0] or 0)
            if time.monotonic() < next_look:
                continue
            next_look, ranks = time.monotonic() + LOOK_SECONDS, watcher.look()
            if _too_soon_to_tell(ranks):
                continue
            for fault in self._detect(ranks, self._rules.patience):
                place = _place(fault, job)
                if not fault.slowdown:
                    self._report(attempt, fault, place)
                    return _Outcome(_exit_status(fault, ranks), fault, place)
                lost = self._lost_to(fault, place, slowdowns, attempt)
                if not stopping_for and self._worth_a_restart(fault, job, lost):
                    stopping_for = _Outcome(128 + signal.SIGTERM, fault, place)
                    job.interrupt(signal.SIGTERM)

    def _lost_to(
        self, fault: Fault, place: str | None, known: dict[Any, _Slowdown], attempt: Attempt
    ) -> float:
        """Seconds, since this spell of it began. Each spell is reported once."""
        key, now = (fault.kind, fault.ranks, fault.link), time.monotonic()
        if key not in known or now - known[key].seen > _OVER_SECONDS:
            known[key] = _Slowdown(now)
            self._report(attempt, fault, place)
        spell = known[key]
        spell.lost, spell.seen = spell.lost + (now - spell.seen) * (1 - 1 / fault.slowdown), now
        return spell.lost

    def _worth_a_restart(self, fault: Fault, job: Job, lost: float) -> bool:
        """A slow job is better than none, so the last restart is kept for a death or a hang."""
        rules, count = self._rules, self._launcher.count
        if lost < rules.slow_seconds or self._restarts + 1 >= rules.max_restarts or self._signals:
            return False
        if fault.kind == Kind.SLOW_LINK:  # a new probe and plan may avoid it, but only once
            link = frozenset(map(job.place, fault.link or ()))
            self._strikes[link] += 1
            return count > 2 and self._strikes[link] == 1
        fewer = self._count_without(place) if (place := _place(fault, job)) else 0
        return fault.slowdown * fewer > count  # the rest would be faster without it

    def _restart(self, attempt: Attempt, outcome: _Outcome) -> bool:
        rules, launcher, place = self._rules, self._launcher, outcome.place
        if self._restarts == rules.max_restarts:
            attempt.log_event("gave up", restarts=self._restarts)
            log.error("sunformer: ended the job, after %d restarts", self._restarts)
            return False
        self._strikes[place] += 1
        is_out = place and (self._strikes[place] >= rules.strikes or not launcher.answers(place))
        if place and is_out and (left := self._count_without(place)):
            launcher.leave_out(place, left, attempt)
            attempt.log_event("left out", place=place, faults=self._strikes[place])
            log.warning("sunformer: leaving out %s", place)
        count = launcher.count
        attempt.log_event("restart", processes=count)
        log.warning(
            "sunformer: restart %d of at most %d, with --processes=%d",
            *(self._restarts + 1, rules.max_restarts, count),
        )
        return True

    def _count_without(self, place: str) -> int:
        """The most processes that fit the mesh, or 0."""
        most = self._launcher.count - self._launcher.count_at(place)
        return next((count for count in range(most, 0, -1) if self._command(count)), 0)

    def _report(self, attempt: Attempt, fault: Fault, place: str | None) -> None:
        lines = []
        if fault.kind == Kind.DEAD and (path := attempt.file(fault.ranks[0], "log")).exists():
            lines = path.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        attempt.log_event("fault", **vars(fault), place=place, output=lines)
        print(harmless("\n".join(["", *lines, f"sunformer: {fault}"])), file=sys.stderr)


def _place(fault: Fault, job: Job) -> str | None:
    places = set(map(job.place, fault.ranks))
    return places.pop() if len(places) == 1 else None


def _too_soon_to_tell(ranks: Sequence[Rank]) -> bool:
    def waits(status: int) -> float:
        killed = status < 0 and status != -signal.SIGABRT
        return 0 if killed else _ORDERLY_SECONDS if status in _ORDERLY else _CAUSE_SECONDS

    failed = [(x.exited, x.exit_status) for x in ranks if x.exit_status]
    return bool(failed) and all(age < waits(status) for age, status in failed)


def _exit_status(fault: Fault, ranks: Sequence[Rank]) -> int:
    status = ranks[fault.ranks[0]].exit_status if fault.kind == Kind.DEAD else None
    return 128 - status if status and status < 0 else status or 1


@contextlib.contextmanager
def _collecting(signals: list[int]) -> Iterator[None]:
    previous = {x: signal.signal(x, lambda number, _: signals.append(number)) for x in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_once(launcher: Launcher, command: Sequence[str]) -> int:
    """For a command that has no workdir, and so nothing to resume."""
    with tempfile.TemporaryDirectory() as folder:
        return Supervisor(launcher, lambda _: command, Path(folder), Rules(max_restarts=0)).run()
