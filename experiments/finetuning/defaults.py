"""What the default rates and formats learn, beside fixed settings and beside float32."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import sunformer
from experiments.findings import Finding, Row, spread, table
from experiments.finetuning import jobs, tasks, whole
from experiments.processes import workers
from experiments.workloads import Settings
from sunformer.data.corpora import corpus_files
from sunformer.perf.machine import core_count

TOLERANCE = 0.01  # of the loss, where the seeds' range is narrower
# What the preset `finetune` would give if nothing were chosen from the job.
FIXED: Settings = {"optimizer.learning_rate": 5e-5, "train.batch_size": 16, "boost": "O1"}


def _summary(settings: Settings) -> Settings:
    with tempfile.TemporaryDirectory() as folder:
        overrides = settings | {"train.eval_every": 0, "train.sample_tokens": 0}
        return sunformer.train(None, Path(folder, "run"), overrides=overrides) or {}


def _summaries(runs: Sequence[Settings]) -> list[Settings]:
    """Trains several runs at once. Nothing here is timed, and a busy machine changes no loss."""
    with workers(min(core_count(), 4)) as pool:
        return list(pool.map(_summary, runs))


def _translation(folder: Path) -> Settings:
    """Writes 600 of Tatoeba's pairs, and returns the settings for Flan-T5 to learn from them."""
    settings: Settings = {"model.pretrained": "google/flan-t5-small", "train.epochs": 1}
    for field, language in (("path", "eng"), ("target_path", "deu")):
        lines = corpus_files(f"tatoeba-{language}")[0].read_text(encoding="utf-8").splitlines()
        chosen = np.random.default_rng(0).permutation(len(lines))[:600]
        (path := folder / f"{language}.txt").write_text(
            "\n".join(lines[n] for n in chosen), "utf-8"
        )
        settings[f"data.{field}"] = str(path)
    return settings | {"data.template": "translate English to German: {text}"}


def _files(job: jobs.Job) -> Settings:
    files = {"data.path": str(job.files[0]), "data.validation_path": str(job.files[1])}
    return files | job.columns | {"task": job.task}


def rates(data: Path, layers: int) -> Finding:
    """Trains on each task with the defaults and with `FIXED`, on data that chose no rate."""
    from third_party import hub_training

    with tempfile.TemporaryDirectory() as folder:
        hub_training.save_first_layers(tasks.MODEL, layers, base := Path(folder, "base"))
        cases = {}
        for name, job in jobs.each_task(data, Path(folder)).items():
            own = {"model.pretrained": str(base), "train.epochs": 3 if name == "NLU++" else 1}
            cases[name] = job.metric, _files(job) | own
        del cases["Banking77"]
        cases["Tatoeba, translation"] = "perplexity", _translation(Path(folder))
        runs = [settings | x for _, settings in cases.values() for x in ({}, FIXED)]
        summaries = iter(_summaries(runs))
    rows = []
    for name, (metric, _) in cases.items():
        sides = {"default": next(summaries), "fixed": next(summaries)}
        row: Row = {"data": name, "metric": metric}
        row |= {side: f"{x[f'val_{metric}']:.3f}" for side, x in sides.items()}
        rows.append(row | {f"loss, {side}": f"{x['val_loss']:.4f}" for side, x in sides.items()})
    return table("The defaults", rows, rows, f"MiniLM's first {layers} layers, one seed.")


def formats(data: Path, names: Sequence[str], seeds: int) -> Finding:
    """Trains each job at the default level and at O1, which is float32."""
    with tempfile.TemporaryDirectory() as folder:
        cases = {name: x.settings for name, x in whole.whole_jobs(data, Path(folder)).items()}
        cases["minilm"] |= {"data.validation_path": str(data / "banking77/test.csv")}
        wnut = _files(jobs.each_task(data, Path(folder))["WNUT 17"])
        cases["wnut"] = wnut | {"model.pretrained": tasks.MODEL, "train.epochs": 1}
        cases |= {"flan": _translation(Path(folder)), "scratch": {}}
        grid = list(itertools.product(whole.among(names, cases), ("O2", "O1"), range(seeds)))
        runs = [cases[name] | {"boost": level, "train.seed": seed} for name, level, seed in grid]
        summaries = dict(zip(grid, _summaries(runs), strict=True))

    def row(name: str) -> Row:
        ours, wide = ([summaries[name, level, n] for n in range(seeds)] for level in ("O2", "O1"))
        losses, wanted = (np.array([x["val_loss"] for x in side]) for side in (ours, wide))
        gap = losses.mean() - wanted.mean()
        accuracies = [x["val_accuracy"] for x in ours if "val_accuracy" in x]
        return {
            "job": name,
            "default is": ours[0]["chosen"]["precision.policy"],
            "its loss": spread(losses, ".4f"),
            "O1's": spread(wanted, ".4f"),
            "gap": f"{gap:+.4f}",
            "within": "yes" if gap <= max(np.ptp(wanted), TOLERANCE) else "no",
            "its accuracy": spread(accuracies) if accuracies else "",
        }

    results = {" ".join(map(str, key)): x["val_loss"] for key, x in summaries.items()}
    return table("The default formats", list(map(row, names)), results, f"{seeds} seeds.")
