"""Writes a process's heartbeats and step times, on a thread that the steps do not wait for."""

import collections
import contextlib
import dataclasses
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import jax

from sunformer.cluster.records import Attempt, Status, Step
from sunformer.parallel import timestamps
from sunformer.parallel.timestamps import Phase, Timestamp

BEAT_SECONDS = 0.25
log = logging.getLogger("sunformer")


@dataclasses.dataclass
class _Device:
    step: int
    since: float
    phase: int = Phase.INPUT
    marks: int = 0
    spent: list[float] = dataclasses.field(default_factory=lambda: [0.0] * 4)  # by phase


class Timeline:
    """One process's progress, from its timestamps. A step's record is its slowest device's."""

    def __init__(self, step: int, devices: int, now: float) -> None:
        self.paused: dict[str, float] = collections.defaultdict(float)
        self._step = step
        self._device_count = devices
        self._phase, self._since = Phase.STARTING, now
        self._devices: dict[int, _Device] = {}
        self._finished: list[Step] = []

    def follow(self, stream: Iterable[Timestamp]) -> list[Step]:
        """Consumes timestamps, and returns the steps that they complete."""
        steps = []
        for seconds, phase, device in stream:
            if phase >= Phase.TRAINING:
                self._enter(Phase(phase), seconds)
            elif self._phase == Phase.TRAINING:
                steps.append(self._pass_mark(seconds, phase, device))
        return [step for step in steps if step]

    def position(self) -> dict[str, int | str | bool]:
        """Returns the Status fields that say where the slowest device is."""
        behind = _Device(self._step, self._since)
        if len(self._devices) == self._device_count:
            behind = min(self._devices.values(), key=lambda x: (x.step, x.marks))
        phase = Phase(behind.phase) if self._phase == Phase.TRAINING else self._phase
        return {
            "step": self._step,
            "marks": behind.marks,
            "phase": phase.name.lower(),
            "exchanging": phase == Phase.TRANSFER or behind.spent[Phase.TRANSFER] > 0,
        }

    def _enter(self, phase: Phase, seconds: float) -> None:
        if self._phase != Phase.TRAINING:
            self.paused[self._phase.name.lower()] += seconds - self._since
        self._phase, self._since = phase, seconds
        self._devices = {}

    def _pass_mark(self, seconds: float, phase: int, index: int) -> Step | None:
        """Advances a device by one timestamp. Returns the step once every device has ended it."""
        device = self._devices.setdefault(index, _Device(self._step, self._since))
        device.marks += 1
        if phase == Phase.HOP:
            return None
        device.spent[device.phase] += seconds - device.since
        device.phase, device.since = phase, seconds
        if phase != Phase.DONE:
            return None
        self._devices[index] = _Device(device.step + 1, seconds)
        self._finished.append(Step(device.step + 1, *(round(x, 6) for x in device.spent)))
        alike = [x for x in self._finished if x.step == self._step + 1]
        if len(alike) < self._device_count:
            return None
        self._step += 1
        self._finished = [x for x in self._finished if x.step > self._step]
        return max(alike, key=lambda x: x.compute)


@contextlib.contextmanager
def recording(attempt: Attempt, start: Status, devices: int) -> Iterator[None]:
    """Runs the heartbeat thread inside the block, from `start`, for so many local `devices`."""
    with timestamps.listening() as drain:
        ended = threading.Event()
        timeline = Timeline(start.step, devices, timestamps.clock())
        beats = _Heartbeat(attempt, start, timeline, drain)
        thread = threading.Thread(target=beats.run, args=[ended], name="recorder", daemon=True)
        thread.start()
        try:
            yield
            timestamps.note(Phase.ENDED)
        finally:
            ended.set()
            thread.join()


class _Heartbeat:
    """The loop that writes a process's status every BEAT_SECONDS, and obeys the `stop` file."""

    def __init__(
        self,
        attempt: Attempt,
        start: Status,
        timeline: Timeline,
        drain: Callable[[], list[Timestamp]],
    ) -> None:
        host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self.status = dataclasses.replace(start, host=host, pid=os.getpid())
        self.attempt, self.timeline, self.drain = attempt, timeline, drain
        self.rank, self.devices = jax.process_index(), jax.local_devices()
        self.idle = 0.0
        self.awaits_stop = self.rank == 0
        self.warned = False

    def run(self, ended: threading.Event) -> None:
        self.beat()
        while not ended.wait(BEAT_SECONDS):
            self.beat()
        self.beat()

    def beat(self) -> None:
        stream = self.drain()
        # Counted in beats, so that a job that was suspended as a whole has not been idle.
        self.idle = 0 if stream else self.idle + BEAT_SECONDS
        try:
            if steps := self.timeline.follow(stream):
                self.attempt.add_steps(self.rank, steps)
            self.attempt.write_status(self.rank, self._status())
            if self.awaits_stop and "stop" in self.attempt.names():
                self.awaits_stop = False
                os.kill(os.getpid(), signal.SIGTERM)
        except OSError as error:
            if not self.warned:
                log.warning("Could not write progress in %s: %s", self.attempt.folder, error)
            self.warned = True

    def _status(self) -> Status:
        unit = 1 if sys.platform == "darwin" else 1024
        return dataclasses.replace(
            self.status,
            **self.timeline.position(),  # type: ignore[arg-type]
            time=time.time(),
            idle=self.idle,
            paused=self.timeline.paused,
            host_bytes=unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            device_bytes=max(
                (x.memory_stats() or {}).get("peak_bytes_in_use", 0) for x in self.devices
            ),
        )
