"""Lets a run save before a signal ends it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from sunformer.cluster.signals import handled_by


class Interrupted(KeyboardInterrupt):
    """A signal ended the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int, step: int, workdir: Path) -> None:
        super().__init__(f"stopped and saved at step {step}")
        self.signal_number, self.workdir = signal_number, workdir


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM instead of dying of them. A second Ctrl-C acts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with handled_by(note):
        yield received
