"""What a sweep is asked to run, and whether that goes on from the sweep in its folder."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path

from sunformer import plugins
from sunformer.checkpoints.sweep_file import SWEEP_FILE, Sweep
from sunformer.config.fields import Config, refuse_two_lengths
from sunformer.config.files import from_json, to_json, updated
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject, PathName
from sunformer.jobs.config_checks import check_config
from sunformer.jobs.paths import with_absolute_paths
from sunformer.jobs.settings import named_config, settings_of
from sunformer.sweeps import space as spaces
from sunformer.sweeps.space import MOST_RUNS, Range, Space

# These leave the results as they are, and may be what a failed run needs.
_MAY_CHANGE = ("checkpoint.", "model.remat", "train.micro_batches", "train.sample_tokens")


@dataclasses.dataclass(frozen=True)
class Plan:
    base: Config  # before a trial changes it
    space: Space
    parts: list[str]  # the names of those that are given in Python
    seeds: int = 1
    trials: int | None = None  # of a search; None is the whole grid
    prune: bool = False
    round_size: int = 4  # trials of a search or with pruning, which learn from earlier rounds

    def __post_init__(self) -> None:
        for name in ("seeds", "trials", "round_size"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or count < 1):
                raise UserError(f"{argument(name)} must be a whole number above 0, got {count!r}")
        if type(self.prune) is not bool:
            raise UserError(f"{argument('prune')} must be True or False, got {self.prune!r}")
        for field, values in self.space.items():
            if isinstance(values, Range) and self.trials is None:
                raise UserError(
                    f"{field} has a range, which needs a search; set {argument('trials')}, or "
                    "list its values"
                )
        runs = self.seeds * self.trial_count
        if runs > MOST_RUNS:
            raise UserError(
                f"this sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}; vary less, or "
                f"search with {argument('trials')}"
            )

    @property
    def trial_count(self) -> int:
        size = spaces.size(self.space)
        return int(min(size, self.trials or size))

    @property
    def seed_values(self) -> range:
        return range(self.base.train.seed, self.base.train.seed + self.seeds)

    def config_of(self, settings: JsonObject, seed: int) -> Config:
        """Returns a run's config, or refuses its settings."""
        config = updated(self.base, settings | {"train.seed": seed})
        check_config(config)
        return config

    def to_json(self) -> JsonObject:
        return vars(self) | {
            "base": to_json(self.base),
            "given": sorted(self.base.given),
            "space": spaces.to_json(self.space),
        }


def make_plan(
    config: Config | PathName | None,
    folder: Path,
    stored: Sweep | None,
    overrides: Mapping[str, object],
    vary: Mapping[str, str | Iterable[object]] | None,
    parts: Iterable[str],
    **choices: int | bool | None,
) -> Plan:
    """Builds the plan. What is not given is the stored sweep's, or else has its default."""
    before = _stored_plan(stored, folder) if stored else None
    space = before.space if before else {}
    if vary is not None:
        space = spaces.parse_space(vary)
    for field in space.keys() & overrides.keys():
        raise UserError(f"{field} is both set and varied; leave out one of the two")
    refuse_two_lengths({**overrides, **space})

    if before and not config:
        base = updated(before.base, dict(overrides))
    else:
        # A pretrained model decides the preset, and replaces its shape.
        models = [x for x in space.get("model.pretrained", []) if x]
        pretrained = {"model.pretrained": models[0]} if models else {}
        base = named_config(config, {**overrides, **pretrained})
    base = dataclasses.replace(with_absolute_paths(base), given=base.given)

    plugins.allow(overrides)
    for settings in spaces.extremes(space):
        if vary is None:
            plugins.require_trust(settings, folder)
        plugins.allow(settings)
    if before and not config:
        plugins.require_trust(settings_of(base), folder)
    plugins.allow(settings_of(base))

    fields: JsonObject = vars(before).copy() if before else {}
    fields |= {name: x for name, x in choices.items() if x is not None}
    fields.update(base=base, space=space, parts=sorted(parts))
    plan = Plan(**fields)
    if before and stored and stored.has_begun(folder):
        _refuse_changes(before, plan, folder)
    return plan


def _stored_plan(stored: Sweep, folder: Path) -> Plan:
    try:
        fields = dict(stored.plan)
        base = dataclasses.replace(from_json(fields["base"]), given=frozenset(fields.pop("given")))
        fields.update(base=base, space=spaces.parse_space(fields["space"]))
        return Plan(**fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"the plan in {folder / SWEEP_FILE} is damaged: {error}") from None


def _refuse_changes(before: Plan, plan: Plan, folder: Path) -> None:
    """Refuses a plan whose runs could not be compared with those that are there already."""
    old, new = settings_of(before.base), settings_of(plan.base)
    changes = [
        f"{field} ({old[field]}, now {new[field]})"
        for field in new
        if old[field] != new[field]
        and not field.startswith(_MAY_CHANGE)
        and field not in plan.space
    ]
    if list(before.space) != list(plan.space):
        changes.append(f"list of varied fields ({', '.join(before.space) or 'none'})")
    elif (before.trials is None) != (plan.trials is None):
        changes.append(f"way to choose trials (a {'search' if before.trials else 'grid'})")
    elif before.trials and before.space != plan.space:
        changes.append("space to search")
    if before.parts != plan.parts:
        changes.append(f"set of parts from Python ({', '.join(before.parts) or 'none'})")
    if changes:
        raise UserError(
            f"{folder} holds a sweep with a different {'; '.join(changes)}. "
            "Undo the change, or use a new workdir"
        )
