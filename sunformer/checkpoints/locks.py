"""Keeps two runs out of one workdir: by `flock`, or by a lease where the file system has none."""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from sunformer.errors import UserError

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_HEARTBEAT_SECONDS = 1.0
_LEASE_SECONDS = 30.0  # without a heartbeat, after which its holder counts as dead
_RELEASED = "released"
log = logging.getLogger("sunformer")


class InUse(UserError):
    """Another process holds the folder."""


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """Creates the folder and holds it, or refuses if another run does."""
    path = workdir / ".lock"
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock = path.open("w")
    except OSError as error:
        raise UserError(f"cannot use {workdir} as the workdir: {error.strerror}") from None
    with lock, contextlib.ExitStack() as stack:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(workdir) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            stack.enter_context(_leased(workdir))
        # A run that fails at its start removes its folder, perhaps with the file just opened.
        if not (path.exists() and os.path.samestat(path.stat(), os.fstat(lock.fileno()))):
            raise _in_use(workdir)
        yield


def _in_use(workdir: Path) -> InUse:
    return InUse(f"another run is using {workdir}; choose another workdir")


@contextlib.contextmanager
def _leased(workdir: Path) -> Iterator[None]:
    """Holds the file `.lock.N` with the highest N, and writes a heartbeat into it.

    Each holder creates the next N exclusively, so only one of two can succeed a dead one.
    """
    numbers = [x.suffix[1:] for x in workdir.glob(".lock.*")]
    last = max((int(x) for x in numbers if x.isdecimal()), default=0)
    if last and _is_held(workdir / f".lock.{last}"):
        raise _in_use(workdir)
    path = workdir / f".lock.{last + 1}"
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise _in_use(workdir) from None

    done = threading.Event()

    def beat() -> None:
        for count in itertools.count():
            with contextlib.suppress(OSError):
                path.write_text(str(count))
            if done.wait(_HEARTBEAT_SECONDS):
                return

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        with contextlib.suppress(OSError):  # then the lease runs out
            path.write_text(_RELEASED)


def _is_held(lease: Path) -> bool:
    """Watches for a heartbeat, so that no host's clock is compared with another's."""
    first = lease.read_text()
    if first == _RELEASED:
        return False
    log.info("Waiting up to %d s to see if another run is using %s", _LEASE_SECONDS, lease.parent)
    deadline = time.monotonic() + _LEASE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_HEARTBEAT_SECONDS)
        now = lease.read_text()
        if now != first:
            return now != _RELEASED
    return False
