"""A job for each task: its files as `sunformer.train` takes them, and read again for the peers."""

import csv
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.workloads import Settings
from sunformer.data.corpora import corpus_files

Examples = list[tuple[Any, Any]]  # a text, a pair or words; a label, a list of them or a number


class Job(NamedTuple):
    task: str
    metric: str
    files: tuple[Path, Path]  # for training and for validation; either may be a glob
    read: Callable[[Path], Examples]
    epochs: int
    columns: Settings
    batch: int = 32
    rate: float = 1e-3

    def examples(self, part: int) -> Examples:
        pattern = self.files[part]
        return [x for path in sorted(pattern.parent.glob(pattern.name)) for x in self.read(path)]


def _table(path: Path) -> Examples:
    with path.open(encoding="utf-8", newline="") as file:
        return [(x["text"], x["category"]) for x in csv.DictReader(file)]


def _intents(path: Path) -> Examples:
    return [(x["text"], x.get("intents", [])) for x in json.loads(path.read_bytes())]


def _sentences(path: Path) -> Examples:
    blocks = path.read_text(encoding="utf-8").replace("\n\t\n", "\n\n").strip().split("\n\n")
    tables = ([line.split("\t") for line in block.strip().split("\n")] for block in blocks)
    return [([x[0] for x in table], [x[1] for x in table]) for table in tables]


def _pairs(path: Path) -> Examples:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [((x["text"], x["second"]), x["label"]) for x in rows]


def _constructed(folder: Path, task: str) -> tuple[Path, Path]:
    """From Tatoeba: whether a German sentence is the translation of an English one, or what share
    of a sentence's words are still its own after some were swapped for another's."""
    english, german = (
        corpus_files(f"tatoeba-{x}")[0].read_text(encoding="utf-8").splitlines()
        for x in ("eng", "deu")
    )
    rng, rows = np.random.default_rng(0), []
    distinct = list(dict(zip(english, german, strict=True)).items())
    for own, other in rng.permutation(len(distinct))[:8000].reshape(-1, 2):
        (text, translation), stranger = distinct[own], distinct[other]
        if task == "classification":
            label = rng.choice(["translation", "other"])
            second = translation if label == "translation" else stranger[1]
        else:
            words = np.array(text.split())
            kept = rng.random(len(words)) < rng.random()
            others = rng.choice(stranger[0].split(), len(words))
            second, label = " ".join(np.where(kept, words, others)), kept.mean()
        rows.append(json.dumps({"text": text, "second": second, "label": label.item()}) + "\n")
    paths = folder / f"{task}.train.jsonl", folder / f"{task}.test.jsonl"
    for path, part in zip(paths, (rows[:3000], rows[3000:]), strict=True):
        path.write_text("".join(part), encoding="utf-8")
    return paths


def banking(data: Path) -> Job:
    files = data / "banking77/train.csv", data / "banking77/test.csv"
    return Job("classification", "accuracy", files, _table, 1, {"data.label_column": "category"})


def each_task(data: Path, scratch: Path) -> dict[str, Job]:
    folds = data / "nlupp-banking/fold1?.json", data / "nlupp-banking/fold[0-4].json"
    wnut = data / "wnut17/wnut17train.conll", data / "wnut17/emerging.dev.conll"
    second: Settings = {"data.pair_column": "second"}
    intents: Settings = {"data.label_column": "intents"}
    pairs, shares = (_constructed(scratch, x) for x in ("classification", "regression"))
    slower = _pairs, 2, second, 32, 2e-4
    return {
        "Banking77": banking(data),
        "WNUT 17": Job("token_classification", "entity_f1", wnut, _sentences, 2, {}),
        # With the others' rate and one epoch, most seeds of both sides stay at chance.
        "Tatoeba, constructed pairs": Job("classification", "matthews", pairs, *slower),
        "Tatoeba, constructed scores": Job("regression", "pearson", shares, *slower),
        # With the others' batch and rate, and half the epochs, it learns only that labels are rare.
        "NLU++": Job("multi_label", "micro_f1", folds, _intents, 24, intents, 16, 5e-4),
    }
