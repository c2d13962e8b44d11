"""Each process's peak of memory while a job loads a hub model, saves, is killed, and resumes.

python -m experiments.schedulers.shards [--toy] [--folder=DIR]

The measure is the kernel's high-water mark of resident memory (VmHWM), for the whole process with
its interpreter and libraries, over the bytes of the weights and AdamW's moments. The target is 0.4.
"""

import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from absl import app, flags

from experiments.findings import Finding, table
from experiments.lab import run_parts
from experiments.processes import workers
from experiments.schedulers.shards_worker import write_model
from sunformer.cluster.launcher import Local
from sunformer.cluster.records import Attempt
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.perf.allocator import restart_with_huge_pages

PROCESSES, TARGET = 4, 0.4
_LLAMA = {"layers": 22, "width": 1024, "heads": 16, "kv_heads": 8, "vocab_size": 32000}
_TOY = {"layers": 1, "width": 32, "heads": 4, "kv_heads": 2, "vocab_size": 259}
_FSDP = {"mesh.data": PROCESSES, "mesh.fsdp": True}
_WITH_TENSOR = {"mesh.data": PROCESSES // 2, "mesh.tensor": 2, "mesh.fsdp": True}
_STATE_BYTES = 12  # a parameter: its float32 weight and two moments


def _job(
    folder: Path, mesh: JsonObject, saves: bool, kill: Callable[[], bool] = bool
) -> JsonObject:
    """Runs shards_worker.py in each process, until all end or `kill()`. Returns their report."""
    settings = {"model.pretrained": str(folder / "model"), "data.path": str(folder / "text.txt")}
    orders = json.dumps({"folder": str(folder), "settings": settings | mesh, "saves": saves})
    command = [sys.executable, "-m", "experiments.schedulers.shards_worker", orders]
    attempt = Attempt.begin(folder / "logs", time.time())
    with Local(PROCESSES).running(command, attempt) as job:
        while not kill() and (statuses := job.exit_statuses()) != [0] * PROCESSES:
            if failed := [rank for rank, status in enumerate(statuses) if status]:
                log = attempt.file(failed[0], "log")
                said = log.read_text()[-2000:] if log.exists() else ""
                raise UserError(f"rank {failed[0]} failed:\n{said}")
            time.sleep(0.002)
    return json.loads((folder / "report.json").read_text())


def measure(folder: Path, shape: Mapping[str, int]) -> Finding:
    with workers(1, None) as pool:  # so that this process stays small
        parameters = pool.submit(write_model, folder / "model", shape).result()
    (folder / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(999)))
    checkpoints = folder / "run/checkpoints"

    first = _job(folder, _FSDP, saves=True)
    second = _job(folder, _FSDP, True, lambda: any(checkpoints.glob("2.*/shards/*/manifest.*")))
    left = sorted(x.name for x in checkpoints.iterdir())
    third = _job(folder, _WITH_TENSOR, saves=False)

    state = _STATE_BYTES * parameters
    peaks = {
        "nothing: JAX has started": first["idle"],
        "loading the hub model": first["start"],
        "saving": first["save"],
        "resuming": second["start"],
        "resuming with mesh.tensor=2, after the kill": third["start"],
    }
    rows = [
        {"while": name, "highest peak, MB": f"{max(x) / 1e6:,.0f}"}
        | {"of the state": "not measured" if math.isnan(x[0]) else f"{max(x) / state:.3f}"}
        for name, x in peaks.items()
    ]
    outcome = {
        "killed_while_saving": left == ["1", "2.orbax-checkpoint-tmp"],
        "resumed_steps": [second["step"], third["step"]],
        "same_state": first["digest"] == second["digest"] == third["digest"],
        "met": max(map(max, peaks.values())) <= TARGET * state,
    }
    text = (
        f"{PROCESSES} processes with FSDP, and {parameters / 1e6:,.1f}M parameters: a state of "
        f"{state / 1e6:,.0f} MB. All were killed in the second save, which left {', '.join(left)}. "
        f"They resumed from step {third['step']}, with "
        f"{'the same' if outcome['same_state'] else 'ANOTHER'} state. "
        f"The target of {TARGET} is {'met' if outcome['met'] else 'missed'}."
    )
    return table("Sharded checkpoints", rows, outcome | {"state": state, "peaks": peaks}, text)


def main(_: list[str]) -> None:
    restart_with_huge_pages()  # as `sunformer launch` does, for its processes to inherit
    given = flags.FLAGS

    def memory() -> Finding:
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            return measure(Path(folder), _TOY if given.toy else _LLAMA)

    run_parts(["memory"], given.out, memory)


if __name__ == "__main__":
    flags.DEFINE_bool("toy", False, "a tiny model, whose figures mean nothing")
    flags.DEFINE_string("folder", None, "on a disk with 8 GB free; by default the temporary one")
    flags.DEFINE_string("out", "results/shards", "stem of the report's files")
    app.run(main)
