"""A run's folder: its config, metrics, events and summary."""

import contextlib
import errno
import fcntl
import json
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sunformer.data.own_files import RUN_FILES, holds_run
from sunformer.errors import UserError
from sunformer.files import write_atomically
from sunformer.trees import by_name

Record = dict[str, Any]
_FILES = ("config.json", "metrics.jsonl", "summary.json", "policy.json", "sample.txt", "loss.png")
_RETAKEN = "metrics.retaken.jsonl"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
log = logging.getLogger("sunformer")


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


def refuse_url(workdir: Path) -> None:
    """A Path takes gs://bucket for a folder named gs: with another in it."""
    if url := re.match(r"([A-Za-z][A-Za-z0-9+.-]*):/", str(workdir)):
        raise UserError(
            f"the workdir must be a folder, and not a URL ({url[1]}://); "
            "mount the storage, or copy the run there afterwards"
        )


def refuse_overwriting(path: Path) -> None:
    """For a command's output, which must not take the place of a file of any run."""
    own = path.resolve()
    for entry in (own, *own.parents) if own.exists() else ():
        in_a_run = holds_run(entry.parent) or (entry.parent / "metrics.jsonl").is_file()
        if in_a_run and any(map(entry.match, RUN_FILES)):
            raise UserError(f"{path} is part of the run in {entry.parent}; choose another file")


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
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            log.warning("The file system of %s has no locks; start no second run there", workdir)
        yield


def read_summary(workdir: Path) -> dict[str, Any] | None:
    """None until the run has finished, or if the file is damaged."""
    path = workdir / "summary.json"
    if not path.exists():
        return None
    with contextlib.suppress(ValueError):
        if isinstance(summary := json.loads(path.read_bytes()), dict) and "steps" in summary:
            return summary
    log.warning("Leaving out %s, which is damaged", path)
    return None


def read_metrics(workdir: Path) -> list[Record]:
    """The logged records. A last line that a kill cut short is left out."""
    path = workdir / "metrics.jsonl"
    lines, records = path.read_bytes().split(b"\n") if path.exists() else [], []
    for number, line in enumerate(lines, start=1):
        if record := _record(line):
            records.append(record)
        elif line.strip() and number < len(lines):
            raise UserError(f"{path}, line {number}: not the record of a step; mend or remove it")
    return records


def _record(line: bytes) -> Record | None:
    with contextlib.suppress(ValueError):
        if isinstance(record := json.loads(line), dict) and type(record.get("step")) is int:
            losses = record.get("loss"), record.get("val_loss")
            return record if all(isinstance(x, int | float | None) for x in losses) else None
    return None


def _lines(records: list[Record]) -> str:
    return "".join(to_json_text(record) + "\n" for record in records)


class MetricsLog:
    """Writes each record to metrics.jsonl and to TensorBoard.

    Records after `start` move to another file first: a resumed run takes those steps again.
    """

    def __init__(self, workdir: Path, start: int) -> None:
        # It takes seconds if PyTorch is installed, and only a run's first process needs it.
        from tensorboardX import SummaryWriter

        self._path = workdir / "metrics.jsonl"
        records = read_metrics(workdir)
        if retaken := [record for record in records if record["step"] > start]:
            log.info("The records after step %d move to %s", start, workdir / _RETAKEN)
            with (workdir / _RETAKEN).open("a", encoding="utf-8") as file:
                file.write(_lines(retaken))
        write_atomically(self._path, _lines([x for x in records if x["step"] <= start]))
        self._events = SummaryWriter(str(workdir), purge_step=start + 1)

    def write(self, record: Record) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_lines([record]))
        for name, value in by_name(record).items():
            if name != "step" and math.isfinite(value):
                self._events.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._events.close()
