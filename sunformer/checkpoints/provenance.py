"""Where a result came from: the commits, the versions and the machine.

These are shared along with results, so they hold no path, host name, remote or environment.
"""

import datetime
import importlib.metadata
import json
import logging
import platform
import subprocess
from pathlib import Path
from typing import TypedDict, cast

import jax

from sunformer.files import take_version, write_atomically
from sunformer.ops import cuda, native
from sunformer.perf.machine import core_count, processor_name

log = logging.getLogger("sunformer")

FORMAT_VERSION = 1
FILE = "provenance.jsonl"
_PACKAGES = ("sunformer", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_CHECKOUT = Path(__file__).parents[2]
_GIT_SECONDS = 10


class Commit(TypedDict):
    commit: str
    dirty: bool  # whether a tracked file differs from it


class Machine(TypedDict):
    system: str
    processor: str
    cores: int
    device: str
    kernels: str  # the instruction set of the native ones, "cuda", or "none"


class Provenance(TypedDict):
    commits: dict[str, Commit]  # of the "project" in the working folder, and of "sunformer"
    versions: dict[str, str]
    machine: Machine


class Start(Provenance):
    """The provenance of one attempt at a run, with its time and first step."""

    time: str
    step: int  # from which it went on


def provenance() -> Provenance:
    """Returns the commits, the package versions and the machine.

    It starts JAX's back end. A commit is left out where there is no git or no repository.
    """
    commits = {"project": _commit(Path())}
    if (_CHECKOUT / ".git").exists():  # an installed copy may lie deep in another repository
        commits["sunformer"] = _commit(_CHECKOUT)
    known = {name: commit for name, commit in commits.items() if commit}
    return {"commits": known, "versions": versions(), "machine": machine()}


def versions(*more: str) -> dict[str, str]:
    """Returns the versions of Python, of the packages that bear on a result, and of `more`."""
    last_first = list(importlib.metadata.distributions())[::-1]  # the first is what is imported
    installed = {x.name.lower().replace("_", "-"): x.version for x in last_first}
    of_gpus = sorted(name for name in installed if name.startswith(("jax-cuda", "nvidia-cudnn")))
    return {"python": platform.python_version()} | {
        name: installed.get(name, "not installed") for name in (*_PACKAGES, *of_gpus, *more)
    }


def machine() -> Machine:
    if gpu := cuda.gpu():
        kernels = "cuda" if gpu.has_kernels else "none"
    else:
        kernels = native.instruction_set() if native.library() else "none"
    on_cpu = jax.default_backend() == "cpu"
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": processor_name(),
        "cores": core_count(),
        "device": processor_name() if on_cpu else jax.local_devices()[0].device_kind,
        "kernels": kernels,
    }


def _commit(folder: Path) -> Commit | None:
    command = "git --no-optional-locks status --porcelain=v2 --branch --untracked-files=no"
    try:
        status = subprocess.run(
            command.split(), cwd=folder, capture_output=True, check=True, timeout=_GIT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    first, *rest = status.stdout.splitlines()  # headers start with #, and changed files do not
    commit = first.decode().removeprefix("# branch.oid ")
    if commit == "(initial)":
        return None
    return {"commit": commit, "dirty": not all(line.startswith(b"#") for line in rest)}


def record_start(workdir: Path, step: int) -> None:
    """Adds a line for this attempt, below those of the earlier ones."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    start = {"format_version": FORMAT_VERSION, "time": now, "step": step, **provenance()}
    write_atomically(workdir / FILE, "\n".join([*_lines(workdir), json.dumps(start), ""]))


def read_starts(workdir: Path) -> list[Start]:
    """Reads a run's attempts, oldest first. A run from before they were recorded has none."""
    starts: list[Start] = []
    for number, line in enumerate(_lines(workdir), start=1):
        try:
            start = json.loads(line)
            if isinstance(start, dict):
                take_version(start, FORMAT_VERSION)
            if not isinstance(start, dict) or start.keys() != Start.__required_keys__:
                raise ValueError("it is not the record of an attempt")
            starts.append(cast(Start, start))
        except ValueError as error:
            log.warning("Leaving out line %d of %s: %s", number, workdir / FILE, error)
    return starts


def _lines(workdir: Path) -> list[str]:
    path = workdir / FILE
    return path.read_text("utf-8", errors="replace").splitlines() if path.exists() else []
