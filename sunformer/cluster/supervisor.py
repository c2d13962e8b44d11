"""The watchdog: ends a job at a fault, and restarts it, elastically, without what keeps failing."""

import collections
import contextlib
import dataclasses
import logging
import math
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from sunformer.cluster.detector import Fault, Kind, Limits, Rank, detect, name_ranks, was_killed
from sunformer.cluster.launcher import Job, Launcher
from sunformer.cluster.records import Attempt
from sunformer.cluster.signals import STOPPING, handled_by
from sunformer.cluster.watcher import Watcher
from sunformer.errors import TRACEBACK_STATUS, USER_ERROR_STATUS
from sunformer.files import harmless

_ORDERLY = (USER_ERROR_STATUS, *(128 + number for number in STOPPING))
_POLL_SECONDS, LOOK_SECONDS = 0.02, 0.2  # at exit statuses, and at records
_ORDERLY_SECONDS = 30  # for the first process to exit, after another has in an orderly way
_CAUSE_SECONDS = 2  # for the cause of a failure to show, after its first effect
_OVER_SECONDS = 10  # without a slowdown, before it counts as over
_LOG_LINES = 20
log = logging.getLogger("sunformer")


@dataclasses.dataclass(frozen=True)
class Rules(Limits):
    """The restart policy, with the detector's time-outs."""

    max_restarts: int = 5
    strikes: int = 2  # faults, after which a place is left out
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
    """The watchdog of one launch, over all its attempts.

    `command(count)` is what each of that many processes runs, or None if they do not fit the mesh.
    """

    def __init__(
        self,
        launcher: Launcher,
        command: Callable[[int], Sequence[str] | None],
        workdir: Path,
        rules: Rules,
        detector: Callable[[Sequence[Rank], Limits], list[Fault]] = detect,
    ) -> None:
        self._launcher, self._command = launcher, command
        self._workdir = workdir.absolute()
        self._rules, self._detect = rules, detector
        self._strikes = collections.Counter[str | None]()
        self._replanned: list[set[str | None]] = []  # the ends of each slow link
        self._signals: list[int] = []
        self._restarts = 0

    def run(self) -> int:
        """Runs attempts until the job ends or the restarts run out. Returns an exit status."""
        made = [x for x in (self._workdir, *self._workdir.parents) if not x.exists()]
        with handled_by(self._signals.append):
            while True:
                attempt = Attempt.begin(self._workdir, time.time())
                command = self._command(self._launcher.count) or ()
                with self._launcher.running(command, attempt) as job:
                    outcome = self._watch(job, attempt)
                if not outcome.fault or self._signals or not self._restart(attempt, outcome):
                    break
                self._restarts += 1
        if not (outcome.fault or self._restarts or attempt.statuses()):  # it never began to train
            shutil.rmtree(attempt.folder)
            with contextlib.suppress(OSError):
                for folder in (attempt.folder.parent, *made):
                    folder.rmdir()
        return 128 + self._signals[0] if self._signals and outcome.status else outcome.status

    def _watch(self, job: Job, attempt: Attempt) -> _Outcome:
        """Polls one attempt until it ends or has a fatal fault, and forwards signals to it."""
        watcher = Watcher(attempt, self._launcher.count)
        forwarded = 0  # signals
        slowdowns: dict[Hashable, _Slowdown] = {}
        stopping_for: _Outcome | None = None
        next_look, asked = 0.0, math.inf
        while True:
            time.sleep(_POLL_SECONDS)
            for number in self._signals[forwarded:]:
                job.interrupt(number)
                forwarded += 1
                asked = min(asked, time.monotonic())
            statuses = job.exit_statuses()
            watcher.note_exits(statuses)
            if set(statuses) == {0}:
                return _Outcome(0)
            if _stopped_by_itself(statuses, attempt) or (self._signals and statuses[0]):
                if stopping_for and statuses[0] == stopping_for.status:
                    return stopping_for
                return _Outcome(statuses[0] or 0)
            if time.monotonic() < next_look:
                continue
            next_look = time.monotonic() + LOOK_SECONDS
            ranks = watcher.look()
            if reason := self._reason_not_to_wait(ranks, time.monotonic() - asked):
                log.warning("sunformer: ended the job without a last checkpoint, since %s", reason)
                return _Outcome(128 + self._signals[0])
            if _too_soon_to_tell(ranks):
                continue
            for fault in self._detect(ranks, self._rules):
                place = _place(fault, job)
                if not fault.slowdown:
                    self._report(attempt, fault, place)
                    return _Outcome(_exit_status(fault, ranks), fault, place)
                lost = self._seconds_lost_to(fault, place, slowdowns, attempt)
                if not stopping_for and self._worth_a_restart(fault, job, place, lost):
                    stopping_for = _Outcome(128 + signal.SIGTERM, fault, place)
                    if fault.kind == Kind.SLOW_LINK:
                        self._replanned.append(_ends(fault, job))
                    job.interrupt(signal.SIGTERM)

    def _reason_not_to_wait(self, ranks: Sequence[Rank], seconds: float) -> str | None:
        """Returns why not to wait for a last checkpoint, `seconds` after Ctrl-C, or None.

        A save would wait in vain for a process that is frozen. But a file system can hold up a
        heartbeat during a save, or all of them at any time.
        """
        presses = self._signals.count(signal.SIGINT)
        if presses != 1:
            return "Ctrl-C came again" if presses else None
        running = {index: x for index, x in enumerate(ranks) if x.exit_status is None}
        silent = [
            index
            for index, rank in running.items()
            if min(rank.silent, seconds) > self._rules.stall_seconds / 2
            and not (rank.status and rank.status.phase in ("saving", "ended"))
        ]
        some = 0 < len(silent) < len(running)
        return f"there is no heartbeat from {name_ranks(silent)}" if some else None

    def _seconds_lost_to(
        self, fault: Fault, place: str | None, known: dict[Hashable, _Slowdown], attempt: Attempt
    ) -> float:
        """Returns the seconds lost in this spell of a slowdown, and reports each spell once."""
        key = fault.kind, fault.ranks, fault.link
        now = time.monotonic()
        if key not in known or now - known[key].seen > _OVER_SECONDS:
            known[key] = _Slowdown(now)
            self._report(attempt, fault, place)
        spell = known[key]
        spell.lost += (now - spell.seen) * (1 - 1 / fault.slowdown)
        spell.seen = now
        return spell.lost

    def _worth_a_restart(self, fault: Fault, job: Job, place: str | None, lost: float) -> bool:
        """Returns whether to restart without a straggler, or to plan round a slow link.

        A slow job is better than none, so the last restart is kept for a death or a hang.
        """
        rules, count = self._rules, self._launcher.count
        if lost < rules.slow_seconds or self._restarts + 1 >= rules.max_restarts or self._signals:
            return False
        if fault.kind == Kind.SLOW_LINK:  # a new probe and plan may avoid it, but only once
            return count > 2 and _ends(fault, job) not in self._replanned
        fewer = self._count_without(place) if place else 0
        return fault.slowdown * fewer > count  # the rest would be faster without it

    def _restart(self, attempt: Attempt, outcome: _Outcome) -> bool:
        """Counts a strike and leaves out a place that keeps failing. Returns whether to go on."""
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
        """Returns the most processes that fit the mesh without this slot or host, or 0."""
        most = self._launcher.count - self._launcher.count_at(place)
        return next((count for count in range(most, 0, -1) if self._command(count)), 0)

    def _report(self, attempt: Attempt, fault: Fault, place: str | None) -> None:
        lines = []
        if fault.kind == Kind.DEAD and fault.ranks:
            with contextlib.suppress(FileNotFoundError):  # the first one's output is shown already
                lines = attempt.file(fault.ranks[0], "log").read_text(errors="replace").splitlines()
        lines = lines[-_LOG_LINES:]
        attempt.log_event("fault", **vars(fault), place=place, output=lines)
        print(harmless("\n".join(["", *lines, f"sunformer: {fault}"])), file=sys.stderr)


def _place(fault: Fault, job: Job) -> str | None:
    places = set(map(job.place, fault.ranks))
    return places.pop() if len(places) == 1 else None


def _stopped_by_itself(statuses: list[int | None], attempt: Attempt) -> bool:
    """Returns whether rank 0 has stopped and said why, so that a restart is pointless.

    An error of its own before any step is the config's or the code's, and would come again.
    """
    if statuses[0] == TRACEBACK_STATUS and not any(map(was_killed, statuses)):
        return not attempt.file(0, "jsonl").exists()
    return statuses[0] in _ORDERLY


def _ends(fault: Fault, job: Job) -> set[str | None]:
    return set(map(job.place, fault.link or ()))


def _too_soon_to_tell(ranks: Sequence[Rank]) -> bool:
    """Returns whether the exits so far may be effects, or may prove to be what all ranks do."""

    def wait(rank: Rank, status: int) -> float:
        if was_killed(status):
            return 0
        may_be_alike = status in _ORDERLY or (status == TRACEBACK_STATUS and not rank.steps)
        return _ORDERLY_SECONDS if may_be_alike and not ranks[0].exit_status else _CAUSE_SECONDS

    early = [x.exited < wait(x, x.exit_status) for x in ranks if x.exit_status]
    return bool(early) and all(early) and any(x.exit_status is None for x in ranks)


def _exit_status(fault: Fault, ranks: Sequence[Rank]) -> int:
    status = ranks[fault.ranks[0]].exit_status if fault.ranks else None
    if status and status < 0:
        return 128 - status
    return status or 1


def run_once(launcher: Launcher, command: Sequence[str]) -> int:
    """Runs a command that has no workdir to resume from, without restarts. Returns its status."""
    with tempfile.TemporaryDirectory() as folder:
        return Supervisor(launcher, lambda _: command, Path(folder), Rules(max_restarts=0)).run()
