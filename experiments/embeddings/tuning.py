"""Tunes MiniLM for retrieval as whole jobs, from the command to the saved model."""

import csv
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from experiments.commands import TUNED_MALLOC, Timed, run_timed, train_flags
from experiments.embeddings.texts import MINILM, Pairs, banking, tatoeba
from experiments.findings import Finding, Row, spread, table
from sunformer.jobs.defaults import FINE_TUNING_RATE
from sunformer.ops import native

BATCH, HELD_OUT, HEAT_STEPS = 64, 1000, 8
OURS = "ours"


def _write(path: Path, pairs: Pairs) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("query", "positive"), *pairs])
    return path


def _ours(train: Path, validation: Path) -> Timed:
    settings = {"model.pretrained": MINILM, "data.path": train, "data.validation_path": validation}
    flags = train_flags(settings | {"train.epochs": 1, "train.batch_size": BATCH})
    with tempfile.TemporaryDirectory() as out:
        return run_timed(["sunformer", "train", *flags, f"--workdir={out}/run"])


def _theirs(kind: str, train: Path, validation: Path, dtype: str, steps: int = 0) -> Timed:
    with tempfile.TemporaryDirectory() as out:
        arguments = kind, MINILM, train, validation, out, BATCH, FINE_TUNING_RATE, dtype, steps
        offline = {"HF_HUB_OFFLINE": "1"}  # which spares it asking for newer files
        return run_timed(["third_party.sentence_jobs", *arguments], TUNED_MALLOC | offline)


def _their_best_dtype(train: Path, validation: Path) -> str:
    """Returns the peer's faster dtype, by a short heat where the processor has bfloat16."""
    if not native.is_paired(native.instruction_set(), "bfloat16"):
        return "float32"

    def seconds(dtype: str) -> float:
        return _theirs("loop", train, validation, dtype, HEAT_STEPS).printed["step_seconds"]

    return min(("float32", "bfloat16"), key=seconds)


def _row(name: str, runs: list[Timed], ours: list[Timed]) -> Row:
    ratios = [x.seconds / own.seconds for x, own in zip(runs, ours, strict=True)]
    return {
        "trainer": name,
        "seconds": spread([x.seconds for x in runs], ".0f"),
        "our speed": "" if runs is ours else f"{np.median(ratios):.2f}×",
        "recall@1": f"{100 * runs[0].printed['val_recall_at_1']:.1f}",
        "nDCG@10": f"{100 * runs[0].printed['val_ndcg_at_10']:.1f}",
        "peak, GB": f"{max(x.peak for x in runs) / 1e9:.2f}",
    }


def race(data: Path, count: int, peers: Sequence[str], dtype: str | None, rounds: int) -> Finding:
    """Times one epoch on `count` pairs of each data set, with the contenders in turns."""
    snapshot_download(MINILM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    sentences = tatoeba(data)
    jobs = {
        "Tatoeba": (sentences[HELD_OUT:][:count], sentences[:HELD_OUT]),
        "Banking77": (banking(data, "train")[:count], banking(data, "test")[:HELD_OUT]),
    }
    rows, results = list[Row](), {}
    for job, (train_pairs, held_out) in jobs.items():
        with tempfile.TemporaryDirectory() as folder:
            files = (
                _write(Path(folder, "a.csv"), train_pairs),
                _write(Path(folder, "b.csv"), held_out),
            )
            dtype = dtype or _their_best_dtype(*files)
            runs: dict[str, list[Timed]] = {name: [] for name in (OURS, *peers)}
            for name in [*runs] * rounds:
                runs[name].append(_ours(*files) if name == OURS else _theirs(name, *files, dtype))
                print(job, name, runs[name][-1], file=sys.stderr)
        policy = runs[OURS][0].printed["chosen"]["precision.policy"]
        for name, each in runs.items():
            label = f"ours, {policy}" if name == OURS else f"their {name}, {dtype}"
            rows.append({"data": job} | _row(label, each, runs[OURS]))
        results[job] = runs
    text = "Cold caches, with the weights downloaded. The peer has the tuned allocator."
    return table(f"An epoch on {count:,} pairs, on {native.instruction_set()}", rows, results, text)
