"""The update rules and the learning-rate schedules that a config can name."""

import math
import re

import jax
import optax

from sunformer.config.fields import FROM_SCRATCH_RATE, Config, OptimizerConfig, warmup_steps
from sunformer.errors import UserError
from sunformer.ops.adamw import fused_adamw
from sunformer.ops.backends import backend_for
from sunformer.ops.clip_and_skip import ClipAndSkip, with_clip_and_skip
from sunformer.plugins import load_plugin
from sunformer.trees import Params, Tree, map_named

ELEMENTWISE = ("adamw", "lion", "sgd")
_NOT_HIDDEN = re.compile(r"embed|(^|[/_])head/|bias$")
_ADAM_RMS = 0.2  # of its usual update. Muon's is scaled to that, so that one rate serves both.


def learning_rate(config: Config) -> optax.Schedule:
    """Returns the learning-rate schedule: a linear warm-up, then `optimizer.schedule`."""
    settings = config.optimizer
    steps = config.train.steps
    warmup = warmup_steps(config)
    rest = steps - warmup
    peak = settings.learning_rate or FROM_SCRATCH_RATE
    last = peak * settings.final_fraction
    decay = _decay_steps(config, rest)
    after = {
        "cosine": optax.cosine_decay_schedule(peak, rest, settings.final_fraction),
        "linear": optax.linear_schedule(peak, last, rest),
        "constant": optax.constant_schedule(peak),
        "wsd": optax.linear_schedule(peak, last, decay, transition_begin=rest - decay),
    }
    rising = optax.linear_schedule(peak / (warmup + 1), peak, warmup)  # no step is wasted at 0
    return optax.join_schedules([rising, after[settings.schedule]], [warmup])


def _decay_steps(config: Config, after_warmup: int) -> int:
    """Returns the length of the decay that ends the wsd schedule."""
    fraction = config.optimizer.decay_fraction
    steps = max(round(config.train.steps * fraction), 1)
    # A fraction of 1 asks for no stable phase.
    if steps > after_warmup and fraction < 1 and "optimizer.decay_fraction" in config.given:
        raise UserError(
            f"optimizer.decay_fraction={fraction} is {steps} steps, and the warm-up leaves "
            f"{after_warmup}; lower it, or optimizer.warmup_steps"
        )
    return min(steps, after_warmup)


def decay_mask(params: Params) -> Tree:
    """Marks the weights that get weight decay: matrices, and no gains or biases, even stacked."""
    return map_named(lambda name, x: x.ndim >= 2 and not name.endswith("bias"), params)


def _muon(config: Config) -> optax.GradientTransformation:
    """Builds Muon for hidden matrices and the experts' stacks of them, and Adam for the rest."""
    settings, matrix = config.optimizer, optax.contrib.MuonDimensionNumbers(-2, -1)
    ranks = (2, 3) if config.model.experts else (2,)  # elsewhere, three axes are not a stack
    muon = optax.chain(
        optax.contrib.scale_by_muon(
            weight_dimension_numbers=lambda tree: map_named(lambda *_: matrix, tree)
        ),
        optax.stateless_with_tree_map(lambda x, _: _ADAM_RMS * math.sqrt(max(x.shape[-2:])) * x),
    )

    def label(name: str, x: Params) -> str:
        return "muon" if x.ndim in ranks and not _NOT_HIDDEN.search(name) else "adam"

    rules = {"muon": muon, "adam": optax.scale_by_adam(settings.beta1, settings.beta2)}
    return optax.partition(rules, lambda params: map_named(label, params))


# Each gives a direction, to which weight decay and the rate are then applied.
_DIRECTIONS = {
    "lion": lambda x: optax.scale_by_lion(x.optimizer.beta1, x.optimizer.beta2),
    "sgd": lambda x: optax.trace(x.optimizer.beta1) if x.optimizer.beta1 else optax.identity(),
    "adafactor": lambda _: optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1)),
    "muon": _muon,
}


def update_rule(config: Config) -> tuple[optax.GradientTransformation, optax.Schedule | None]:
    """Returns the optimizer that the config names, and its schedule, or None if it has its own."""
    settings, rate = config.optimizer, learning_rate(config)
    name, decay = settings.name, settings.weight_decay
    if name == "adamw":  # whose state is the same on every back end
        betas, backend = (settings.beta1, settings.beta2), backend_for(config.kernels, "adamw")
        return fused_adamw(rate, *betas, weight_decay=decay, mask=decay_mask, backend=backend), rate
    if name in _DIRECTIONS:
        decaying = optax.add_decayed_weights(decay, decay_mask)
        direction = _DIRECTIONS[name](config)
        return optax.chain(direction, decaying, optax.scale_by_learning_rate(rate)), rate
    if ":" not in name:
        raise UserError(
            f"optimizer.name must be adamw, {', '.join(_DIRECTIONS)} or module:name; got {name!r}"
        )
    found, what = load_plugin("optimizer.name", name), f"optimizer.name={name!r}"
    if not callable(found):
        return checked(found, what), None
    try:
        return checked(found(rate), f"the result of {what}"), rate
    except TypeError as error:
        raise UserError(f"{what} must take the learning rate's schedule alone: {error}") from None


def with_head_rate(
    rule: optax.GradientTransformation, settings: OptimizerConfig
) -> optax.GradientTransformation:
    """Scales the updates of the head's last layer, to give it `optimizer.head_learning_rate`."""
    if settings.head_learning_rate is None:
        return rule
    factor = settings.head_learning_rate / (settings.learning_rate or FROM_SCRATCH_RATE)
    inner = with_clip_and_skip(rule)

    def scaled(name: str, update: jax.Array) -> jax.Array:
        return factor * update if name.startswith("head/projection/") else update

    def update(*arguments: Tree, **extra: Tree) -> tuple[Params, optax.OptState]:
        updates, state = inner.update(*arguments, **extra)
        return map_named(scaled, updates), state

    return ClipAndSkip(inner.init, update)


def checked(rule: optax.GradientTransformation, what: str) -> optax.GradientTransformation:
    if not (hasattr(rule, "init") and hasattr(rule, "update")):
        raise UserError(
            f"{what} must be an optax transformation, such as optax.adam(1e-3); got {rule!r}"
        )
    return rule
