"""Whole jobs with no setting, from the command to its end, beside Transformers and PEFT."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.findings import Finding, Row, spread, table
from sunformer.errors import UserError
from sunformer.ops import native

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What holds PyTorch's three libraries to the instruction set that SUNFORMER_ISA holds ours to.
_THEIR_LIMITS = {
    "avx2": ("avx2", "AVX2", "AVX2"),
    "avx512_vnni": ("avx512", "AVX512_CORE_VNNI", "AVX512_E1"),
}
_THEIR_VARIABLES = "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"
_TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class WholeJob(NamedTuple):
    kind: str  # as third_party.hub_jobs names it
    model: str
    data: Path
    epochs: int
    flags: tuple[str, ...] = ()


class Outcome(NamedTuple):
    seconds: float
    peak: int  # bytes
    val_loss: float


def whole_jobs(data: Path, folder: Path) -> dict[str, WholeJob]:
    """Writes a sample of Banking77, and chats that answer its questions in one fixed style."""
    everything = data / "banking77/train.csv"
    with everything.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    rows = [rows[n] for n in np.random.default_rng(0).permutation(len(rows))[:1500]]
    with (sample := folder / "sample.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])

    def chat(question: str, category: str) -> str:
        topic = category.replace("_", " ").lower()
        answer = f"Arr, matey! That be a matter of {topic}. Our crew will set it right, yo ho!"
        turns = {"role": "user", "content": question}, {"role": "assistant", "content": answer}
        return json.dumps({"messages": turns}) + "\n"

    (chats := folder / "chats.jsonl").write_text("".join(chat(*x) for x in rows[:60]), "utf-8")
    return {
        "minilm": WholeJob("classifier", MINILM, sample, 3),
        "distilbert": WholeJob("classifier", DISTILBERT, everything, 1, ("train.epochs=1",)),
        "lora": WholeJob("lora", SMOL, chats, 3, ("model.lora_rank=8",)),
    }


def _timed(arguments: Sequence[object], environment: dict[str, str]) -> Outcome:
    """Runs a module of Python that prints JSON, with an empty cache of ours."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as log:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
        variables = {"HF_HOME": str(usual), **os.environ, **environment, "XDG_CACHE_HOME": cache}
        command = [sys.executable, "-m", *map(str, arguments)]
        start = time.perf_counter()
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=log) as run:
            assert run.stdout
            printed = run.stdout.read()
            _, status, usage = os.wait4(run.pid, 0)
        if status:
            log.seek(0)
            raise UserError(f"{' '.join(command)} failed:\n{log.read().decode()[-2000:]}")
    seconds = time.perf_counter() - start
    return Outcome(seconds, 1024 * usage.ru_maxrss, json.loads(printed)["val_loss"])


def _ours(job: WholeJob) -> Outcome:
    settings = f"model.pretrained={job.model}", f"data.path={job.data}", *job.flags
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--config.{x}" for x in settings]
        return _timed(["sunformer", "train", *flags, f"--workdir={out}/run"], {})


def _theirs(job: WholeJob, dtype: str) -> Outcome:
    limits = _THEIR_LIMITS.get(native.instruction_set(), ())
    environment = _TUNED_MALLOC | dict(zip(_THEIR_VARIABLES, limits, strict=False))
    with tempfile.TemporaryDirectory() as out:
        arguments = job.kind, job.model, job.data, out, job.epochs, dtype
        return _timed(["third_party.hub_jobs", *arguments], environment)


def race(data: Path, names: Sequence[str], rounds: int) -> Finding:
    """Runs the named jobs in turns. Where the processor has bfloat16, the peer tries that too."""
    from huggingface_hub import snapshot_download

    isa = native.instruction_set()
    dtypes = ["float32", "bfloat16"] if native.is_paired(isa, "bfloat16") else ["float32"]
    rows: list[Row] = []
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        jobs = whole_jobs(data, Path(folder))
        if unknown := set(names) - jobs.keys():
            raise UserError(f"there is no job {unknown.pop()!r}; use some of {', '.join(jobs)}")
        for name in names:
            job = jobs[name]
            snapshot_download(job.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            turns = [[_ours(job), *(_theirs(job, x) for x in dtypes)] for _ in range(rounds)]
            ours, *theirs = np.transpose(turns, (1, 2, 0))  # by contender, field and round
            best = int(np.argmin([np.median(x[0]) for x in theirs]))
            rows.append(_row(name, ours, theirs[best], dtypes[best]))
            results[name] = dict(
                zip(["ours", *dtypes], (x.tolist() for x in (ours, *theirs)), strict=True)
            )
    text = "Cold caches, with the weights downloaded. The peer has the tuned allocator."
    return table(f"Whole jobs, on {isa}", rows, results, text)


def _row(name: str, ours: np.ndarray, theirs: np.ndarray, dtype: str) -> Row:
    return {
        "job": name,
        "ours, s": spread(ours[0], ".0f"),
        "theirs, s": spread(theirs[0], ".0f"),
        "in": dtype,
        "speed": f"{np.median(theirs[0] / ours[0]):.2f}×",
        "our peak, GB": f"{ours[1].max() / 1e9:.2f}",
        "their peak, GB": f"{theirs[1].max() / 1e9:.2f}",
    }
