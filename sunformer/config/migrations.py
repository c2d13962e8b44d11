"""Brings the configs and architectures that earlier releases stored up to today's format.

Version 2 added `data.format`: until then all data was read as text.
Version 5 removed `model.capacity_factor`, and stores the warm-up that ran. Until then
`optimizer.warmup_steps` was only a ceiling, beside that of a tenth of the run.
Version 6 added the block's options, mixtures, groups of parameters and the average of the weights.
Version 7 added local steps, distillation and DPO.
"""

import copy

from sunformer.files import JsonObject, take_version

FORMAT_VERSION = 7  # of config.json and of checkpoints
_WARMUP = "optimizer.warmup_steps"
_OLD_DEFAULT_WARMUP = 100
# Until version 5, and an export's version 3, a head was stored as the name of its task.
HEADS_BY_TASK: dict[str, JsonObject] = {
    "classification": {"per_token": False, "problem_type": "single_label_classification"},
    "multi_label": {"per_token": False, "problem_type": "multi_label_classification"},
    "regression": {"per_token": False, "problem_type": "regression"},
    "ranking": {"per_token": False, "problem_type": None},
    "token_classification": {"per_token": True, "problem_type": "single_label_classification"},
}


def migrate_config(stored: JsonObject) -> JsonObject:
    """Returns a copy of a config file's contents in today's format, with the same meaning."""
    config = copy.deepcopy(stored)
    version = take_version(config, FORMAT_VERSION)
    is_of_a_run = isinstance(config.get("chosen"), dict)  # and not written by hand
    if version < 2 and is_of_a_run:
        _group(config, "data").setdefault("format", "text")
    if version < 5:
        _group(config, "model").pop("capacity_factor", None)
    if version < 5 and is_of_a_run:
        _record_real_warmup(config)
    return {"format_version": FORMAT_VERSION} | config


def migrate_architecture(stored: JsonObject) -> JsonObject:
    """Returns a checkpoint's architecture with today's fields."""
    fields = {name: value for name, value in stored.items() if name != "capacity_factor"}
    if "label_task" in fields:
        fields |= HEADS_BY_TASK[fields.pop("label_task")]
    return fields


def _group(config: JsonObject, name: str) -> JsonObject:
    """Returns a group of settings. One that an edit has spoilt is left for the type check."""
    group = config.get(name)
    return group if isinstance(group, dict) else {}


def _record_real_warmup(config: JsonObject) -> None:
    """Replaces the warm-up's ceiling by the value that ran, in the settings and their history."""
    optimizer = _group(config, "optimizer")
    ceiling = optimizer.get("warmup_steps")
    steps = _group(config, "train").get("steps")
    if not isinstance(ceiling, int) or not isinstance(steps, int):
        return
    warmup = min(ceiling, steps // 10)
    optimizer["warmup_steps"] = warmup
    if ceiling == _OLD_DEFAULT_WARMUP:  # which is today's rule, so it still follows the length
        config["chosen"][_WARMUP] = warmup

    # Each entry has the settings that differed from those of the next, so walk back from the last.
    history: list[JsonObject] = []
    for entry in reversed(config.pop("before", [])):
        settings = entry["settings"]
        settings.pop("model.capacity_factor", None)
        ceiling = settings.pop(_WARMUP, ceiling)
        steps = settings.get("train.steps", steps)
        earlier = min(ceiling, steps // 10)
        if earlier != warmup:
            settings[_WARMUP] = earlier
        warmup = earlier
        if settings:
            history.insert(0, entry)
    if history:
        config["before"] = history
