"""Searches and prunes with Optuna: its TPE sampler, and its median pruner.

Both see only the trials of earlier rounds, which have all ended. So what they decide depends on
neither the clock, the executor, nor a restart, and Optuna needs no database.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import TrialState, create_trial

from sunformer.config.files import plain_type
from sunformer.files import JsonObject
from sunformer.sweeps.space import Range, Space

LEAST_TO_COMPARE = 3  # finished runs, before any is pruned
_MOST_REPEATS = 1000  # of settings that were tried already, in a round
_DIGITS = 3  # of a fraction, so that it can be read and typed


def suggest(
    space: Space, tried: Sequence[tuple[JsonObject, float | None]], count: int, seed: int
) -> list[JsonObject]:
    """Returns up to `count` new settings, given those tried, each with its cost if it has one."""
    distributions = {field: _distribution(field, x) for field, x in space.items()}
    seen = [settings for settings, _ in tried]
    with _quietly():
        sampler = optuna.samplers.TPESampler(seed=(seed + len(tried)) % 2**32, constant_liar=True)
        study = optuna.create_study(sampler=sampler)
        for settings, cost in tried:
            # The sampler counts a pruned trial among the worst, and would ignore a failed one.
            state = TrialState.PRUNED if cost is None else TrialState.COMPLETE
            study.add_trial(
                create_trial(state=state, value=cost, params=settings, distributions=distributions)
            )
        for _ in range(count + _MOST_REPEATS):
            if len(seen) == len(tried) + count:
                break
            drawn = study.ask(distributions).params
            settings = {field: _rounded(drawn[field], x) for field, x in space.items()}
            if settings not in seen:
                seen.append(settings)
    return seen[len(tried) :]


def _distribution(field: str, values: list[object] | Range) -> BaseDistribution:
    kinds = optuna.distributions
    if not isinstance(values, Range):
        return kinds.CategoricalDistribution(values)  # type: ignore[arg-type]
    if plain_type(field) is int:
        return kinds.IntDistribution(int(values.low), int(values.high), log=values.is_logarithmic)
    return kinds.FloatDistribution(*values, log=values.is_logarithmic)


def _rounded(value: object, values: list[object] | Range) -> object:
    """Rounds a drawn fraction, unless its range is too narrow for so few digits."""
    if not (isinstance(values, Range) and isinstance(value, float)):
        return value
    short = float(f"{value:.{_DIGITS}g}")
    is_close = abs(short - value) < (values.high - values.low) / 100
    return short if is_close and values.low <= short <= values.high else value


def poor_at(curve: Mapping[int, float], finished: Sequence[Mapping[int, float]]) -> int | None:
    """Returns the first step at which a run's best so far is worse than the others' median.

    A curve has the cost by step. The result is None if there is none before their last step.
    """
    last = max((step for other in finished for step in other), default=0)
    with _quietly():
        study = optuna.create_study(pruner=optuna.pruners.MedianPruner(LEAST_TO_COMPARE))
        study.add_trials(create_trial(value=0, intermediate_values=dict(x)) for x in finished)
        trial = study.ask()
        for step in sorted(x for x in curve if x < last):
            trial.report(curve[step], step)
            if trial.should_prune():
                return step
    return None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
