"""The policies and scaling rules of the precision ablation, and one trial of them."""

import dataclasses
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from experiments.trials import Runs, each_seed, job_of, loss_curve
from experiments.workloads import Settings, Weights
from sunformer import Format, HeadroomRule, Policy, ScaleStatistics, ScalingRule
from sunformer.checkpoints.workdir import Record
from sunformer.config.files import updated
from sunformer.ops.quantized import Weight
from sunformer.precision.observers import Observer
from sunformer.training import snapshot
from sunformer.training.loop import Loop
from sunformer.training.parts import CustomParts
from sunformer.training.trainer import Trainer

SETTLING_STEPS = 100
LAYER_TYPES = {
    "embeddings": "*embedding",
    "norms": "*norm",
    "attention projections": "blocks/*/attention/[qo]*",
    "attention core": "blocks/*/attention/core",
    "feed-forward": "blocks/*/mlp",
    "residual stream": "*residual",
    "head and logits": "head",
}


class Backoff:
    """The classic rule: halves on an overflow, and doubles after 20 clean steps."""

    def init(self, log2_scales: jax.Array) -> jax.Array:
        return jnp.zeros_like(log2_scales)

    def update(
        self, log2_scales: jax.Array, statistics: ScaleStatistics, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        clean_steps = jnp.where(statistics.overflowed, 0, state + 1)
        grow = clean_steps == 20
        return log2_scales - statistics.overflowed + grow, jnp.where(grow, 0, clean_steps)


RULES: dict[str, ScalingRule] = {
    "default": HeadroomRule(),
    "margin 1": HeadroomRule(margin=1),
    "backoff": Backoff(),
}


@dataclasses.dataclass(frozen=True)
class OtherUnits(Format):
    """A layer that works in units `factor` times smaller, so its gradient is that much less."""

    factor: float = 1

    def output(
        self, y: jax.Array, scale: Observer | None = None, *, source: jax.Array | None = None
    ) -> jax.Array:
        return super().output(y * self.factor, scale, source=source) / self.factor

    def linear(
        self,
        x: jax.Array,
        kernel: Weight,
        bias: jax.Array | None = None,
        scale: Observer | None = None,
        **options: Any,
    ) -> jax.Array:
        bias = None if bias is None else bias * self.factor
        return super().linear(x * self.factor, kernel, bias, scale, **options) / self.factor


class Uneven(Policy):
    """Constructed: each block's gradients are 2^4 smaller than the last's. The function is not."""

    def format(self, layer: str) -> Format:
        block = re.match(r"blocks/(\d+)/", layer)
        factor = 2 ** (4 * int(block[1])) if block else 1
        return OtherUnits(**vars(super().format(layer)), factor=factor)


class Trial(NamedTuple):
    model: str
    policy: str  # a preset, float8 gradients in the blocks' products, or "FORMAT LAYER_TYPE"
    scaling: str = "none"
    rule: str = "default"

    def make_policy(self) -> Policy:
        if (words := self.policy.partition(" "))[2]:
            return Policy("float32", {LAYER_TYPES[words[2]]: {"compute": words[0]}})
        if not self.policy.startswith("float8"):
            return Policy(self.policy)
        rules = {f"blocks/*/{x}": {"gradients": self.policy} for x in ("attention", "mlp")}
        return (Uneven if self.model == "constructed" else Policy)("float32", rules)


def run(trial: Trial, settings: Settings, seeds: int) -> Runs:
    exact = (job := job_of(settings)).trainer()
    config = updated(job.config, {"precision.loss_scale": trial.scaling})
    job = job._replace(
        config=config, parts=CustomParts(policy=trial.make_policy(), rule=RULES[trial.rule])
    )
    return each_seed(job, job.trainer(), seeds, lambda loop: _train(loop, exact))


def _train(loop: Loop, exact: Trainer) -> Record:
    steps = [metrics for _, metrics in loop.run_until(loop.trainer.config.train.steps)]
    history = [x["scaling"] for x in steps]
    late = [bool(x.skipped_in_a_row) for x in history[SETTLING_STEPS:]]
    flushed = np.mean([x.flushed for x in history[len(history) // 2 :]], axis=0)
    return {
        "loss": loop.validate()["loss"],
        "curve": loss_curve(loop, [float(x["loss"]) for x in steps]),
        "skipped": int(history[-1].skipped_steps),
        "late_skips": sum(late) / max(len(late), 1),
        "flushed": float(flushed.max()),
        "log2_scales": np.floor(history[-1].log2_scales).tolist(),
        **_gradient_error(loop, exact),
    }


def _gradient_error(loop: Loop, exact: Trainer) -> dict[str, float]:
    """Relative to float32's at the same master weights: over all weights, and in the worst one."""
    arrays = snapshot.to_arrays(loop.trainer, loop.state)
    arrays |= {name: 0 * x for name, x in arrays.items() if name.startswith("optimizer/mu/")}
    for step in range(loop.step, loop.step + 20):  # until a batch that is not skipped
        inputs = loop.trainer.inputs(loop.dataset.train, step)
        got, want = (_gradient(x, arrays, x is loop.trainer, inputs) for x in (loop.trainer, exact))
        if got:
            errors, sizes = np.array(
                [[np.sum((got[k] - x) ** 2), np.sum(x**2)] for k, x in want.items()]
            ).T
            worst = float(np.sqrt(errors / sizes).max())
            return {"error": float(np.sqrt(errors.sum() / sizes.sum())), "worst_error": worst}
    return {"error": np.nan, "worst_error": np.nan}


def _gradient(
    trainer: Trainer, arrays: Weights, keep_scales: bool, inputs: Any
) -> dict[str, np.ndarray]:
    """Read from Adam's first moment after one step from 0, which needs no second program."""
    state = snapshot.from_arrays(trainer, arrays, keep_scales=keep_scales)
    state, metrics = trainer.step(state, *inputs)
    if metrics["scaling"].skipped_in_a_row:
        return {}
    settings = trainer.config.optimizer
    factor = max(float(metrics["grad_norm"]) / settings.max_grad_norm, 1) / (1 - settings.beta1)
    moments = snapshot.to_arrays(trainer, state).items()
    return {name: np.float64(factor) * x for name, x in moments if name.startswith("optimizer/mu/")}
