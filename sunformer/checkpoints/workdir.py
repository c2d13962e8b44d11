"""A run's folder: its config, metrics, events and summary."""

import contextlib
import json
import logging
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from sunformer.checkpoints.locks import locked
from sunformer.config.files import stored_settings
from sunformer.data.run_files import RUN_FILES, holds_run
from sunformer.errors import UserError
from sunformer.files import JsonObject, valid_text, write_atomically
from sunformer.trees import by_name

Record = JsonObject
# What a run would replace or delete. A launcher makes cluster/ before the run begins.
_FILES = [name for name in RUN_FILES if name not in (".lock", "cluster") and "*" not in name]
_FILES += ["metrics.jsonl"]
_NUMBERS = ("loss", "mean_loss", "val_loss", "seconds", "learning_rate", "grad_norm")
_RETAKEN = "metrics.retaken.jsonl"
log = logging.getLogger("sunformer")


def to_json_text(value: object, indent: int | None = None) -> str:
    """Serializes to strict JSON, in which a number that is not finite becomes null."""

    def finite(x: object) -> object:
        if isinstance(x, dict):
            return {key: finite(item) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return list(map(finite, x))
        return None if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(finite(value), indent=indent)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, to_json_text(value, indent=2) + "\n")


def is_run(workdir: Path) -> bool:
    """Whether sunformer trained there. Other programs write config.json and checkpoints/ too."""
    try:
        stored = json.loads((workdir / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError):  # it is missing or damaged
        has_checkpoint = any(workdir.glob("checkpoints/[0-9]*/info/metadata"))
        return has_checkpoint or (workdir / ".lock").exists()
    is_ours = isinstance(stored, dict) and {"format_version", "model"} <= stored.keys()
    return is_ours and any(
        (workdir / x).exists() for x in (".lock", "checkpoints", "metrics.jsonl")
    )


def has_begun(workdir: Path) -> bool:
    """Whether a run has written its settings there."""
    return (workdir / "config.json").exists()


def refuse_url(workdir: Path) -> None:
    """Refuses a URL such as gs://bucket, which a Path would take for a folder named `gs:`."""
    if url := re.match(r"([A-Za-z][A-Za-z0-9+.-]*):/", str(workdir)):
        raise UserError(
            f"the workdir must be a folder, and not a URL ({url[1]}://); "
            "mount the storage, or copy the run there afterwards"
        )


def refuse_overwriting(path: Path) -> None:
    """Refuses a command's output path if it would replace a file of any run."""
    resolved = path.resolve()
    for entry in (resolved, *resolved.parents) if resolved.exists() else ():
        in_a_run = holds_run(entry.parent) or (entry.parent / "metrics.jsonl").is_file()
        if in_a_run and any(map(entry.match, RUN_FILES)):
            raise UserError(f"{path} is part of the run in {entry.parent}; choose another file")


def refuse_others_files(workdir: Path) -> None:
    """Refuses a folder that is not a run, if a run would replace or delete something in it."""
    if is_run(workdir):
        return
    for name in _FILES:
        path = workdir / name
        if path.is_file() or any(path.glob("*")):
            raise UserError(f"{workdir} is not a run, and has its own {name}; use a new folder")


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Creates the folder, and holds it against other runs."""
    refuse_others_files(workdir)
    with locked(workdir):
        yield


def read_summary(workdir: Path) -> Record | None:
    """Reads summary.json. Returns None until the run has finished, or if the file is damaged."""
    return _read_object(workdir / "summary.json", "steps")


def read_settings(workdir: Path) -> Record:
    """Reads a run's config by dotted name. A field that is newer than the run has its default."""
    stored = _read_object(workdir / "config.json", "model")
    if not stored:
        return {}
    settings = stored_settings(stored)
    if settings["precision.policy"] == "policy.json":  # every run's copy has this name
        settings["precision.policy"] = _read_object(workdir / "policy.json", "format_version")
    return settings


def _read_object(path: Path, needed: str) -> Record | None:
    if not path.exists():
        return None
    with contextlib.suppress(ValueError):
        value = json.loads(path.read_bytes())
        if isinstance(value, dict) and needed in value:
            return value
    log.warning("Leaving out %s, which is damaged", path)
    return None


def read_metrics(workdir: Path) -> list[Record]:
    """Reads the records of metrics.jsonl. A last line that a kill cut short is left out."""
    path = workdir / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    records = []
    for number, line in enumerate(lines, start=1):
        if record := _record(line):
            records.append(record)
        elif line.strip() and number < len(lines):
            raise UserError(f"{path}, line {number}: not the record of a step; mend or remove it")
    return records


def _record(line: bytes) -> Record | None:
    with contextlib.suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict) and type(record.get("step")) is int:
            numbers = map(record.get, _NUMBERS)
            return record if all(isinstance(x, int | float | None) for x in numbers) else None
    return None


def _lines(records: list[Record]) -> str:
    return "".join(to_json_text(record) + "\n" for record in records)


@contextlib.contextmanager
def _without_pytorch() -> Iterator[None]:
    """Makes `import torch` fail, unless it is imported. tensorboardX spends seconds on trying."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]


class MetricsLog:
    """Writes each record to metrics.jsonl and to TensorBoard, which also gets the settings.

    Records after `start` move to another file first: a resumed run takes those steps again.
    So does that of `start` itself, if the run `relogs` it.
    """

    def __init__(self, workdir: Path, start: int, relogs: bool = False) -> None:
        with _without_pytorch():  # and only here, since only a run's first process needs it
            from tensorboardX import SummaryWriter, summary

        self._path = workdir / "metrics.jsonl"
        records = read_metrics(workdir)
        first = start + 1 if start and not relogs else start
        if retaken := [record for record in records if record["step"] >= first]:
            log.info("The records from step %d on move to %s", first, workdir / _RETAKEN)
            with (workdir / _RETAKEN).open("a", encoding="utf-8") as file:
                file.write(_lines(retaken))
        write_atomically(self._path, _lines([x for x in records if x["step"] < first]))
        self._events = SummaryWriter(str(workdir), purge_step=first)

        settings = read_settings(workdir)
        self._events.add_text("settings", f"```\n{to_json_text(settings, indent=2)}\n```", first)
        # `add_hparams` would start a run of its own, apart from the curves. With no description of
        # the experiment, TensorBoard makes columns of every run's settings and metrics.
        texts = {
            k: valid_text(str(x)) for k, x in settings.items() if not isinstance(x, int | float)
        }
        _, session, _ = summary.hparams(settings | texts, {})
        self._events.file_writer.add_summary(session, first)

    def write(self, record: Record) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_lines([record]))
        for name, value in by_name(record).items():
            if name != "step" and math.isfinite(value):
                self._events.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._events.close()
