"""A small classifier of Banking77, trained with a teacher and without one."""

from pathlib import Path

import numpy as np

import sunformer
from experiments.findings import Finding, Row, gain, spread
from experiments.finetuning.whole import MINILM, whole_jobs
from experiments.workloads import Settings

LAYERS = 2  # of MiniLM's 6
EPOCHS = 10  # in the default three, neither student fits its training rows
RATES: Settings = {"optimizer.learning_rate": 5e-4, "optimizer.head_learning_rate": 1e-2}
MARGIN = 0.25  # points of accuracy, within which two students tie


def compare(data: Path, work: Path, seeds: int) -> Finding:
    """The teacher learns from all the training rows, and the students from a sample of them.

    Each run is scored once, at its end, on the test split. Finished runs in `work` are kept.
    """
    from third_party.hub_training import save_first_layers

    if not (start := work / "first_layers").exists():
        save_first_layers(MINILM, LAYERS, start)
    usual: Settings = {
        "data.path": str(data / "banking77/train.csv"),
        "data.validation_path": str(data / "banking77/test.csv"),
        "data.label_column": "category",
        "train.batch_size": 32,
        "train.eval_every": 0,
    }

    def accuracy(name: str, settings: Settings) -> float:
        summary = sunformer.train("finetune", work / name, overrides=usual | settings)
        assert summary
        return 100 * summary["val_accuracy"]

    found = {"teacher": [accuracy("teacher", {"model.pretrained": MINILM, "train.epochs": 2})]}
    sample = whole_jobs(data, work)["minilm"].data
    student: Settings = {"model.pretrained": str(start), "data.path": str(sample)}
    student |= RATES | {"precision.policy": "float32", "train.epochs": EPOCHS}
    kinds: dict[str, Settings] = {"alone": {}, "taught": {"train.teacher": str(work / "teacher")}}
    for seed in range(seeds):
        for kind, settings in kinds.items():
            result = accuracy(f"{kind}{seed}", student | settings | {"train.seed": seed})
            found.setdefault(f"student, {kind}", []).append(result)

    gains = np.subtract(found["student, taught"], found["student, alone"])
    claim = gain("A teacher helps the student", "points of accuracy, by seed", gains, 0, MARGIN)
    rows: list[Row] = [
        {
            "model": name,
            "accuracy, %": spread(x, ".1f"),
            "by seed": ", ".join(f"{y:.1f}" for y in x),
        }
        for name, x in found.items()
    ]
    return Finding("Distillation on Banking77", claims=[claim], parts={"": rows}, results=found)
