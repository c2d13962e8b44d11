"""Lets a run save before a signal ends it."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from sunformer.cluster.signals import handled_by


class Interrupted(Exception):
    """A signal ended the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"stopped and saved at step {step}")
        self.signal_number = signal_number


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
