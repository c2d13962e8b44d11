"""Detects dead ranks, hangs, stragglers and slow links, as a pure function of the records.

Every process passes the same marks in the same order, at about the same pace. So the one at fault
is the one that differs: it has not arrived where the rest are waiting, or it alone is slow.
"""

import dataclasses
import enum
import signal
from collections.abc import Sequence
from statistics import median

import numpy as np

from sunformer.cluster.records import Status, Step
from sunformer.errors import LOST_CONTACT_STATUS

WINDOW = 12  # the last steps, in which a slowdown is looked for
BASELINE = 32  # the first steps, with which transfers are compared
_AGREEING = 10  # steps of the window that must show it
_STRAGGLER = 1.5  # times the other ranks' median
_SLOW_LINK = 3  # times the baseline
_LEAST_SHARE, _LEAST_SECONDS = 0.2, 0.005  # of a step, that a slowdown must cost
_STALL_STEPS = 4  # without progress, if that is longer than `Limits.stall_seconds`
_LONG_SILENCE = 10  # times those seconds
_COMMUNICATING = ("waiting", "transfer")
_IN_A_STEP = ("input", "compute", *_COMMUNICATING)


class Kind(enum.StrEnum):
    DEAD = "dead process"
    HANG_OUTSIDE = "hang outside communication"
    HANG_INSIDE = "hang inside communication"
    SLOW_COMPUTE = "slow compute"
    SLOW_INPUT = "slow input"
    SLOW_LINK = "slow link"


@dataclasses.dataclass(frozen=True)
class Limits:
    """The time-outs after which a lack of progress is a hang."""

    stall_seconds: float = 6  # without progress, in the midst of steps
    patience: float = 1800  # seconds for a compilation, an evaluated batch, a save or a first step


@dataclasses.dataclass(frozen=True)
class Rank:
    """What is known of one process. Ages are by the observer's clock, so hosts' need not agree."""

    status: Status | None = None  # None until it starts to record
    steps: Sequence[Step] = ()  # at least the first BASELINE and the last few WINDOWs
    silent: float = 0  # seconds since its heartbeat last changed
    exit_status: int | None = None  # negative for a signal
    exited: float = 0  # seconds ago


@dataclasses.dataclass(frozen=True)
class Fault:
    kind: Kind
    step: int
    evidence: str
    ranks: tuple[int, ...] = ()  # at fault, as far as the records can tell
    link: tuple[int, int] | None = None  # sender and receiver
    slowdown: float = 0  # of a step that still ends; 0 if the job cannot go on

    def __str__(self) -> str:
        culprit = f" on {name_ranks(self.ranks)}" if self.ranks else ""
        culprit = " from rank {} to rank {}".format(*self.link) if self.link else culprit
        return f"{self.kind}{culprit} at step {self.step}: {self.evidence}"


def detect(ranks: Sequence[Rank], limits: Limits) -> list[Fault]:
    """Returns the one fault that has stopped the job, or else those that slow it."""
    if stopped := _death(ranks) or _hang(ranks, limits):
        return [stopped]
    by_step = [{x.step: x for x in rank.steps} for rank in ranks]
    shared = sorted(set(by_step[0]).intersection(*by_step))
    if len(ranks) == 1 or len(shared) < WINDOW:
        return []
    del shared[BASELINE:-WINDOW]
    table = np.array([[steps[n] for n in shared] for steps in by_step])  # rank, step, field
    faults = _stragglers(table[:, -WINDOW:], "input", Kind.SLOW_INPUT)
    if all(rank.status and rank.status.timed for rank in ranks):
        faults += _stragglers(table[:, -WINDOW:], "compute", Kind.SLOW_COMPUTE)
        faults += _slow_link(table, ranks)
    return faults


def was_killed(exit_status: int | None) -> bool:
    """Returns whether a signal from outside ended the process.

    SIGABRT does not count: JAX aborts a process itself, when it learns that another has gone.
    """
    return (exit_status or 0) < 0 and exit_status != -signal.SIGABRT


def _death(ranks: Sequence[Rank]) -> Fault | None:
    """Finds the rank whose exit ended the job. The rest soon lose contact or abort."""
    codes = {index: x.exit_status for index, x in enumerate(ranks) if x.exit_status}
    if not codes:
        return None
    by_age = sorted(codes, key=lambda index: -ranks[index].exited)
    aborted = [x for x in by_age if codes[x] == -signal.SIGABRT]
    killed = [x for x in by_age if was_killed(codes[x])]
    erred = [x for x in by_age if codes[x] > 0 and codes[x] != LOST_CONTACT_STATUS]
    culprits = killed or erred[:1] or aborted[:1]
    first = (culprits or by_age)[0]
    rank, code = ranks[first], codes[first]
    status = rank.status or Status()
    names = {-number: number.name for number in signal.Signals}
    how = f"was killed by {names.get(code, -code)}" if code < 0 else f"exited with status {code}"
    who = f"pid {status.pid} on {status.host}" if rank.status else "it had not begun to train, and"
    evidence = f"{who} {how}" if culprits else f"{name_ranks(by_age)} lost contact with the rest"
    if len(erred) == len(ranks) > 1:
        culprits, evidence = [], f"every process failed, and {who} {how} first"
    return Fault(Kind.DEAD, status.step + 1, evidence, tuple(sorted(culprits)))


def _hang(ranks: Sequence[Rank], limits: Limits) -> Fault | None:
    """Reports a hang if no running rank has made progress within the time-out."""
    running = {
        index: rank.status
        for index, rank in enumerate(ranks)
        if rank.status and rank.status.phase != "ended" and rank.exit_status is None
    }
    if not running:
        return None
    stalled = min(status.idle + ranks[index].silent for index, status in running.items())
    recent = [x.seconds for rank in ranks for x in rank.steps[-WINDOW:]]
    limit = max(limits.stall_seconds, _STALL_STEPS * median(recent or [0]))
    if stalled < limit:
        return None

    latest = max(status.step for status in running.values())
    in_steps = all(x.status and _is_in_steps(x.status, latest) for x in ranks)
    if silent := [index for index in running if ranks[index].silent > limits.stall_seconds / 2]:
        # A compiler can starve the heartbeat's thread, and a save its file system.
        in_doubt = not in_steps or len(silent) == len(running)
        quiet = max(ranks[index].silent for index in silent)
        if in_doubt and quiet < _LONG_SILENCE * limits.stall_seconds:
            return None
        return _lost_heartbeat(running, silent, quiet)
    # An exchange of local steps takes as long as its link needs, which no step's time tells.
    in_exchange = all(
        x.local_steps and (x.phase in _COMMUNICATING or not x.timed) for x in running.values()
    )
    at_a_known_pace = in_steps and recent and not in_exchange
    return _no_progress(running, stalled) if at_a_known_pace or stalled >= limits.patience else None


def _is_in_steps(status: Status, latest_step: int) -> bool:
    """Returns whether a rank is taking steps. A step that others finished since says so too."""
    is_outdated = status.step < latest_step and not status.local_steps
    return status.phase in _IN_A_STEP or is_outdated


def _lost_heartbeat(running: dict[int, Status], silent: list[int], seconds: float) -> Fault:
    """Reports ranks whose heartbeat has stopped.

    Their own last records are stale, so where they stopped is told by where the others wait.
    """
    others = {index: status for index, status in running.items() if index not in silent}
    # Others that wait at different marks were parted by a collective that is half done.
    parted = len({(x.step, x.marks) for x in others.values() if x.phase in _COMMUNICATING}) > 1
    inside = parted or any(status.exchanging for status in others.values())
    evidence = f"no heartbeat from {name_ranks(silent)} for {seconds:.0f} s"
    return Fault(
        Kind.HANG_INSIDE if inside else Kind.HANG_OUTSIDE,
        max(status.step for status in running.values()) + 1,
        f"{evidence}; {_positions(others)}" if others else evidence,
        tuple(silent) if others else (),
    )


def _no_progress(running: dict[int, Status], seconds: float) -> Fault:
    """Blames a hang with live heartbeats on the rank or link that is furthest behind."""
    outside = {index: x for index, x in running.items() if x.phase not in _COMMUNICATING}
    positions = {index: (x.step, x.marks) for index, x in (outside or running).items()}
    last = min(positions.values())
    behind = [index for index, position in positions.items() if position == last]
    culprits = tuple(behind) if len(behind) < len(running) else ()
    link = None
    if culprits and not outside:
        # A hop needs both of its ends. So a stuck rank holds up its two neighbours in the same
        # hop, and a dead link only the ranks that it joins.
        links = [(y, x) for x in behind for y in behind if running[x].upstream == y]
        if len(behind) == 2 and len(links) == 1:
            culprits, link = (), links[0]
        elif len(behind) == 3 and len(links) == 2:
            culprits = tuple(set(links[0]) & set(links[1]))
    evidence = f"no progress for {seconds:.0f} s, though heartbeats go on; {_positions(running)}"
    kind = Kind.HANG_OUTSIDE if outside else Kind.HANG_INSIDE
    return Fault(kind, last[0] + 1, evidence, culprits, link)


def _stragglers(window: np.ndarray, field: str, kind: Kind) -> list[Fault]:
    """Finds ranks that are consistently slower than the median in one `field` of Step.

    `window` is (rank, step, field).
    """
    seconds = window[..., Step._fields.index(field)]
    whole = window[..., 1:].sum(-1)
    # The lower median, which for a rank that is slower than it is the median of the others.
    usual = np.quantile(seconds, 0.5, axis=0, method="lower")
    slow = (seconds > _STRAGGLER * usual) & _is_significant(seconds - usual, whole)
    return [
        Fault(
            kind,
            int(window[0, -1, 0]),
            f"its {field} takes {_ms(seconds[rank])} a step, against the others' {_ms(usual)}",
            (int(rank),),
            slowdown=_slowdown(seconds[rank] - usual, whole[rank]),
        )
        for rank in np.flatnonzero(slow.sum(1) >= _AGREEING)
    ]


def _slow_link(table: np.ndarray, ranks: Sequence[Rank]) -> list[Fault]:
    """Finds a link whose transfers have slowed since the first steps.

    A slow link holds up every rank's transfers, and its receiver's for longest.
    """
    baseline = min(table.shape[1] - WINDOW, BASELINE)
    if baseline < WINDOW // 2:
        return []
    by_rank, computes = (table[..., Step._fields.index(x)] for x in ("transfer", "compute"))
    if (ranks[0].status or Status()).overlapped:  # then it holds the wait for the slowest rank too
        by_rank = np.maximum(by_rank - (computes.max(0) - computes), 0)
    # Not the longest, so that one rank that is slow to post its messages is not taken for a link.
    transfer, compute = np.median(by_rank, axis=0), computes.max(0)
    usual, now = np.median(transfer[:baseline]), transfer[-WINDOW:]
    # A CPU also does the transfers, so they slow down with its compute.
    busier = np.maximum(compute[-WINDOW:] / np.median(compute[:baseline]), 1)
    whole = table[:, -WINDOW:, 1:].sum(-1).mean(0)
    # A host with no core to spare is late for every message, so the small sums lose even more.
    sums = table[..., Step._fields.index("waiting")].min(0)
    late = np.median(sums[-WINDOW:]) - np.median(sums[:baseline])
    slow = (now > _SLOW_LINK * usual * busier) & (now - usual > late)
    if np.sum(slow & _is_significant(now - usual, whole)) < _AGREEING:
        return []
    receiver = int(np.median(by_rank[:, -WINDOW:] - now, axis=1).argmax())
    sender = (ranks[receiver].status or Status()).upstream
    return [
        Fault(
            Kind.SLOW_LINK,
            int(table[0, -1, 0]),
            f"transfers take {_ms(now)} a step, against {_ms(usual)} at first, and "
            f"rank {receiver}'s end last",
            link=None if sender is None else (sender, receiver),
            slowdown=_slowdown(now - usual, whole),
        )
    ]


def _is_significant(excess: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return excess > np.maximum(_LEAST_SHARE * whole, _LEAST_SECONDS)


def _slowdown(excess: np.ndarray, whole: np.ndarray) -> float:
    return round(float(np.median(whole / np.maximum(whole - excess, 1e-6))), 2)


def _ms(seconds: np.ndarray | np.floating) -> str:
    return f"{1e3 * np.median(seconds):,.1f} ms"


def name_ranks(indices: Sequence[int]) -> str:
    shown = ", ".join(map(str, indices[:8]))
    if len(indices) > 8:
        shown += f" and {len(indices) - 8} more"
    return f"ranks {shown}" if len(indices) > 1 else f"rank {shown}"


def _positions(statuses: dict[int, Status]) -> str:
    """Describes where the ranks are, grouping those at the same mark."""
    groups: dict[tuple[int, int, str], list[int]] = {}
    for index, x in statuses.items():
        groups.setdefault((x.step, x.marks, x.phase), []).append(index)
    parts = []
    for (step, marks, phase), indices in sorted(groups.items())[:4]:
        where = f", at mark {marks} of step {step + 1}" if marks > 0 else ""
        parts.append(f"{name_ranks(indices)}: {phase}{where}")
    return "; ".join(parts)
