"""The update rules and the learning-rate schedules that a config can name."""

import jax
import optax

from sunformer.config.fields import FROM_SCRATCH_RATE, Config, warmup_steps
from sunformer.errors import UserError
from sunformer.ops.adamw import fused_adamw
from sunformer.ops.backends import backend_for
from sunformer.ops.muon import is_hidden_matrix, muon
from sunformer.plugins import load_plugin
from sunformer.training.groups import Decays
from sunformer.trees import Params

ELEMENTWISE = ("adamw", "lion", "sgd")
SLICEABLE = (*ELEMENTWISE, "muon")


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


def _muon(config: Config, rate: optax.Schedule, decays: Decays) -> optax.GradientTransformation:
    """Builds Muon for hidden matrices and the experts' stacks of them, and AdamW for the rest."""

    def is_matrix(name: str, rank: int) -> bool:
        is_stack = bool(config.model.experts) and rank == 3  # elsewhere, three axes are not one
        return is_hidden_matrix(name, 2 if is_stack else rank)

    is_narrow = jax.default_backend() != "cpu" and config.precision.policy != "float32"
    return muon(
        rate,
        config.optimizer.beta1,
        config.optimizer.beta2,
        weight_decay=1.0,
        mask=decays,
        is_matrix=is_matrix,
        dtype="bfloat16" if is_narrow else "float32",
        backend="xla" if backend_for(config.kernels, "adamw") == "xla" else "auto",
    )


def _weight_decay(decays: Decays) -> optax.GradientTransformation:
    def add(updates: Params, params: Params) -> Params:
        return jax.tree.map(lambda x, decay, w: x + decay * w, updates, decays(params), params)

    return optax.stateless(add)


# Each gives a direction, to which weight decay and the rate are then applied.
_DIRECTIONS = {
    "lion": lambda x: optax.scale_by_lion(x.beta1, x.beta2),
    "sgd": lambda x: optax.trace(x.beta1) if x.beta1 else optax.identity(),
    "adafactor": lambda _: optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1)),
}


def update_rule(
    config: Config, decays: Decays
) -> tuple[optax.GradientTransformation, optax.Schedule | None]:
    """Returns the optimizer that the config names, and its schedule, or None if it has its own."""
    settings, rate = config.optimizer, learning_rate(config)
    name = settings.name
    if name == "adamw":  # whose state is the same on every back end
        betas, backend = (settings.beta1, settings.beta2), backend_for(config.kernels, "adamw")
        return fused_adamw(rate, *betas, weight_decay=1.0, mask=decays, backend=backend), rate
    if name == "muon":
        return _muon(config, rate, decays), rate
    if name in _DIRECTIONS:
        parts = _DIRECTIONS[name](settings), _weight_decay(decays)
        return optax.chain(*parts, optax.scale_by_learning_rate(rate)), rate
    if ":" not in name:
        raise UserError(
            f"optimizer.name must be adamw, {', '.join(_DIRECTIONS)}, muon or module:name; "
            f"got {name!r}"
        )
    found, what = load_plugin("optimizer.name", name), f"optimizer.name={name!r}"
    if not callable(found):
        return checked(found, what), None
    try:
        return checked(found(rate), f"the result of {what}"), rate
    except TypeError as error:
        raise UserError(f"{what} must take the learning rate's schedule alone: {error}") from None


def checked(rule: optax.GradientTransformation, what: str) -> optax.GradientTransformation:
    if not (hasattr(rule, "init") and hasattr(rule, "update")):
        raise UserError(
            f"{what} must be an optax transformation, such as optax.adam(1e-3); got {rule!r}"
        )
    return rule
