"""Whole jobs with no setting, from the command to its end, beside Transformers and PEFT."""

import csv
import json
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import snapshot_download

from experiments.commands import TUNED_MALLOC, run_timed, train_flags
from experiments.findings import Finding, Row, spread, table
from experiments.workloads import Settings
from sunformer.checkpoints.workdir import read_settings
from sunformer.errors import UserError
from sunformer.ops import native

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class WholeJob(NamedTuple):
    kind: str  # as third_party.hub_jobs names it
    model: str
    data: Path
    epochs: int
    heat: float  # epochs that tell which of the peer's dtypes is faster
    extra: Settings

    @property
    def settings(self) -> Settings:
        """Returns all that our command is told."""
        return {"model.pretrained": self.model, "data.path": str(self.data)} | self.extra


class Outcome(NamedTuple):
    seconds: float
    peak: int  # bytes
    val_loss: float
    tokens_per_second: float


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
        "minilm": WholeJob("classifier", MINILM, sample, 3, 0.6, {}),
        "distilbert": WholeJob("classifier", DISTILBERT, everything, 1, 0.07, {"train.epochs": 1}),
        "lora": WholeJob("lora", SMOL, chats, 3, 0.7, {"model.lora_rank": 8}),
    }


def among(names: Sequence[str], jobs: Collection[str]) -> Sequence[str]:
    """Returns the names, unless one of them is no job's."""
    if unknown := set(names) - set(jobs):
        raise UserError(f"there is no job {unknown.pop()!r}; use some of {', '.join(jobs)}")
    return names


def _timed(arguments: Sequence[object], environment: dict[str, str]) -> Outcome:
    seconds, peak, printed = run_timed(arguments, environment)
    return Outcome(seconds, peak, printed["val_loss"], printed["tokens_per_second"])


def _ours(job: WholeJob) -> tuple[Outcome, int]:
    """Returns the outcome, and the batch size that the run chose."""
    with tempfile.TemporaryDirectory() as out:
        flags = train_flags(job.settings)
        outcome = _timed(["sunformer", "train", *flags, f"--workdir={out}/run"], {})
        return outcome, read_settings(Path(out, "run"))["train.batch_size"]


def _theirs(job: WholeJob, batch_size: int, dtype: str, epochs: float) -> Outcome:
    with tempfile.TemporaryDirectory() as out:
        arguments = job.kind, job.model, job.data, out, epochs, batch_size, dtype
        return _timed(["third_party.hub_jobs", *arguments], TUNED_MALLOC)


def _their_best_dtype(job: WholeJob, batch_size: int) -> str:
    """Returns the peer's faster dtype, by a short heat where the processor has bfloat16."""
    if not native.is_paired(native.instruction_set(), "bfloat16"):
        return "float32"
    dtypes = "float32", "bfloat16"
    return max(dtypes, key=lambda x: _theirs(job, batch_size, x, job.heat).tokens_per_second)


def _race(job: WholeJob, rounds: int) -> tuple[Row, dict[str, list[list[float]]]]:
    """Runs a job on each side in turns. Returns its row of the table, and the raw outcomes."""
    snapshot_download(job.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    turns, dtype = [], ""
    for _ in range(rounds):
        outcome, batch_size = _ours(job)
        dtype = dtype or _their_best_dtype(job, batch_size)
        turns.append([outcome, _theirs(job, batch_size, dtype, job.epochs)])
        print(job.model, dtype, *turns[-1], file=sys.stderr)
    ours, theirs = np.transpose(turns, (1, 2, 0))  # by field and round
    row: Row = {
        "ours, s": spread(ours[0], ".0f"),
        "theirs, s": spread(theirs[0], ".0f"),
        "in": dtype,
        "speed": f"{np.median(theirs[0] / ours[0]):.2f}×",
        "our peak, GB": f"{ours[1].max() / 1e9:.2f}",
        "their peak, GB": f"{theirs[1].max() / 1e9:.2f}",
    }
    return row, {"ours": ours.tolist(), "theirs": theirs.tolist()}


def race(data: Path, names: Sequence[str], rounds: int) -> Finding:
    """Times the named jobs. DistilBERT's, which takes many minutes, has one round."""
    rows, results = [], {}
    with tempfile.TemporaryDirectory() as folder:
        jobs = whole_jobs(data, Path(folder))
        for name in among(names, jobs):
            row, results[name] = _race(jobs[name], 1 if name == "distilbert" else rounds)
            rows.append({"job": name, **row})
    text = "Cold caches, with the weights downloaded. The peer has the tuned allocator."
    return table(f"Whole jobs, on {native.instruction_set()}", rows, results, text)
