"""Checks and opens the file that a command's `--out` names."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, TextIO

from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.sweep_file import SWEEP_FILE
from sunformer.checkpoints.workdir import refuse_overwriting, to_json_text
from sunformer.data.sources import Source
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject, PathName, path_text, replacing

Inputs = Mapping[str, Iterable[Path]]  # the files that a command reads, by the argument's name

_CONFIGS = ("config.json", "adapter_config.json")
_MODEL_FILES = (
    *_CONFIGS,
    "*.safetensors",
    "*.safetensors.index.json",
    "added_tokens.json",
    "chat_template.*",
    "generation_config.json",
    "merges.txt",
    "modules.json",
    "*sentence*.json",
    "preprocessor_config.json",
    "special_tokens_map.json",
    "sunformer.json",
    "tokenizer.*",
    "tokenizer_config.json",
    "vocab.*",
)
_DESCRIPTOR = re.compile(r"(?:/dev|/proc/\d+(?:/task/\d+)?)/fd/(\d+)")
_MOST_LINKS = 40  # as on Linux


def inputs_of(model: ModelSource, source: Source, policy: object = None) -> Inputs:
    """Lists the files that a job on a stored model reads."""
    folders = {path.parent for path in model.files}
    folders |= {Path(name).expanduser() for name in (model.name, model.base) if name}
    files = [path for folder in folders for name in _MODEL_FILES for path in folder.glob(name)]
    block = sys.modules.get((model.architecture.block or "").partition(":")[0])
    if code := getattr(block, "__file__", None):
        files.append(Path(code))
    return {
        "data": [] if source.table else [*source.files, *source.targets],
        "model": [*model.files, *files],
        "policy": [Path(policy).expanduser()] if isinstance(policy, str | os.PathLike) else [],
    }


def out_file(out: PathName, inputs: Inputs) -> Path:
    """Returns the path, unless it cannot be written, or is an input or part of a model or a run."""
    path = Path(path_text(out, "out")).expanduser()
    given = f"{argument('out')}={path}"
    target = Path(os.path.realpath(path))
    if path.is_dir() or not (path.exists() or target.parent.is_dir()) or target.is_symlink():
        raise UserError(f"{given} must be a file in a folder that exists")
    if path.is_file():
        for name, files in inputs.items():
            if any(file.exists() and path.samefile(file) for file in files):
                raise UserError(f"{given} would overwrite {argument(name)}; choose another file")
    refuse_overwriting(path)
    if target.name == SWEEP_FILE and target.exists():
        raise UserError(f"{given} lists the runs of a sweep; choose another file")
    for file in (path, target):
        is_in_a_model = any((file.parent / name).is_file() for name in _CONFIGS)
        if is_in_a_model and file.exists() and any(map(file.match, _MODEL_FILES)):
            raise UserError(f"{given} is part of the model in {file.parent}; choose another file")
    if _descriptor(path) is None and not os.access(
        path if path.exists() else target.parent, os.W_OK
    ):
        raise UserError(f"{given} is read-only; choose another file")
    return path


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[str]]:
    """Opens an output for text. A pipe, a device or /dev/stdout gets it as it comes.

    A file changes only once the text is whole. Links to it stay links, and it keeps its mode.
    """
    descriptor = _descriptor(path)
    target = path.resolve()
    if descriptor is not None:
        # Opening it again would truncate a file that the shell appends to.
        sys.stdout.flush()
        with _open(os.dup(descriptor)) as file:
            yield file
    elif path.exists() and not path.is_file():
        with _open(path) as file:
            yield file
    elif target.exists() and not _is_replaceable(target):
        with tempfile.TemporaryFile(
            "w+", encoding="utf-8", errors="backslashreplace", newline=""
        ) as whole:
            yield whole
            whole.seek(0)
            with _open(target) as file:
                shutil.copyfileobj(whole.buffer, file.buffer)  # type: ignore[type-var]
    else:
        with replacing(target) as file:
            yield file


def print_summary(summary: JsonObject, out: PathName) -> None:
    """Prints a command's result, to standard error if `out` has taken standard output."""
    is_taken = _descriptor(Path(out).expanduser()) == 1
    print(to_json_text(summary), file=sys.stderr if is_taken else sys.stdout)


def _open(file: Path | int) -> TextIO:
    return open(file, "w", encoding="utf-8", errors="backslashreplace")  # noqa: PTH123


def _is_replaceable(file: Path) -> bool:
    """Returns whether a rename can replace the file: not if it has hard links or is mounted."""
    is_mounted = file.stat().st_dev != file.parent.stat().st_dev
    return file.stat().st_nlink == 1 and not is_mounted and os.access(file.parent, os.W_OK)


def _descriptor(path: Path) -> int | None:
    """Returns the open file descriptor that the path leads to, such as 1 for /dev/stdout."""
    for _ in range(_MOST_LINKS):
        path = path.parent.resolve() / path.name
        found = _DESCRIPTOR.fullmatch(str(path))
        if found and path.parts[2] in ("fd", str(os.getpid())):
            return int(found[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None
