"""Groups of parameters by pattern, with their own learning rate and weight decay."""

import fnmatch
from collections.abc import Callable, Sequence

import jax
import optax

from sunformer.config.fields import FROM_SCRATCH_RATE, OptimizerConfig
from sunformer.config.tables import parse_table
from sunformer.errors import UserError
from sunformer.ops.clip_and_skip import ClipAndSkip, with_clip_and_skip
from sunformer.trees import OptState, Params, Tree, map_named

Decays = Callable[[Params], Tree]  # from the weights to each one's weight decay


def matching(names: list[str], patterns: str | Sequence[str], setting: str) -> set[str]:
    """Returns the parameters that any of the glob patterns names, or that lie below one."""
    chosen = set[str]()
    for pattern in map(str.strip, patterns.split(",") if isinstance(patterns, str) else patterns):
        if not (found := fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}/*")):
            raise UserError(
                f"the {setting} pattern {pattern!r} matches no parameter; they have names such as "
                + ", ".join(names[:: -(-len(names) // 4)])
            )
        chosen.update(found)
    return chosen


def by_parameter(setting: str, text: str | None, names: list[str]) -> dict[str, float]:
    """Returns the number of the last pattern that matches, for each parameter that has one."""
    numbers: dict[str, float] = {}
    for pattern, number in parse_table(setting, text).items():
        numbers |= dict.fromkeys(matching(names, pattern, setting), number)
    return numbers


def decay_mask(params: Params) -> Tree:
    """Marks the weights that decay by default: matrices, and no gains or biases, even stacked."""
    return map_named(lambda name, x: x.ndim >= 2 and not name.endswith("bias"), params)


def decays_of(settings: OptimizerConfig, names: list[str]) -> Decays:
    """Returns what gives each weight its group's decay, or else the usual one."""
    grouped = by_parameter("optimizer.weight_decays", settings.weight_decays, names)

    def decay(name: str, by_default: bool) -> float:
        return grouped.get(name, settings.weight_decay if by_default else 0.0)

    return lambda params: map_named(decay, decay_mask(params))


def with_rate_multipliers(
    rule: optax.GradientTransformation, settings: OptimizerConfig, names: list[str]
) -> optax.GradientTransformation:
    """Scales the updates by `optimizer.rate_multipliers`, and a head's to its own rate."""
    factors = by_parameter("optimizer.rate_multipliers", settings.rate_multipliers, names)
    if settings.head_learning_rate:
        ratio = settings.head_learning_rate / (settings.learning_rate or FROM_SCRATCH_RATE)
        for name in fnmatch.filter(names, "head/projection/*"):
            factors[name] = ratio * factors.get(name, 1)
    if not factors:
        return rule
    inner = with_clip_and_skip(rule)

    def scaled(name: str, update: jax.Array) -> jax.Array:
        return factors[name] * update if name in factors else update

    def update(*arguments: Tree, **extra: Tree) -> tuple[Params, OptState]:
        updates, state = inner.update(*arguments, **extra)
        return map_named(scaled, updates), state

    return ClipAndSkip(inner.init, update)
