"""Follows an attempt's records as they are written, for the detector."""

import dataclasses
import time
from collections.abc import Sequence

from sunformer.cluster.detector import BASELINE, WINDOW, Rank
from sunformer.cluster.records import Attempt, Status, Step

_KEPT = 40 * WINDOW  # so that ranks whose heartbeats are out of step still have steps in common
_LONGEST_GAP = 2  # seconds between looks; after a longer one, it is we who were held up


@dataclasses.dataclass
class _Followed:
    status: Status | None = None
    steps: list[Step] = dataclasses.field(default_factory=list)
    offset: int = 0
    silent: float = 0


class Watcher:
    def __init__(self, attempt: Attempt, count: int) -> None:
        self._attempt, self._ranks = attempt, [_Followed() for _ in range(count)]
        self._exits: dict[int, tuple[int, float]] = {}
        self._looked = time.monotonic()

    def note_exits(self, exit_statuses: Sequence[int | None]) -> None:
        """Call this often: the order of exits tells a cause from its effects."""
        now = time.monotonic()
        for index, status in enumerate(exit_statuses):
            if status is not None:
                self._exits.setdefault(index, (status, now))

    def look(self) -> list[Rank]:
        now, statuses = time.monotonic(), self._attempt.statuses()
        passed, self._looked = min(now - self._looked, _LONGEST_GAP), now
        ranks = []
        for index, known in enumerate(self._ranks):
            status = statuses.get(index, known.status)
            known.silent = known.silent + passed if status == known.status else 0
            if status != known.status:
                steps, known.offset = self._attempt.steps(index, known.offset)
                known.status, known.steps = status, known.steps + steps
                del known.steps[BASELINE:-_KEPT]
            code, since = self._exits.get(index, (None, now))
            ranks.append(Rank(status, known.steps, known.silent, code, now - since))
        return ranks
