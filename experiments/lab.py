"""The harness: sweeps that resume, and running experiments into a report."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from absl import logging
from tqdm import tqdm

from experiments.findings import Finding
from experiments.processes import pack
from experiments.report import Report, markdown
from sunformer.checkpoints.provenance import machine, provenance, versions
from sunformer.checkpoints.workdir import Record, write_json
from sunformer.errors import UserError
from sunformer.ops import native
from sunformer.sweeps.calls import Call, Failed
from sunformer.sweeps.executor import Executor, Resources
from sunformer.sweeps.opening import open_executor

ROOT = Path(__file__).parents[1]
HAS_TORCH = importlib.util.find_spec("torch") is not None
SIZES = ("toy", "quick", "full")
Case = Mapping[str, object]  # a function's arguments
_MOST_AT_ONCE = 4  # on this machine, since nothing tells the memory of a case
T = TypeVar("T")


class Lab:
    """Keeps measurements and a report in `folder`. `size` is toy, quick or full.

    `resources` are those of `sunformer.sweep`, such as `executor="slurm"`, for untimed cases.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        size: str = "quick",
        seeds: int | None = None,
        **resources: Any,
    ) -> None:
        if size not in SIZES:
            raise UserError(f"size must be one of {', '.join(SIZES)}; got {size!r}")
        if seeds is not None and seeds < 1:
            raise UserError(f"seeds must be at least 1, got {seeds}")
        self.folder, self.size = Path(folder).expanduser().absolute(), size
        self.seeds, self.rounds = seeds or self.pick(1, 2, 3), self.pick(2, 3, 9)
        self.report = Report(self.folder / "results.json", self.folder / "report")
        self.measured: list[Record] = []  # since the last `publish`
        self._resources = Resources(**resources)
        if self._resources.executor == "local" and not self._resources.quota:
            self._resources = dataclasses.replace(self._resources, quota=_MOST_AT_ONCE)
        self._executors: dict[bool, Executor] = {}  # by whether its cases are timed
        for name in ("kept", "logs"):
            (self.folder / name).mkdir(exist_ok=True)

    def __reduce__(self) -> tuple[object, ...]:  # a notebook's function may use its lab
        return Lab, (self.folder, self.size, self.seeds)

    def pick(self, toy: T, quick: T, full: T) -> T:
        return (toy, quick, full)[SIZES.index(self.size)]

    def sweep(
        self,
        function: Callable[..., T],
        cases: Sequence[Case],
        *,
        timed: bool = False,
        devices: int = 1,
    ) -> list[T]:
        """Runs `function(**case)` for each case, in other processes. Both must fit JSON.

        A result is kept, and serves again for the same case and code. Timed cases run one by one,
        and always on this machine.
        """
        packed, digest = pack(function)
        keys = (json.dumps([code_digest(), digest, devices, x]).encode() for x in cases)
        paths = [self.folder / "kept" / f"{hashlib.sha256(x).hexdigest()[:20]}.json" for x in keys]
        left = {path: case for path, case in zip(paths, cases, strict=True) if not _read(path)}
        log = self.folder / "logs" / f"{function.__name__.strip('<>')}.log"
        calls = [
            Call(functools.partial(_measure, k, packed, x), log, devices) for k, x in left.items()
        ]
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)  # a module that is then mended needs new processes
            outcomes = on_failure.enter_context(
                contextlib.closing(self._executor(timed).run(calls))
            )
            kept = len(cases) - len(left)
            for _, outcome in tqdm(
                outcomes, f"  {function.__name__}", len(cases), initial=kept, unit="case"
            ):
                if isinstance(outcome, Failed) and outcome.traceback:
                    raise RuntimeError(f"a case failed in its process:\n{outcome.traceback}")
                if isinstance(outcome, Failed):
                    raise UserError(outcome.message)
            on_failure.pop_all()
        self.measured += (found := list(map(_read, paths)))
        return [entry["result"] for entry in found]

    def _executor(self, timed: bool) -> Executor:
        if timed not in self._executors:
            resources = Resources(quota=1) if timed else self._resources
            self._executors[timed] = open_executor(resources, self.folder / "kept")
        return self._executors[timed]

    def publish(self, name: str, finding: Finding, *, thesis: bool = False) -> Path:
        """Adds `finding` to the report, with what was swept for it. Returns the report's page."""
        self.close()
        if finding.results is None:
            finding = dataclasses.replace(finding, results=self.measured)
        about = {"size": self.size, "seeds": self.seeds, "code": code_digest()[:12]}
        if self._resources.executor != "local":
            about["untimed cases"] = f"on {self._resources.executor}"
        self.report.add(name, finding, about | origin(), thesis)
        self.measured = []
        return self.report.page

    def close(self) -> None:
        """Ends the processes, and with them the memory that they hold."""
        while self._executors:
            self._executors.popitem()[1].close()


def _measure(path: Path, packed: bytes, case: Case) -> None:
    function = pickle.loads(packed)
    write_json(path, {"function": function.__qualname__, "case": case, "result": function(**case)})


def _read(path: Path) -> Record:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


@functools.cache
def code_digest() -> str:
    """Hashes all that can change a measurement: the code, presets, versions and machine.

    An ablation's own module counts only for its own measurements.
    """
    paths = sorted(
        x
        for folder in ("sunformer", "configs", "experiments")
        for x in (ROOT / folder).rglob("*")
        if x.suffix in (".py", ".h", ".cc", ".toml") and x.parent.name != "ablations"
    )
    setting = origin()["machine"]
    return hashlib.sha256(b"".join(x.read_bytes() for x in paths) + setting.encode()).hexdigest()


def origin() -> dict[str, str]:
    """Returns the commit and the machine, with its versions."""
    found = {**machine(), **versions(*["torch"] * HAS_TORCH)}
    ours = provenance()["commits"].get("sunformer")
    commit = ours["commit"][:12] + "-dirty" * ours["dirty"] if ours else "unknown"
    return {"commit": commit, "machine": ", ".join(f"{k} {x}" for k, x in found.items())}


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Ends with one line, and no traceback, on a user's mistake or on Ctrl-C."""
    logging.set_verbosity(logging.WARNING)
    try:
        yield
    except UserError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The report has what was finished.")


def require_kernels() -> None:
    """Exits if the native kernels were not built."""
    if not native.library():
        sys.exit(native.NOT_BUILT)


def in_turn(names: Sequence[str], known: Collection[str], flag: str) -> Iterator[str]:
    """Yields `names` and prints progress, after checking that all are among `known`."""
    if unknown := [x for x in names if x not in known]:
        raise UserError(f"there is no {unknown[0]!r}; use {flag} with some of {', '.join(known)}")
    start = time.monotonic()
    for number, name in enumerate(names, start=1):
        seconds = time.monotonic() - start
        print(f"[{number}/{len(names)}] {name}, after {seconds:.0f} s", file=sys.stderr)
        yield name


def run_parts(
    names: Sequence[str], out: str, *listed: Callable[[], Finding], **named: Callable[[], Finding]
) -> None:
    """Runs the named parts, prints them, and adds them to the report `out`.

    This is every benchmark's driver. A listed part goes by its function's name.
    """
    parts = {part.__name__: part for part in listed} | named
    flags = " ".join(x for x in sys.argv[1:] if not x.startswith(("--out=", "--parts=")))
    flags = re.sub(r"(?<==)/[^\s,]*", "FOLDER", flags)  # reports are published
    with as_command():
        report = Report(Path(out).with_suffix(".json"), Path(out))
        for name in in_turn(names, parts, "--parts"):
            section = report.add(name, parts[name](), origin() | {"flags": flags or "none"})
            print(markdown(section), end="", flush=True)
