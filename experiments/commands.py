"""Times a whole command, from its start to its end, with cold caches."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sunformer.checkpoints.workdir import Record
from sunformer.errors import UserError

# What sunformer sets up for itself, for the peers.
TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Timed(NamedTuple):
    seconds: float
    peak: int  # bytes
    printed: Record


def run_timed(arguments: Sequence[object], environment: Mapping[str, str] | None = None) -> Timed:
    """Runs a module of Python that prints JSON, with empty caches but for the hub's downloads."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as log:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
        cold = {"XDG_CACHE_HOME": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        variables = {"HF_HOME": str(usual), **os.environ, **cold, **(environment or {})}
        command = [sys.executable, "-m", *map(str, arguments)]
        start = time.perf_counter()
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=log) as run:
            assert run.stdout
            printed = run.stdout.read()
            _, status, usage = os.wait4(run.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            raise UserError(f"{' '.join(command)} failed:\n{log.read().decode()[-2000:]}")
    return Timed(seconds, 1024 * usage.ru_maxrss, json.loads(printed))


def train_flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--config.{field}={value}" for field, value in settings.items()]
