"""A run's folder: its config, metrics, events and summary."""

import contextlib
import fcntl
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sunformer.errors import UserError
from sunformer.files import write_atomically
from sunformer.trees import by_name

Record = dict[str, Any]
_FILES = ("config.json", "metrics.jsonl", "summary.json", "policy.json", "sample.txt", "loss.png")


def to_json_text(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""

    def finite(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: finite(item) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return list(map(finite, x))
        return None if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(finite(value), indent=indent)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, to_json_text(value, indent=2) + "\n")


def is_run(workdir: Path) -> bool:
    return (workdir / ".lock").exists() or (workdir / "checkpoints").is_dir()


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Creates the folder, and holds it against other runs. The lock ends with the process."""
    if (taken := [x for x in _FILES if (workdir / x).exists()]) and not is_run(workdir):
        raise UserError(f"{workdir} is not a run, and has its own {taken[0]}; use a new folder")
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock = (workdir / ".lock").open("w")
    except OSError as error:
        raise UserError(f"cannot use {workdir} as the workdir: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is using {workdir}; choose another workdir") from None
        yield


def read_metrics(workdir: Path) -> list[Record]:
    """The logged records. A last line that a kill cut short is left out."""
    path = workdir / "metrics.jsonl"
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}); mend or remove it") from None


class MetricsLog:
    """Writes each record to metrics.jsonl and to TensorBoard.

    Records after `start` are dropped first: a resumed run takes those steps again.
    """

    def __init__(self, workdir: Path, start: int) -> None:
        # It takes seconds if PyTorch is installed, and only a run's first process needs it.
        from tensorboardX import SummaryWriter

        self._path = workdir / "metrics.jsonl"
        kept = [record for record in read_metrics(workdir) if record["step"] <= start]
        write_atomically(self._path, "".join(to_json_text(record) + "\n" for record in kept))
        self._events = SummaryWriter(str(workdir), purge_step=start + 1)

    def write(self, record: Record) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(to_json_text(record) + "\n")
        for name, value in by_name(record).items():
            if name != "step" and math.isfinite(value):
                self._events.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._events.close()
