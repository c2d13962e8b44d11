"""Precision on real checkpoints: Flan-T5 overflows in float16, and GPT-2 gets e4m3 gradients."""

import contextlib
import io
import json
import tempfile

import numpy as np

from experiments import claims
from experiments.ablations import precision
from experiments.findings import Finding, Row
from experiments.lab import Lab
from experiments.precision_trials import Trial
from experiments.trials import Runs, each_seed
from experiments.workloads import Settings
from sunformer.checkpoints.workdir import Record
from sunformer.cli import calibrate
from sunformer.config.files import load_config
from sunformer.jobs.prepare import prepare
from sunformer.training.efficiency import forward_flops
from sunformer.training.loop import Loop

_STEPS_IN_FLOAT16 = 12
_FLAN = {
    "model.pretrained": "google/flan-t5-small",
    "data.path": "corpus:tatoeba-eng",
    "data.target_path": "corpus:tatoeba-deu",
    "data.template": "translate English to German: {text}",
    "data.validation_fraction": 0.01,
    "optimizer.learning_rate": 2e-4,
}
_GPT2 = {
    "model.pretrained": "openai-community/gpt2",
    "model.seq_len": 128,
    "data.path": "corpus:wikitext2-valid",
    "data.validation_fraction": 0.008,
    "train.batch_size": 2,
    "optimizer.learning_rate": 1e-4,
}
_TOY: Settings = {"data.validation_fraction": 3e-4, "train.batch_size": 1, "train.steps": 2}


def fine_tune(settings: Settings, policy: str, scaling: str, seeds: int) -> Runs:
    if policy == "calibrated":
        return _calibrated(settings, seeds)
    changes = {"precision.policy": policy, "precision.loss_scale": scaling}
    job = prepare(load_config("finetune", settings | changes))
    trainer, steps, overflows = job.trainer(), job.config.train.steps, policy == "float16"

    # A layer's two backward products are float16 only if its gradient is too.
    flops, formats = (
        forward_flops(job.architecture, job.dataset.train.work),
        trainer.model_def.formats,
    )
    narrow = {k: x for k, x in flops.items() if formats[k].operand_dtype == "float16"}
    share = sum(x * (3 if formats[k].gradients == "float16" else 1) for k, x in narrow.items())

    def run(loop: Loop) -> Record:
        before = None if overflows else loop.validate()["loss"]
        end = min(_STEPS_IN_FLOAT16, steps - 1) if overflows else steps  # before the run gives up
        history = [metrics for _, metrics in loop.run_until(end)]
        causes = filter(None, (trainer.optimizer.scaling.explain(x["scaling"]) for x in history))
        return {
            "losses": np.nan_to_num([x["loss"] for x in history], nan=-1, posinf=-1).tolist(),
            "skipped": int(history[-1]["scaling"].skipped_steps),
            "cause": next(causes, "").partition(",")[0],
            "float16_share": share / (3 * sum(flops.values())),
            "before": before,
            "loss": None if overflows else loop.validate()["loss"],
        }

    return each_seed(job, trainer, seeds, run)


def _calibrated(settings: Settings, seeds: int) -> Runs:
    with tempfile.TemporaryDirectory() as folder:
        model, policy = settings["model.pretrained"], f"{folder}/policy.json"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            calibrate.run([f"--model={model}", "--data=corpus:wikitext2-valid", f"--out={policy}"])
        promoted = {"promoted": json.loads(output.getvalue())["reasons"]}
        return [run | promoted for run in fine_tune(settings, policy, "auto", seeds)]


def run(lab: Lab) -> Finding:
    finding = Finding(
        "Precision on real checkpoints",
        "google/flan-t5-small learns to translate Tatoeba's English into German. Its calibration "
        "sees only plain WikiText. GPT-2 learns WikiText-2, with e4m3 gradients in its blocks.",
    )
    _flan(lab, finding)
    trials = [Trial("gpt2", "float8_e4m3", x) for x in precision.SCALINGS[lab.size == "toy" :]]
    results = precision.measure(
        lab, trials, {"gpt2": _GPT2 | (_TOY if lab.size == "toy" else {"train.steps": 20})}
    )
    precision.publish(finding, "GPT-2 with e4m3 gradients", results)
    precision.against_global(finding, results, "gpt2", "on GPT-2")
    return finding


def _flan(lab: Lab, finding: Finding) -> None:
    settings = _FLAN | (_TOY if lab.size == "toy" else {"train.steps": 60})
    kinds = [("calibrated", "auto"), ("float32", "none")]
    kinds += [("float16", scaling) for scaling in precision.SCALINGS[lab.pick(2, 0, 0) :]]
    cases = [
        {"settings": settings, "policy": x, "scaling": y, "seeds": lab.seeds} for x, y in kinds
    ]
    calibrated, exact, *plain = results = lab.sweep(fine_tune, cases)

    (axes,) = finding.plot("Flan-T5's training loss, for the first seed")
    for name, runs, style in (("float32", exact, "-"), ("calibrated float16", calibrated, "x")):
        axes.plot(np.arange(len(runs[0]["losses"])) + 1, runs[0]["losses"], style, label=name)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()

    def row(run: Record) -> Row:
        found = {"seed": run["seed"], "FLOPs in float16": f"{run['float16_share']:.1%}"}
        found |= {
            "steps skipped": f"{run['skipped']} of {len(run['losses'])}",
            "cause": run["cause"],
        }
        if run["loss"] is None:
            return found
        gaps = np.divide(run["losses"], exact[run["seed"]]["losses"]) - 1
        found["validation loss"] = f"{run['before']:.4f} to {run['loss']:.4f}"
        return found | {"worst step against float32": f"{abs(gaps).max():.2%}"}

    finding.parts["Flan-T5 by policy"] = [
        {"policy": policy, "scaling": scaling} | row(run)
        for (policy, scaling), runs in zip(kinds, results, strict=True)
        for run in runs
    ]
    promoted = calibrated[0]["promoted"].items()
    finding.parts["What calibration promoted"] = [{"layer": k, "reason": x} for k, x in promoted]

    def skipped(runs: Runs) -> list[float]:
        return [x["skipped"] / len(x["losses"]) for x in runs]

    cured = np.min(list(map(skipped, plain)), axis=0) - skipped(calibrated)
    gaps = [a["loss"] / b["loss"] - 1 for a, b in zip(calibrated, exact, strict=True)]
    finding.claims += [claims.CURE.judge(cured), claims.TRACKING.judge(gaps)]
