"""Polls an attempt's heartbeats and step records as they are written, for the detector."""

import dataclasses
import time
from collections.abc import Sequence

from sunformer.cluster.detector import BASELINE, WINDOW, Rank
from sunformer.cluster.records import Attempt, Status, Step

_RECENT_STEPS = 40 * WINDOW  # so that ranks with heartbeats out of step share some steps
_LONGEST_GAP = 2  # seconds between looks; after a longer one, it is we who were held up


@dataclasses.dataclass
class _RankState:
    status: Status | None = None
    steps: list[Step] = dataclasses.field(default_factory=list)
    offset: int = 0
    silent: float = 0


class Watcher:
    def __init__(self, attempt: Attempt, count: int) -> None:
        self._attempt = attempt
        self._ranks = [_RankState() for _ in range(count)]
        self._exits: dict[int, tuple[int, float]] = {}
        self._last_look = time.monotonic()

    def note_exits(self, exit_statuses: Sequence[int | None]) -> None:
        """Records when each rank exits. Call it often: the order tells a cause from its effects."""
        now = time.monotonic()
        for index, status in enumerate(exit_statuses):
            if status is not None:
                self._exits.setdefault(index, (status, now))

    def look(self) -> list[Rank]:
        """Reads the new records, and returns what is now known of each rank."""
        now = time.monotonic()
        statuses = self._attempt.statuses()
        passed = min(now - self._last_look, _LONGEST_GAP)
        self._last_look = now
        ranks = []
        for index, state in enumerate(self._ranks):
            status = statuses.get(index, state.status)
            state.silent = state.silent + passed if status == state.status else 0
            if status != state.status:
                steps, state.offset = self._attempt.steps(index, state.offset)
                state.status = status
                state.steps = state.steps + steps
                del state.steps[BASELINE:-_RECENT_STEPS]
            code, since = self._exits.get(index, (None, now))
            ranks.append(Rank(status, state.steps, state.silent, code, now - since))
        return ranks
