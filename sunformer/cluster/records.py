"""What a run's processes and their launcher tell each other, as files in the workdir.

cluster/events.jsonl      the launcher's log
cluster/N/started         when the Nth attempt at the run began
cluster/N/rankR.json      a process's `Status`, replaced with each heartbeat
cluster/N/rankR.jsonl     its `Step`s
cluster/N/links.json      the probe's matrices, and the order planned from them
cluster/N/stop            asks the processes to save and exit
"""

import contextlib
import dataclasses
import functools
import json
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from sunformer.errors import UserError
from sunformer.files import JsonObject, harmless, take_version, write_atomically

FORMAT_VERSION = 1
ATTEMPT = "SUNFORMER_ATTEMPT"  # the attempt's folder, from the launcher
Event = JsonObject
T = TypeVar("T")


class Step(NamedTuple):
    """Where one process's time went in one step, in seconds."""

    step: int
    input: float
    compute: float
    waiting: float
    transfer: float

    @property
    def seconds(self) -> float:
        return sum(self[1:])


@dataclasses.dataclass(frozen=True)
class Status:
    """A process's heartbeat: how far it has got, and its peak memory."""

    host: str = ""
    pid: int = 0
    time: float = 0  # of this heartbeat, by the host's own clock
    step: int = 0  # the last one finished
    marks: int = 0  # passed since then
    phase: str = "starting"
    exchanging: bool = False  # whether this step's gradients have begun to move
    idle: float = 0  # seconds since its last mark
    upstream: int | None = None  # the rank that sends to it, if the exchange is one plain ring
    timed: bool = True  # otherwise its steps' compute has their waiting and transfer in it
    overlapped: bool = False  # its transfer is only what the backward pass did not hide
    local_steps: bool = False  # so a wait for an exchange may take many steps' time
    paused: dict[str, float] = dataclasses.field(default_factory=dict)  # seconds outside steps
    host_bytes: int = 0  # peak memory
    device_bytes: int = 0  # 0 on a CPU


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One start of the run's processes, and its folder `cluster/N`."""

    folder: Path

    @classmethod
    def begin(cls, workdir: Path, started: float) -> "Attempt":
        """Creates the folder of the run's next attempt."""
        try:
            (workdir / "cluster").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot use {workdir} as the workdir: {error.strerror}") from None
        while True:
            number = max((x.number for x in attempts(workdir)), default=0) + 1
            folder = workdir / "cluster" / str(number)
            with contextlib.suppress(FileExistsError):  # another launcher was quicker
                folder.mkdir()
                write_atomically(folder / "started", f"{started}\n")
                return cls(folder)

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @property
    def links(self) -> Path:
        return self.folder / "links.json"

    def started(self) -> float | None:
        with contextlib.suppress(OSError, ValueError):
            return float((self.folder / "started").read_text())
        return None

    def file(self, rank: int, suffix: str) -> Path:
        return self.folder / f"rank{rank}.{suffix}"

    def names(self) -> set[str]:
        """Lists the folder's files, which also makes NFS forget which of them were missing."""
        return {path.name for path in self.folder.iterdir()}

    def statuses(self) -> dict[int, Status]:
        """Returns the last heartbeat of each rank that has written one."""
        statuses = {}
        for path in self.folder.glob("rank*.json"):
            with contextlib.suppress(OSError), unless_damaged(path):  # NFS may be replacing it
                status = Status(**read_versioned(path))
                statuses[int(path.stem.removeprefix("rank"))] = status
        return dict(sorted(statuses.items()))

    def write_status(self, rank: int, status: Status) -> None:
        write_versioned(self.file(rank, "json"), vars(status))

    def steps(self, rank: int, offset: int = 0) -> tuple[list[Step], int]:
        """Returns a rank's step records from a byte offset on, and the offset after them."""
        return _whole_lines(self.file(rank, "jsonl"), offset, lambda line: Step(**line))

    def add_steps(self, rank: int, steps: list[Step]) -> None:
        _append(self.file(rank, "jsonl"), [step._asdict() for step in steps])

    def log_event(self, event: str, **fields: object) -> None:
        entry = {"time": time.time(), "attempt": self.number, "event": event, **fields}
        _append(self.folder.parent / "events.jsonl", [{"format_version": FORMAT_VERSION} | entry])


def attempts(workdir: Path) -> list[Attempt]:
    folders = (path for path in (workdir / "cluster").glob("*") if path.name.isdecimal())
    return sorted(map(Attempt, folders), key=lambda attempt: attempt.number)


def read_events(workdir: Path) -> list[Event]:
    return _whole_lines(workdir / "cluster" / "events.jsonl", 0, _without_version)[0]


def write_versioned(path: Path, fields: JsonObject) -> None:
    write_atomically(path, json.dumps({"format_version": FORMAT_VERSION} | fields) + "\n")


def read_versioned(path: Path) -> JsonObject:
    return _without_version(json.loads(path.read_bytes()))


def _without_version(fields: JsonObject) -> JsonObject:
    take_version(fields, FORMAT_VERSION)
    return fields


@contextlib.contextmanager
def unless_damaged(path: Path) -> Iterator[None]:
    """Skips a record that a crash or a full disk has damaged, with a warning."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        _warn_once(path)


@functools.cache
def _warn_once(path: Path) -> None:
    logging.getLogger("sunformer").warning("Leaving out what is damaged in %s", harmless(str(path)))


def _append(path: Path, entries: list[JsonObject]) -> None:
    """Appends JSON lines and closes the file, which is when NFS lets other hosts see them."""
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(entry) + "\n" for entry in entries))


def _whole_lines(path: Path, offset: int, read: Callable[[JsonObject], T]) -> tuple[list[T], int]:
    """Parses a file's complete JSON lines from a byte offset, and returns the next offset too.

    A last line without its end is still being written, or was cut short by a kill.
    """
    try:
        with path.open("rb") as file:
            file.seek(offset)
            whole, end, _ = file.read().rpartition(b"\n")
    except FileNotFoundError:
        return [], offset
    entries = []
    for line in filter(bytes.strip, whole.split(b"\n")):
        with unless_damaged(path):
            entries.append(read(json.loads(line)))
    return entries, offset + len(whole) + len(end)
