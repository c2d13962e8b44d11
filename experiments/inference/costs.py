"""What int8 and 4 bits cost in loss, and what a start costs in time and memory."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import sunformer
from experiments.findings import Finding, Row, spread, table
from experiments.inference.races import weight_bytes
from experiments.processes import status_bytes
from sunformer.data.corpora import corpus_files
from sunformer.inference.decoding import cache_bytes
from sunformer.jobs.calibration import calibrate_model
from sunformer.jobs.inputs import open_data

_COMMAND = sys.executable, "-m", "sunformer"
_SLOTS = 128  # of the cache, for a short prompt and 64 tokens


def loss(names: Sequence[str], size: int | None) -> Finding:
    whole, rows = corpus_files("wikitext2-test")[0].read_text(encoding="utf-8"), list[Row]()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text.txt")).write_text(whole[:size], encoding="utf-8")
        for name in names:
            models = {x: sunformer.load_model(name, policy=x) for x in ("float32", "int8")}
            source = open_data(models["int8"], "corpus:wikitext2-valid", {})
            policy = calibrate_model(models["int8"], source, "int4", batches=4).policy
            models["calibrated int4"] = sunformer.load_model(name, policy=policy)
            scores = {k: sunformer.evaluate(x, text=path) for k, x in models.items()}
            rows += [
                {"model": name, "policy": k, "weights, MB": f"{weight_bytes(models[k]) / 1e6:.0f}"}
                | {"tokens": f"{x['tokens']:,}", "loss": f"{x['loss']:.4f}"}
                | {"over float32": f"{x['loss'] - scores['float32']['loss']:+.4f}"}
                for k, x in scores.items()
            ]
    return table("The loss on WikiText-2's test text", rows, rows)


def _as_installed() -> dict[str, str]:
    """An installed package has its bytecode, so a checkout may write its own."""
    return {name: x for name, x in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def _watched(*command: str) -> tuple[float, float]:
    """Seconds to its first output, and its peak memory in MB."""
    began, peaks = time.perf_counter(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=_as_installed()) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        while process.poll() is None:
            peaks.append(status_bytes("VmHWM", process.pid))
            time.sleep(0.005)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds, np.nanmax([0, *peaks]) / 1e6


def starting(names: Sequence[str], rounds: int) -> Finding:
    def measure(*command: str) -> np.ndarray:
        return np.transpose([_watched(*command) for _ in range(rounds + 1)][1:])

    def row(name: str, seconds: np.ndarray, *memory: str) -> Row:
        columns = "peak, MB", "less JAX's", "weights and cache", "ratio"
        cells: Row = dict(itertools.zip_longest(columns, memory, fillvalue=""))
        return {"command": f"`{name}`", "first output, s": spread(seconds, ".2f")} | cells

    seconds, floor = measure(sys.executable, "-uc", "import jax; print()")
    rows = [row("import jax", seconds, f"{np.median(floor):.0f}")]
    rows += [row(x, measure(*_COMMAND, *x.split())[0]) for x in ("generate --help", "train --help")]
    for name in names:
        flags = "generate", f"--model={name}", "--policy=int8"
        seconds, peaks = measure(*_COMMAND, *flags, "--prompt=The river")
        model, own = sunformer.load_model(name, policy="int8"), np.median(peaks - floor)
        held = (weight_bytes(model) + cache_bytes(model, _SLOTS)) / 1e6
        memory = (f"{x:.0f}" for x in (np.median(peaks), own, held))
        rows.append(row(" ".join(flags), seconds, *memory, f"{own / held:.2f}×"))
    return table("Starting, with warm caches", rows, rows)
