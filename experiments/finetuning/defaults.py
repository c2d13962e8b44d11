"""What the default rates and formats learn, beside a rate of 5e-5 and beside float32."""

import tempfile
from pathlib import Path

import sunformer
from experiments.findings import Finding, spread, table
from experiments.finetuning import jobs, tasks, whole
from experiments.workloads import Settings


def _summary(settings: Settings) -> Settings:
    with tempfile.TemporaryDirectory() as folder:
        overrides = settings | {"train.eval_every": 0}
        return sunformer.train("finetune", Path(folder, "run"), overrides=overrides) or {}


def rates(data: Path, layers: int) -> Finding:
    """Trains on each task for one epoch in float32. The rules were chosen on Banking77 alone."""
    from third_party import hub_training

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        hub_training.save_first_layers(tasks.MODEL, layers, base := Path(folder, "base"))
        for name, job in jobs.each_task(data, Path(folder)).items():
            if name == "Banking77":
                continue
            files = {"data.path": str(job.files[0]), "data.validation_path": str(job.files[1])}
            settings = files | job.columns | {"task": job.task, "model.pretrained": str(base)}
            settings |= {"boost": "O1", "train.epochs": 3 if job.task == "multi_label" else 1}
            row: Settings = {"data": name, "metric": job.metric}
            for side, rate in (("default", None), ("5e-5", 5e-5)):
                summary = _summary(settings | {"optimizer.learning_rate": rate})
                row[side] = f"{summary[f'val_{job.metric}']:.3f}"
                row[f"loss, {side}"] = f"{summary['val_loss']:.4f}"
            rows.append(row)
    return table("The default rates", rows, rows, f"MiniLM's first {layers} layers, one seed.")


def formats(data: Path, seeds: int) -> Finding:
    """Trains MiniLM on a sample of Banking77 at each level, and validates on the test file."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        job = whole.whole_jobs(data, Path(folder))["minilm"]
        settings: Settings = {"model.pretrained": job.model, "data.path": str(job.data)}
        settings["data.validation_path"] = str(data / "banking77/test.csv")
        for level in ("O2", "O1"):
            runs = [_summary(settings | {"boost": level, "train.seed": n}) for n in range(seeds)]
            results[level] = {k: [x[f"val_{k}"] for x in runs] for k in ("loss", "accuracy")}
    rows = [{"level": k} | {name: spread(y) for name, y in x.items()} for k, x in results.items()]
    return table("The default formats", rows, results, f"{seeds} seeds.")
