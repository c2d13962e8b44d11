"""Each task's metric beside Transformers', whose side reads, tokenizes and scores by itself.

A job is on a par if the two means are no further apart than the wider of the two seeds' ranges.
"""

import contextlib
import itertools
import math
from pathlib import Path

import numpy as np

from experiments.findings import Finding, spread, table
from experiments.finetuning import jobs
from experiments.finetuning.jobs import Job
from experiments.lab import Lab
from experiments.workloads import Settings
from sunformer.config.files import load_config
from sunformer.jobs.prepare import initial_state, prepare
from sunformer.training.loop import Loop

MODEL, LENGTH = "sentence-transformers/all-MiniLM-L6-v2", 128


def settings_of(job: Job, model: str) -> Settings:
    files = {"data.path": str(job.files[0]), "data.validation_path": str(job.files[1])}
    given = {"task": job.task, "model.pretrained": model, "model.seq_len": LENGTH}
    return files | given | job.columns | {"optimizer.schedule": "linear"}


def _ours(job: Job, model: str, seeds: int) -> list[float]:
    recipe = {
        "train.epochs": job.epochs,
        "train.batch_size": job.batch,
        "optimizer.learning_rate": job.rate,
    }
    prepared = prepare(load_config("finetune", settings_of(job, model) | recipe))
    trainer, found = prepared.trainer(), []
    for own in map(trainer.with_seed, range(seeds)):
        loop = Loop(own, prepared.dataset, initial_state(prepared, own))
        loop.run(())
        found.append(loop.validate()[job.metric])
    return found


def their_examples(job: Job, model: str) -> tuple[list[list[dict[str, object]]], list[str]]:
    """For training and for validation, and the classes."""
    from third_party import hub_training

    parts = job.examples(0), job.examples(1)
    classes = np.unique(np.hstack([label for part in parts for _, label in part if label])).tolist()

    def target(label: str | float | list[str]) -> object:
        if not isinstance(label, list):
            return label if job.task == "regression" else classes.index(label)
        if job.task == "multi_label":
            return [float(x in label) for x in classes]
        return list(map(classes.index, label))

    columns = (([x for x, _ in part], [target(x) for _, x in part]) for part in parts)
    encoded = [hub_training.encoded(model, *x, LENGTH) for x in columns]
    return encoded, ["score"] if job.task == "regression" else classes


def _theirs(job: Job, model: str, seeds: int) -> list[float]:
    from third_party import hub_training as theirs

    theirs.torch.set_num_threads(1)  # jobs run side by side, and its idle threads would spin
    (train, test), classes = their_examples(job, model)
    steps, found = math.ceil(job.epochs * len(train) / job.batch), []
    by_word = job.task == "token_classification"
    for seed in range(seeds):
        network = theirs.with_head(model, job.task, len(classes), seed)
        trainer = theirs.Trainer(network, theirs.Recipe(steps, job.rate))
        for examples in itertools.islice(theirs.epochs(train, job.batch, seed), steps):
            trainer.step(theirs.padded(examples, by_word))
        batches = [theirs.padded(x, by_word) for x in theirs.by_length(test, job.batch)]
        logits = [row for x in batches for row in trainer.outputs(x).logits.numpy()]
        truth = [row for x in batches for row in x["labels"].numpy()]
        found.append(_score(job.metric, logits, truth, np.array(classes)))
    return found


def _score(
    metric: str, logits: list[np.ndarray], truth: list[np.ndarray], names: np.ndarray
) -> float:
    from seqeval.metrics import f1_score as entity_f1
    from sklearn import metrics

    if metric == "entity_f1":
        guess = [names[x.argmax(1)[y >= 0]].tolist() for x, y in zip(logits, truth, strict=True)]
        return float(entity_f1([names[y[y >= 0]].tolist() for y in truth], guess))
    if metric == "pearson":
        return float(np.corrcoef(np.ravel(logits), truth)[0, 1])
    if metric == "micro_f1":
        return float(metrics.f1_score(np.array(truth), np.array(logits) > 0, average="micro"))
    score = metrics.accuracy_score if metric == "accuracy" else metrics.matthews_corrcoef
    return float(score(truth, np.argmax(logits, 1)))


def _run(data: str, scratch: str, name: str, side: str, model: str, seeds: int) -> list[float]:
    Path(own := f"{scratch}/{name} {side}").mkdir(exist_ok=True)
    job = jobs.each_task(Path(data), Path(own))[name]
    return (_ours if side == "sunformer" else _theirs)(job, model, seeds)


def compare(data: Path, scratch: Path, seeds: int, layers: int) -> Finding:
    from third_party import hub_training

    with contextlib.closing(Lab(scratch)) as lab:
        hub_training.save_first_layers(MODEL, layers, base := lab.folder / f"{layers} layers")
        each, sides = jobs.each_task(data, lab.folder), ("sunformer", "Transformers")
        shared = {"data": str(data), "scratch": str(lab.folder), "model": str(base), "seeds": seeds}
        cases = [shared | {"name": name, "side": side} for name in each for side in sides]
        scores = iter(lab.sweep(_run, cases))
    results = {name: {side: next(scores) for side in sides} for name in each}

    def row(name: str, ours: list[float], theirs: list[float]) -> dict[str, object]:
        job, gap = each[name], np.mean(ours) - np.mean(theirs)
        is_even = abs(gap) <= max(np.ptp(ours), np.ptp(theirs))
        if len(ours) < 2:  # no range to compare the gap with
            verdict = "untested"
        elif is_even:
            verdict = "on a par"
        else:
            verdict = "better" if gap > 0 else "worse"
        about = {"data": name, "task": job.task, "metric": job.metric}
        about["epochs, batch, rate"] = f"{job.epochs}, {job.batch}, {job.rate:g}"
        return about | {sides[0]: spread(ours), sides[1]: spread(theirs), "verdict": verdict}

    text = f"MiniLM's first {layers} layers, with {seeds} seeds."
    return table("The tasks", [row(k, *x.values()) for k, x in results.items()], results, text)
