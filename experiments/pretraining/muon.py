"""What Muon adds to a step, its loss beside optax's, and its state on each of 4 devices."""

import functools
import math

import jax
import numpy as np
import optax

from experiments import workloads
from experiments.findings import Finding, Row, raw, spread
from experiments.lab import Lab
from experiments.trials import Runs, each_seed, job_of, values
from experiments.workloads import Settings
from sunformer.config.fields import Config
from sunformer.ops.muon import is_hidden_matrix
from sunformer.training.groups import decay_mask
from sunformer.training.parts import CustomParts
from sunformer.training.trainer import Trainer, make_trainer
from sunformer.training.update_rules import learning_rate
from sunformer.trees import map_named

MUON: Settings = {"optimizer.name": "muon"}
SHAPES: dict[str, Settings] = {
    "`shakespeare_char`": {},
    "at 4,096 tokens a step": {"train.batch_size": 64},
    "and at width 384": {"train.batch_size": 64, "model.width": 384, "model.heads": 6},
}


def optax_muon(config: Config) -> optax.GradientTransformation:
    """Returns the same rule, from optax's parts."""
    settings = config.optimizer
    scaled = optax.stateless_with_tree_map(lambda x, _: 0.2 * math.sqrt(max(x.shape)) * x)
    axes = functools.partial(jax.tree.map, lambda _: optax.contrib.MuonDimensionNumbers())
    rules = {
        "muon": optax.chain(optax.contrib.scale_by_muon(weight_dimension_numbers=axes), scaled),
        "adam": optax.scale_by_adam(settings.beta1, settings.beta2),
    }

    def label(name: str, x: jax.Array) -> str:
        return "muon" if is_hidden_matrix(name, x.ndim) else "adam"

    return optax.chain(
        optax.partition(rules, lambda params: map_named(label, params)),
        optax.add_decayed_weights(settings.weight_decay, decay_mask),
        optax.scale_by_learning_rate(learning_rate(config)),
    )


def _trainers(settings: Settings) -> dict[str, Trainer]:
    config = workloads.timing_config(settings)
    return {
        "AdamW": make_trainer(config),
        "Muon": make_trainer(workloads.timing_config(settings, MUON)),
        "optax": make_trainer(config, parts=CustomParts(optimizer=optax_muon(config))),
    }


def step_seconds(settings: Settings, rounds: int) -> dict[str, list[float]]:
    return raw(workloads.time_steps(_trainers(settings), rounds, turn_seconds=0.4))


def losses(settings: Settings, from_optax: bool, seeds: int) -> Runs:
    job = job_of(settings | MUON)
    if from_optax:
        job = job._replace(parts=CustomParts(optimizer=optax_muon(job.config)))
    return each_seed(job, job.trainer(), seeds)


def state_shares(settings: Settings) -> dict[str, float]:
    """Returns the share of the optimizer's state that each of 4 devices holds."""

    def held(trainer: Trainer) -> float:
        leaves = jax.tree.leaves(trainer.state_shapes().optimizer)
        return sum(x.size * x.dtype.itemsize for x in leaves) / trainer.sharding.mesh.size

    whole, shared = _trainers(settings), _trainers(settings | {"mesh.data": 4})
    return {name: held(shared[name]) / held(whole[name]) for name in ("Muon", "optax")}


def run(lab: Lab) -> Finding:
    toy: Settings = {"model.layers": 1, "model.width": 16, "train.steps": 4}
    toy |= {"data.validation_tokens": 500}
    shapes = lab.pick({"toy": toy}, SHAPES, SHAPES)
    rounds = [lab.rounds if "model.width" in x else 3 * lab.rounds for x in shapes.values()]
    cases = [{"settings": x, "rounds": n} for x, n in zip(shapes.values(), rounds, strict=True)]
    steps: list[Row] = []
    for name, seconds in zip(shapes, lab.sweep(step_seconds, cases, timed=True), strict=True):
        added = {k: np.median(np.divide(seconds[k], seconds["AdamW"])) - 1 for k in seconds}
        steps.append(
            {"step": name, "with AdamW, ms": spread(np.multiply(seconds["AdamW"], 1e3), ".0f")}
            | {"Muon adds": f"{added['Muon']:.0%}", "optax's adds": f"{added['optax']:.0%}"}
        )

    short: Settings = {"train.steps": 150, "optimizer.learning_rate": 1e-2}
    settings = lab.pick(toy, short, short)
    cases = [{"settings": settings, "from_optax": x, "seeds": lab.seeds} for x in (False, True)]
    ours, theirs = (spread(values(runs)) for runs in lab.sweep(losses, cases))
    models = {"with 65 tokens": {}, "with GPT-2's 50,257": {"model.vocab_size": 50_257}}
    cases = [{"settings": lab.pick(toy, {}, {}) | x} for x in models.values()]
    shares = zip(models, lab.sweep(state_shares, cases, devices=4), strict=True)
    others: list[Row] = [{"measure": "loss after 150 steps", "Muon": ours, "optax's": theirs}]
    others += [
        {"measure": f"a device's share of the state, {name}"}
        | {"Muon": f"{x['Muon']:.3f}", "optax's": f"{x['optax']:.3f}"}
        for name, x in shares
    ]
    lab.close()
    parts = {"A step": steps, "Loss, and state on 4 devices": others}
    return Finding("Muon", parts=dict(parts), results=lab.measured)
