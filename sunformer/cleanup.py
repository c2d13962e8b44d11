"""Removes unfinished files when a signal ends the process, which runs no `finally` clause."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

_FATAL = (signal.SIGTERM, signal.SIGHUP)
_pending: list[Callable[[], None]] = []


@contextlib.contextmanager
def cleaning_up(clean: Callable[[], None]) -> Iterator[None]:
    """Calls `clean` when the block ends, even if SIGTERM or SIGHUP kills the process inside it.

    A signal that the program handles or ignores is left to it. Only the main thread can catch one.
    """
    caught = []
    if threading.current_thread() is threading.main_thread():
        caught = [number for number in _FATAL if signal.getsignal(number) is signal.SIG_DFL]
    _pending.append(clean)
    try:
        for number in caught:
            signal.signal(number, _clean_and_die)
        yield
    finally:
        try:
            clean()
        finally:
            _pending.remove(clean)
            for number in caught:
                signal.signal(number, signal.SIG_DFL)


def clean_up_now() -> None:
    """Runs the pending clean-ups, for a process that is about to end without unwinding."""
    for clean in reversed(_pending.copy()):
        with contextlib.suppress(OSError):
            clean()


def _clean_and_die(number: int, frame: FrameType | None) -> NoReturn:
    """Runs the pending clean-ups, and lets the signal kill the process.

    It raises no exception, since an import or a finalizer could swallow that.
    """
    clean_up_now()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process survives its own signal
