"""Starts several processes on this machine, and ends them together."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO

from sunformer.errors import USER_ERROR_STATUS
from sunformer.parallel.processes import LAUNCH, LOOPBACK

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 10  # for the rest to exit, after one has exited in an orderly way
Process = subprocess.Popen[bytes]


def launch(command: Sequence[str], count: int) -> int:
    """Runs `count` copies of a command that calls `processes.start`, and returns an exit status.

    The first one's output is shown. Another's is shown if it is the one that fails.
    """
    with contextlib.ExitStack() as stack:
        logs = [None, *(stack.enter_context(tempfile.TemporaryFile()) for _ in range(1, count))]
        port, children = _free_port(), []
        for index, log in enumerate(logs):
            children.append(stack.enter_context(_child(command, index, count, port, log)))
        with _forwarding_signals(children):
            failed = _first_to_fail(children)
        if failed is None:
            return 0
        index, status = failed, children[failed].returncode
        if status in (USER_ERROR_STATUS, *(128 + number for number in _SIGNALS)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                if children[0].wait(_GRACE_SECONDS) == status:  # it has said why
                    return status
        for child in children:
            child.kill()
        if log := logs[index]:
            log.seek(0)
            sys.stderr.write(log.read().decode(errors="replace"))
        cause = (
            f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with status {status}"
        )
        culprit = f"process {index} (pid {children[index].pid})"
        print(f"\nsunformer: {culprit} {cause}, so the rest were ended", file=sys.stderr)
        return 128 - status if status < 0 else status


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def _child(
    command: Sequence[str], index: int, count: int, port: int, log: IO[bytes] | None
) -> Iterator[Process]:
    with _on_own_cores(index, count):
        child = subprocess.Popen(
            command,
            env=os.environ | {LAUNCH: f"{index},{count},{port}"},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that Ctrl-C reaches it once, through us
        )
    with child:
        try:
            yield child
        finally:
            child.kill()


@contextlib.contextmanager
def _on_own_cores(index: int, count: int) -> Iterator[None]:
    """A child inherits a share of the cores, and XLA sizes its thread pool by that."""
    if (
        not hasattr(os, "sched_getaffinity")
        or len(cores := sorted(os.sched_getaffinity(0))) < count
    ):
        yield
        return
    share = len(cores) // count
    os.sched_setaffinity(0, cores[index * share : (index + 1) * share])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def _forwarding_signals(children: Sequence[Process]) -> Iterator[None]:
    def forward(number: int, _: object) -> None:
        for child in children:
            child.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _first_to_fail(children: Sequence[Process]) -> int | None:
    """Waits until one fails or all succeed."""
    while True:
        statuses = [child.poll() for child in children]
        if failed := [index for index, status in enumerate(statuses) if status]:
            # The others fail soon after, by an error or JAX's abort. Any other signal came first.
            return min(
                failed, key=lambda i: (statuses[i] or 0) > 0 or statuses[i] == -signal.SIGABRT
            )
        if None not in statuses:
            return None
        time.sleep(0.01)
