"""A short run on few shards and on ten times as many: its time, and its peak of memory."""

import os
import tempfile
from pathlib import Path

import numpy as np

from experiments.commands import Timed, run_timed, train_flags
from experiments.findings import Finding, spread, table

VOCAB_SIZE = 4096
_SHARDS = 100  # of the larger corpus


def _write(folder: Path, tokens_each: int) -> list[Path]:
    """Writes shards of random tokens, in llm.c's format."""
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, tokens_each
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=tokens_each, dtype="<u2")
    paths = [folder / f"shard_{number:03}.bin" for number in range(_SHARDS)]
    for path in paths:
        with path.open("wb") as file:
            file.writelines([header.data, tokens.data])
            file.flush()
            os.fsync(file.fileno())
    return paths


def _run(paths: list[Path], pattern: Path) -> Timed:
    for path in paths:  # out of the page cache, so that each read goes to the disk
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    settings = {"data.path": pattern, "model.vocab_size": VOCAB_SIZE, "train.sample_tokens": 0}
    settings |= {"data.validation_tokens": 4096}
    with tempfile.TemporaryDirectory() as out:
        flags = "--config=tiny", *train_flags(settings), f"--workdir={out}/run"
        return run_timed(["sunformer", "train", *flags])


def run(folder: Path, gigabytes: float, rounds: int) -> Finding:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        paths = _write(Path(name), round(gigabytes * 1e9 / 2 / _SHARDS))
        patterns = {gigabytes / 10: "shard_00?.bin", gigabytes: "shard_*.bin"}
        turns = [[_run(paths, Path(name, x)) for x in patterns.values()] for _ in range(rounds)]
    runs = dict(zip(patterns, zip(*turns, strict=True), strict=True))
    rows = [
        {"GB of shards": f"{size:g}", "seconds": spread([x.seconds for x in each], ".1f")}
        | {"peak, MB": spread([x.peak / 1e6 for x in each], ".0f")}
        for size, each in runs.items()
    ]
    results = {f"{size:g}": [x[:2] for x in each] for size, each in runs.items()}
    return table("Shards", rows, results, "The preset `tiny`, whole, with a cold page cache.")
