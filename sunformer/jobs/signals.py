"""Pre-emption: SIGTERM to any process of a run makes all of them save, and end in time.

The main thread stops at a step or between two batches of a validation, where all processes agree
to. It cannot while it compiles, or waits for a peer that does, but then no step is unsaved. So a
second thread watches, and ends the processes if the main thread takes too long.
"""

import contextlib
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import jax

from sunformer.cleanup import clean_up_now
from sunformer.cluster.notices import NoticeBoard
from sunformer.cluster.ray_drain import is_draining
from sunformer.cluster.signals import handled_by
from sunformer.parallel import processes
from sunformer.parallel.schedulers import ray_train_context

PREEMPTED_STATUS = 128 + signal.SIGTERM
VALIDATION_SECONDS = 3.0  # that a validation may go on for, after a signal
PATIENCE_SECONDS = 10.0  # for the main thread, while there is nothing to save
_FAREWELL_SECONDS = 5.0  # for all processes to learn that they are ending
RAY_TRAIN_SECONDS = 600.0  # for Ray Train to end its workers, once a node is being drained
_POLL_SECONDS = 0.25
log = logging.getLogger("sunformer")


class Interrupted(KeyboardInterrupt):
    """A signal ended the run, and every step that it took is in a checkpoint.

    `step` is None if it came before this attempt's first step.
    """

    def __init__(self, signal_number: int, step: int | None, workdir: Path) -> None:
        super().__init__(signal_number, step, workdir)
        self.signal_number, self.step, self.workdir = signal_number, step, workdir

    def __str__(self) -> str:
        if self.step is None:
            return "stopped before taking a step, with nothing to save"
        return f"stopped and saved at step {self.step}"


class Preemption:
    """A run's signals. Only the main thread can catch one; a run in another hears of its peers'."""

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir
        self.step: int | None = None  # the last that this attempt has saved
        self._signals: list[int] = []
        self._asked_at = math.inf
        self._saved_since = 0.0  # infinite while there are steps to save
        self._lock = threading.Lock()  # for `_saved_since`; held for good once the process ends
        self._board: NoticeBoard | None = None
        self._may_raise = False  # in the signal's handler: only where no peer would be left waiting
        # Ray Train restarts workers that go down with a node, and fails the job if one ends itself.
        self._under_ray_train = ray_train_context() is not None

    def joined(self) -> None:
        """Starts to share SIGTERM with the other processes. Each calls it once it has met them."""
        if jax.process_count() > 1:
            self._board = NoticeBoard()
        else:
            self._may_raise = True
            self.check()

    def is_asked(self) -> bool:
        """Returns whether this process has had a signal, or has heard of one."""
        return bool(self._signals)

    def check(self, after: float = 0) -> None:
        """Raises `Interrupted` in all processes, if any had a signal `after` seconds ago or more.

        Every process must call this.
        """
        if processes.in_any(time.monotonic() >= self._asked_at + after):
            raise self.interruption()

    def interruption(self) -> Interrupted:
        """Returns the exception that ends the run. From now on, no signal raises another."""
        self._may_raise = False
        number = self._signals[0] if self._signals else signal.SIGTERM
        return Interrupted(number, self.step, self.workdir)

    @contextlib.contextmanager
    def unsaved(self) -> Iterator[None]:
        """Marks a block that takes steps and then saves them. Signals there are only noted.

        A second Ctrl-C acts at once.
        """

        def note(number: int) -> None:
            if number == signal.SIGINT and number in self._signals:
                raise KeyboardInterrupt
            self._on_signal(number)

        handlers = handled_by(note) if _is_main_thread() else contextlib.nullcontext()
        with self._marked(is_saved=False), handlers:
            yield

    def saved(self) -> contextlib.AbstractContextManager[None]:
        """Marks a part of an `unsaved` block during which a checkpoint has every step."""
        return self._marked(is_saved=True)

    @contextlib.contextmanager
    def watching(self) -> Iterator["Preemption"]:
        """Catches SIGTERM, and runs the watching thread, inside the block."""
        with contextlib.ExitStack() as stack:
            wakeups, alarm = map(stack.enter_context, socket.socketpair())
            if _is_main_thread():
                # Python's handlers wait for native code to return, but this is written at once.
                alarm.setblocking(False)
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(alarm.fileno()))
                earlier = signal.signal(signal.SIGTERM, lambda number, _: self._on_signal(number))
                stack.callback(signal.signal, signal.SIGTERM, earlier or signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # see cli/main.py
            thread = threading.Thread(
                target=self._watch, args=[wakeups], name="preemption", daemon=True
            )
            thread.start()
            stack.callback(thread.join, 2 * _FAREWELL_SECONDS)  # it may be asking a frozen rank 0
            stack.callback(alarm.shutdown, socket.SHUT_WR)
            try:
                yield self
            except Interrupted as interrupted:
                if self._under_ray_train:
                    log.warning("sunformer: %s; waiting for Ray Train to restart it", interrupted)
                    time.sleep(RAY_TRAIN_SECONDS)
                raise
            finally:
                self._may_raise = False

    @contextlib.contextmanager
    def _marked(self, is_saved: bool) -> Iterator[None]:
        self._mark(is_saved)
        try:
            yield
        finally:
            self._mark(not is_saved)

    def _mark(self, is_saved: bool) -> None:
        with self._lock:
            self._saved_since = time.monotonic() if is_saved else math.inf

    def _note(self, number: int) -> None:
        if number not in self._signals:
            self._signals.append(number)
        self._asked_at = min(self._asked_at, time.monotonic())

    def _on_signal(self, number: int) -> None:
        self._note(number)
        if self._may_raise and self._saved_since < math.inf:
            raise self.interruption()

    def _watch(self, wakeups: socket.socket) -> None:
        """Passes SIGTERM on to the peers, and ends the process if the main thread is too late."""
        wakeups.settimeout(_POLL_SECONDS)
        while True:
            with contextlib.suppress(TimeoutError):
                numbers = wakeups.recv(64)
                if not numbers:
                    return
                if signal.SIGTERM in numbers:
                    self._note(signal.SIGTERM)
            if is_draining():
                self._note(signal.SIGTERM)
            notices = self._exchange_notices()
            if self._under_ray_train:
                continue
            with self._lock:
                waited = time.monotonic() - max(self._asked_at, self._saved_since)
                is_late = signal.SIGTERM in self._signals and waited > PATIENCE_SECONDS
                if is_late or "ending" in notices:  # if one has nothing to save, then none has
                    self._end_process()

    def _exchange_notices(self) -> set[str]:
        if self._board is None:
            return set()
        try:
            notices = self._board.read()
            if "sigterm" in notices:
                self._note(signal.SIGTERM)
            elif signal.SIGTERM in self._signals:
                self._board.post("sigterm")
        except jax.errors.JaxRuntimeError:  # rank 0 has gone, which the main thread will report
            return set()
        return notices

    def _end_process(self) -> NoReturn:
        """Exits together with the peers, which would abort on losing their coordinator."""
        threading.Timer(_FAREWELL_SECONDS, os._exit, [PREEMPTED_STATUS]).start()
        try:
            log.warning("sunformer: %s", self.interruption())
            clean_up_now()
            if self._board:
                self._board.post("ending")
                jax.distributed.shutdown()  # a barrier
        finally:
            os._exit(PREEMPTED_STATUS)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
