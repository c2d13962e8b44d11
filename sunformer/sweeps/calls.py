"""A function call for another process, and the files in which it and its outcome travel."""

import pickle
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from sunformer.errors import UserError
from sunformer.files import replacing


class Call(NamedTuple):
    function: Callable[[], object]  # which may be a notebook's
    log: Path  # what it prints is appended there
    devices: int = 1  # to simulate on a CPU


class Returned(NamedTuple):
    value: object


class Failed(NamedTuple):
    """The function raised, or its process is not to be started again."""

    message: str
    traceback: str = ""  # none for a user's mistake


class Lost(NamedTuple):
    """The process ended before the function did."""

    cause: str
    is_preempted: bool = False  # it was asked to, so the same call may well succeed


Outcome = Returned | Failed | Lost


class StoredCall(NamedTuple):
    """What a worker reads. It takes on the caller's folder and path before it unpickles more."""

    function: bytes
    log: Path
    devices: int
    working_folder: Path
    module_path: list[str]


def write_call(path: Path, call: Call) -> None:
    try:
        function = cloudpickle.dumps(call.function)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"a part that was given in Python cannot be sent to another process ({error}); open "
            "files and connections inside it"
        ) from None
    _write(path, StoredCall(function, call.log.absolute(), call.devices, Path.cwd(), sys.path))


def read_call(path: Path) -> StoredCall:
    return pickle.loads(path.read_bytes())


def write_outcome(call_path: Path, outcome: Returned | Failed) -> None:
    _write(_outcome_path(call_path), outcome)


def read_outcome(call_path: Path) -> Returned | Failed | None:
    try:
        return pickle.loads(_outcome_path(call_path).read_bytes())
    except FileNotFoundError:
        return None


def lost_with(status: int) -> Lost:
    """Describes a worker's exit status, which is negative for a signal."""
    if status in (-signal.SIGTERM, 128 + signal.SIGTERM):
        return Lost("it was pre-empted", is_preempted=True)
    if status == -signal.SIGKILL:
        return Lost("its process was killed, perhaps for want of memory")
    return Lost(f"its process ended with status {status}")


def _outcome_path(call_path: Path) -> Path:
    return call_path.with_suffix(".outcome")


def _write(path: Path, value: object) -> None:
    with replacing(path, binary=True, private=True) as file:
        pickle.dump(value, file)
