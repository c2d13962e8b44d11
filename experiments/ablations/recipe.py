"""The speedruns' recipe at 1M parameters: each part left out, and each other change added."""

from collections.abc import Mapping

import numpy as np
from flax import nnx

from experiments import speedrun
from experiments.findings import Finding, dots, gain, spread
from experiments.lab import Lab
from experiments.trials import Runs, by_tokens, each_seed, final_loss, values
from experiments.workloads import Settings
from sunformer.config.files import load_config
from sunformer.jobs.prepare import initial_state, prepare
from sunformer.training.loop import Loop
from sunformer.training.parts import CustomParts

# Fixed before the run. A change that Transformers could not load must save this much to be built.
WORTH_CODE = 0.02
RECIPE, PLAIN_MODULE, WARMUP = "the recipe", "the recipe, as a module", "momentum warm-up"
_ADAMW: Settings = {"optimizer.name": "adamw", "optimizer.warmup_steps": None}
VARIANTS: dict[str, Settings] = {
    "AdamW at 0.003": _ADAMW | {"optimizer.learning_rate": 3e-3},
    "AdamW at 0.01": _ADAMW | {"optimizer.learning_rate": 1e-2},
    "learned positions": {"model.positions": "learned"},
    "GELU": {"model.activation": "gelu"},
    "no QK norm": {"model.qk_norm": False},
    "random outputs": {"model.zero_init": False},
    "a tied head": {"model.tied_head": True},
    "no softcap": {"model.softcap": 0.0},
    "no norm of the embedding": {"model.embedding_norm": False},
    "gains in the norms": {"model.norm_gain": True},
    "RoPE's base at 100": {"model.rope_base": 100.0},
    "a window of 16": {"model.window": 16},
}


def trained(settings: Settings, change: str, seeds: int) -> Runs:
    """Trains with those settings, and with `change` if it is one that needs code."""
    config = load_config("shakespeare_fast", {"boost": "O1", "model.rope_base": None} | settings)
    job = prepare(config)
    if change == WARMUP:
        job = job._replace(parts=CustomParts(optimizer=speedrun.muon_with_momentum_warmup(config)))
    if change not in (PLAIN_MODULE, *speedrun.CHANGES):
        return each_seed(job, job.trainer(), seeds)
    runs = []
    for seed in range(seeds):  # a module brings its own first weights
        model = speedrun.SpeedrunModel(job.architecture, change, nnx.Rngs(seed))
        trainer = job._replace(parts=CustomParts(model=model)).trainer().with_seed(seed)
        runs.append(final_loss(Loop(trainer, job.dataset, initial_state(job, trainer))))
    return runs


def compare(lab: Lab, title: str, text: str, settings: Settings) -> Finding:
    """Runs the recipe and its variants on equal tokens, and compares them seed by seed."""
    variants: Mapping[str, Settings] = {RECIPE: {}} | VARIANTS | {WARMUP: {}}
    in_code = [PLAIN_MODULE, *speedrun.CHANGES]
    if lab.size == "toy":
        variants, in_code = {RECIPE: {}, WARMUP: {}}, in_code[:2]
    names = [*variants, *in_code]
    cases = [
        {"settings": settings | variants.get(name, {}), "change": name, "seeds": lab.seeds}
        for name in names
    ]
    runs = dict(zip(names, lab.sweep(trained, cases), strict=True))
    losses = {name: values(x) for name, x in runs.items()}

    finding = Finding(title, text)
    dots(finding.plot("Each variant")[0], "validation loss", losses)
    finding.parts["By tokens"] = by_tokens(runs)
    rows = []
    for name, loss in losses.items():
        saved = np.subtract(losses[PLAIN_MODULE if name in in_code else RECIPE], loss)
        claim = gain(f"{name} beats the recipe", "loss saved", saved, even=0, margin=0.005)
        verdict = {"held": "better", "failed": "worse"}.get(claim.verdict, claim.verdict)
        compared = {"loss saved": claim.result, "verdict": verdict}
        if name in (RECIPE, PLAIN_MODULE):
            compared = dict.fromkeys(compared, "")
        rows.append({"variant": name, "validation loss": spread(loss)} | compared)
        if name in (WARMUP, *speedrun.CHANGES):
            measure = f"loss saved beyond {WORTH_CODE}"
            finding.claims.append(
                gain(f"It pays to build: {name}", measure, saved - WORTH_CODE, 0, 0)
            )
    finding.parts["The same as a table"] = rows
    return finding


def run(lab: Lab) -> Finding:
    toy: Settings = {"model.layers": 2, "model.width": 16, "train.steps": 4}
    toy |= {"data.path": "corpus:stdlib", "data.validation_fraction": 1e-4}
    model: Settings = {"model.layers": 4, "model.width": 128, "model.heads": 4}
    model |= {"train.batch_size": 16}
    model |= {"optimizer.learning_rate": 1e-2, "data.validation_tokens": 32_768}
    settings = lab.pick(toy, model | {"train.steps": 60}, model | {"train.steps": 160})
    text = "Tiny Shakespeare by character, on equal tokens. Only AdamW has another rate."
    return compare(lab, "The speedruns' recipe at 0.8M parameters", text, settings)
