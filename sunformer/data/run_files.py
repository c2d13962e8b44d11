"""Tells what sunformer wrote from the user's data, where one folder holds both."""

import fnmatch
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

# What a run writes once, and then what the commands on it may write again.
RUN_FILES = (
    *(".lock", "checkpoints", "cluster", "profile", "events.out.tfevents.*", "metrics*.jsonl"),
    *("config.json", "policy.json", "summary.json", "sample.txt", "loss.png", "scales.png"),
    *("provenance.jsonl", ".lock.*"),
)
_OF_A_RUN = (*RUN_FILES, "report.html", "comparison.html")


def run_files(paths: Iterable[Path]) -> list[Path]:
    """Picks out the files of runs and of exported models."""

    @functools.cache
    def patterns(folder: Path) -> Sequence[str]:
        if (folder / "sunformer.json").is_file():
            return ["*.json", "*.safetensors", "*.jinja"]
        return _OF_A_RUN if holds_run(folder) else []

    def is_run_file(path: Path) -> bool:
        steps = (path, *path.parents[:-1])
        return any(fnmatch.fnmatchcase(x.name, glob) for x in steps for glob in patterns(x.parent))

    return list(filter(is_run_file, paths))


def holds_run(folder: Path) -> bool:
    """Returns whether a folder is a run's workdir.

    It takes several names, since other programs use each of them too. A copy of a run may lack its
    hidden lock.
    """
    if (folder / ".lock").exists():
        return (folder / "config.json").exists() or (folder / "cluster").is_dir()
    return all((folder / name).exists() for name in ("config.json", "metrics.jsonl", "checkpoints"))
