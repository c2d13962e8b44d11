"""Speed and memory of fine-tuning. Each contender has a process of its own, and they take turns."""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import sunformer
from experiments.contender import Contender, Maker, Outcome, in_turns
from experiments.findings import Finding, Row, spread, table
from experiments.finetuning import jobs, tasks
from experiments.processes import workers
from experiments.workloads import Settings
from sunformer.config.files import load_config
from sunformer.jobs.calibration import calibrate_model
from sunformer.jobs.inputs import open_data
from sunformer.jobs.prepare import initial_state, prepare
from sunformer.ops import native
from sunformer.training.loop import Loop

DISTILBERT, SMOL = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M"
BATCH, RANK, RATE = 16, 8, 1e-3


def _ours(settings: Settings, steps: int, validates: bool) -> Contender:
    trainer = (job := prepare(load_config("finetune", settings))).trainer()
    loop = Loop(trainer, job.dataset, initial_state(job, trainer))

    def turn() -> float:
        list(loop.run_until(loop.step + steps))
        return steps * job.dataset.train.work.tokens

    return Contender(turn, (lambda: loop.validate()["loss"]) if validates else None)


def _calibrate(model: str, data: str, out: str) -> None:
    """As `sunformer calibrate --dtype=int8` does."""
    loaded = sunformer.load_model(model)
    calibrate_model(loaded, open_data(loaded, data, {}), "int8", batches=4).policy.save(out)


def _begin(settings: Settings, workdir: str) -> None:
    short = {"train.steps": 20, "train.eval_every": 0, "data.validation_path": None}
    sunformer.train(
        "finetune", workdir, overrides=settings | short | {"data.validation_fraction": 0.002}
    )


def _race(title: str, text: str, peer: Maker, ours: Mapping[str, Maker], rounds: int) -> Finding:
    """The peer runs with malloc as it comes and as we tune it, and its better figure counts."""
    found = in_turns({"theirs": peer, "theirs, malloc tuned": peer, **ours}, rounds, ["theirs"])
    theirs = list(found.values())[:2]
    fastest, least = max((x.rates for x in theirs), key=np.median), min(x.peak for x in theirs)

    def row(name: str, own: Outcome) -> Row:
        ratio = np.median(np.divide(own.rates, fastest))
        speed = {"tokens/s": spread(own.rates, ",.0f"), "speed": f"{ratio:.2f}×"}
        memory = {"peak, GB": f"{own.peak / 1e9:.2f}", "memory": f"{own.peak / least:.2f}×"}
        loss = {} if own.loss is None else {"validation loss": f"{own.loss:.4f}"}
        return {"contender": name, **speed, **memory, **loss}

    rows, results = [row(*x) for x in found.items()], {k: x._asdict() for k, x in found.items()}
    return table(f"{title}, on {native.instruction_set()}", rows, results, text)


def classifier(data: Path, rounds: int, steps: int = 8) -> Finding:
    from experiments.finetuning import peers

    job = jobs.banking(data)
    settings = tasks.settings_of(job, DISTILBERT) | {"train.batch_size": BATCH}
    (examples, _), classes = tasks.their_examples(job, DISTILBERT)
    peer = functools.partial(peers.classifier, DISTILBERT, examples, len(classes), BATCH, steps)
    with tempfile.TemporaryDirectory() as folder:
        with workers() as pool:  # calibration needs a head, and so a short run first
            pool.submit(_begin, settings, run := f"{folder}/run").result()
            pool.submit(
                _calibrate, run, str(job.files[0]), policy := f"{folder}/int8.json"
            ).result()
        kinds = {"float32": {}, "calibrated int8": {"precision.policy": policy}}
        ours = {k: functools.partial(_ours, settings | x, steps, False) for k, x in kinds.items()}
        text = (
            f"Banking77 in batches of {BATCH}, in turns of {steps} steps. Padding is not counted."
        )
        return _race("DistilBERT beside Transformers", text, peer, ours, rounds)


def adapters(steps: int, rounds: int = 4) -> Finding:
    from experiments.finetuning import peers

    each, corpus = max(steps // (rounds + 1), 1), "corpus:wikitext2-valid"
    settings: Settings = {"model.pretrained": SMOL, "model.lora_rank": RANK, "model.seq_len": 128}
    settings |= {"data.path": corpus, "data.validation_fraction": 0.015, "train.batch_size": 4}
    settings |= {"train.steps": (steps := each * (rounds + 1)), "optimizer.schedule": "linear"}
    settings |= {"optimizer.learning_rate": RATE}
    dataset = prepare(load_config("finetune", settings)).dataset
    train = [dataset.train.get_batch(0, step)[:3] for step in range(steps)]
    test = [batch[:3] for batch in dataset.validation.eval_batches(4)]
    peer = functools.partial(peers.adapters, SMOL, RANK, RATE, train, test, each)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as folder:
        with workers() as pool:
            pool.submit(_calibrate, SMOL, corpus, policy := f"{folder}/int8.json").result()
        kinds = {
            "float32": {},
            "float32, frozen in int8": {"precision.frozen": "int8"},
            "calibrated int8, frozen in bfloat16": {
                "precision.policy": policy,
                "precision.frozen": "bfloat16",
            },
        }
        ours = {k: functools.partial(_ours, settings | x, each, True) for k, x in kinds.items()}
        text = f"Rank {RANK} on every block's products. {steps} steps of 4 × 128 tokens of "
        text += "WikiText-2, the same for all."
        return _race("LoRA on SmolLM2-135M beside PEFT", text, peer, ours, rounds)
