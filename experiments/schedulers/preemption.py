"""A job of two processes and a sweep of eight runs, each pre-empted on a real Slurm and Ray.

python -m experiments.schedulers.preemption [--parts=slurm_job,slurm_sweep,ray_job,ray_sweep]

A run passes if each step's loss equals the unbroken run's bit for bit, and no step is taken twice.
"""

import contextlib
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from absl import app, flags

from experiments.cluster.networks import NO_RIGHTS, Switched, built
from experiments.findings import Finding, Row, table
from experiments.lab import run_parts
from experiments.schedulers.clusters import HEAD, Cluster, Ray, Slurm, wait_until
from sunformer.checkpoints.workdir import read_metrics
from sunformer.errors import UserError

PARTS = flags.DEFINE_list("parts", "slurm_job,slurm_sweep,ray_job,ray_sweep", "what to run")
STEPS = flags.DEFINE_integer("steps", 1500, "of each run: enough to be caught in the middle", 100)
UNBROKEN = flags.DEFINE_string("unbroken", None, "a folder that keeps the unbroken runs for later")
OUT = flags.DEFINE_string("out", "results/preemption", "the report, without its suffix")

SUNFORMER = sys.executable, "-m", "sunformer"
QUOTA = 2
_VARY = "--vary=optimizer.learning_rate=1e-3,2e-3,4e-3,8e-3", "--seeds=2"
# Every step is logged, so one that is taken twice shows. Only a signal and the end save.
_CONFIG: dict[str, dict[str, object]] = {
    "data": {"path": "corpus:stdlib", "validation_fraction": 0.002},
    "model": {"layers": 2, "width": 32, "heads": 2, "seq_len": 32, "dropout": 0.1},
    "train": {"batch_size": 8, "log_every": 1, "eval_every": 0, "sample_tokens": 0},
    "checkpoint": {"every": 0},
}


def _write_config(folder: Path, name: str, **groups: dict[str, object]) -> Path:
    settings = _CONFIG | groups | {"train": _CONFIG["train"] | {"steps": STEPS.value}}
    path = folder / f"{name}.json"
    path.write_text(json.dumps(settings))
    return path


@contextlib.contextmanager
def _started(kind: type[Slurm | Ray]) -> Iterator[Cluster]:
    if not kind.is_installed():
        raise UserError(f"this part needs {kind.name} to be installed")
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(built(Switched(3)))
        if not hosts:
            raise UserError(f"this part {NO_RIGHTS}")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "c")
        try:
            yield kind(hosts, folder, stack)
        except Exception:
            for log in folder.rglob("*.log"):
                if "session" not in str(log):
                    print(f"== {log.name}\n{log.read_text()[-3000:]}", file=sys.stderr)
            raise


def _is_under_way(workdir: Path) -> bool:
    """Returns whether a run has taken some steps, and has most of them left."""
    path = workdir / "metrics.jsonl"
    return path.exists() and 20 <= path.read_bytes().count(b"\n") < STEPS.value // 2


def _compare(workdir: Path, unbroken: Path) -> Row:
    losses, expected = (
        [(x["step"], x["loss"]) for x in read_metrics(y)] for y in (workdir, unbroken)
    )
    starts = (workdir / "provenance.jsonl").read_text().splitlines()
    retaken = workdir / "metrics.retaken.jsonl"
    resumed_at = [step for step in (json.loads(x)["step"] for x in starts) if step]
    return {
        "run": workdir.name,
        "resumed at": ", ".join(map(str, resumed_at)) or "-",
        "steps": len(losses),
        "equal losses": sum(a == b for a, b in zip(losses, expected, strict=False)),
        "steps taken twice": len(retaken.read_text().splitlines()) if retaken.exists() else 0,
    }


def job(kind: type[Slurm | Ray], scratch: Path) -> Finding:
    # A ring is named, since `auto` may sum in another order on other links.
    config = _write_config(scratch, "job", optimizer={"collective": "ring", "overlap": False})
    unbroken = scratch / "job"
    if not unbroken.exists():
        train = "train", f"--config={config}", f"--workdir={unbroken}"
        subprocess.run(
            [*SUNFORMER, "launch", "--processes=2", "--", *train], check=True, capture_output=True
        )
    with _started(kind) as cluster:
        workdir = cluster.folder / "job"
        cluster.start_job(config, workdir)
        wait_until(lambda: _is_under_way(workdir), "the job's first steps")
        cluster.preempt()
        wait_until((workdir / "summary.json").exists, "the job's end")
        processes = json.loads((workdir / "summary.json").read_text())["processes"]
        rows = [_compare(workdir, unbroken) | {"processes": processes}]
        return table(f"A pre-empted job on {kind.name} {cluster.version()}", rows, rows)


def sweep(kind: type[Slurm | Ray], scratch: Path) -> Finding:
    command = *SUNFORMER, "sweep", f"--config={_write_config(scratch, 'sweep')}", *_VARY
    unbroken = scratch / "sweep"
    subprocess.run([*command, f"--workdir={unbroken}"], check=True, capture_output=True)
    with _started(kind) as cluster:
        folder = cluster.folder / "sweep"
        flags = f"--workdir={folder}", f"--quota={QUOTA}", *cluster.sweep_flags
        driver = cluster.start(HEAD, "sweep", *command, *flags)
        most_at_once = 0

        def watch(until: Callable[[], bool]) -> bool:
            nonlocal most_at_once
            most_at_once = max(most_at_once, _count_running(folder))
            if driver.poll():
                raise RuntimeError(f"the sweep ended with status {driver.returncode}")
            return until()

        wait_until(
            lambda: watch(lambda: any(map(_is_under_way, folder.glob("*")))), "the first steps"
        )
        cluster.preempt()
        wait_until(lambda: watch(lambda: driver.poll() == 0), "the sweep's end", 1200)
        rows = [_compare(folder / x.name, x) for x in sorted(unbroken.glob("*seed=*"))]
        text = f"At most {most_at_once} runs held their workdirs at once, under a quota of {QUOTA}."
        results = {"runs": rows, "most_at_once": most_at_once}
        return table(f"A pre-empted sweep on {kind.name} {cluster.version()}", rows, results, text)


def _count_running(folder: Path) -> int:
    """Counts the runs whose workdirs are locked, by the kernel's list, which takes no lock."""
    locks = Path("/proc/locks").read_text()
    with contextlib.suppress(
        FileNotFoundError
    ):  # a run that is stopped as it starts removes its own
        return sum(f":{x.stat().st_ino} " in locks for x in folder.glob("*seed=*/.lock"))
    return 0


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = Path(UNBROKEN.value or scratch).absolute()
        unbroken.mkdir(exist_ok=True)
        parts = {
            f"{kind.name.lower()}_{part.__name__}": functools.partial(part, kind, unbroken)
            for kind in (Slurm, Ray)
            for part in (job, sweep)
        }
        run_parts(PARTS.value, OUT.value, **parts)


if __name__ == "__main__":
    app.run(main)
