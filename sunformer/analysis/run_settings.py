"""The settings that a paper must state about its runs, and which of them differ between runs."""

import dataclasses
from collections.abc import Mapping, Sequence

from sunformer.analysis.history import History
from sunformer.analysis.page import Rows, cell_text
from sunformer.checkpoints.provenance import Start
from sunformer.config.fields import Config, ignored_fields
from sunformer.config.files import FIELDS, flatten
from sunformer.files import JsonObject

_OF_ANY_MODEL = ("model.module", "model.seq_len")  # the other fields are for our own
_NO_EFFECT_ON_RESULTS = ("checkpoint.", "train.log_every", "train.sample_tokens")
# What a summary has, by the name that it is stated under. For these fields a config says "auto".
_FROM_THE_SUMMARY = {name: name for name in ("parameters", "devices", "processes")} | {
    "loss_scale": "precision.loss_scale",
    "collective": "optimizer.collective",
    "attention_backend": "kernels.attention_backend",
    "attention_fusion": "kernels.attention_fusion",
}
_MOST_LISTED = 8  # values of one setting


def unused_by_model(settings: JsonObject) -> set[str]:
    """Returns the fields that a user's own model leaves unread."""
    if not settings.get("model.module"):
        return set()
    return {name for name in settings if name.startswith("model.")} - {*_OF_ANY_MODEL}


def in_effect(settings: JsonObject) -> JsonObject:
    """Returns those of a run's settings, by dotted name, that can bear on its result."""
    unused = unused_by_model(settings) | {name for name, _ in ignored_fields(_config(settings))}
    return {
        name: value
        for name, value in settings.items()
        if name not in unused and not name.startswith(_NO_EFFECT_ON_RESULTS)
    }


def _config(settings: JsonObject) -> Config:
    """Builds a `Config` without the checks, which the values of an earlier release may fail."""
    groups: dict[str, JsonObject] = {}
    for field in settings.keys() & FIELDS:
        group, _, name = field.partition(".")
        if name:
            groups.setdefault(group, {})[name] = settings[field]
    config = Config()
    for group, values in groups.items():
        setattr(config, group, dataclasses.replace(getattr(config, group), **values))
    return config


def origin(start: Start) -> dict[str, str]:
    """Returns a start's commits, versions and machine, by dotted name."""
    return {k: str(x) for k, x in flatten(dict(start)).items() if k not in ("time", "step")}


def origins(run: History) -> dict[str, str]:
    """Returns a run's commits, versions and machine. If a resume changed one, it lists each."""
    starts = list(map(origin, run.starts))
    keys = dict.fromkeys(key for start in starts for key in start)
    return {key: ", then ".join(dict.fromkeys(x[key] for x in starts if key in x)) for key in keys}


def stated(run: History) -> JsonObject:
    """Returns what a paper must state of a run: its settings, size, code and machine."""
    ran = {name: run.summary[k] for k, name in _FROM_THE_SUMMARY.items() if k in run.summary}
    return in_effect(run.settings) | ran | origins(run)


def differing(runs: Sequence[Mapping[str, object]]) -> list[str]:
    """Returns the keys whose values differ among the runs that have them."""
    return [
        key
        for key in sorted({key for run in runs for key in run})
        if any(run[key] != next(x[key] for x in runs if key in x) for run in runs if key in run)
    ]


def settings_table(runs: Sequence[Mapping[str, object]]) -> Rows:
    """Tabulates each setting that any run has set, with its value or with the runs' values."""
    varying = differing(runs)
    rows: list[JsonObject] = []
    for name in dict.fromkeys(name for run in runs for name in run):
        values = [run[name] for run in runs if name in run]
        if name in varying:
            texts = list(dict.fromkeys(map(cell_text, values)))
            listed = "; ".join(texts) if len(texts) <= _MOST_LISTED else f"{len(texts)} values"
            rows.append({"setting": name, "value": f"by run: {listed}"})
        elif values[0] is not None:
            rows.append({"setting": name, "value": values[0]})
    return rows


def costs(run: History) -> JsonObject:
    """Returns the steps, tokens and seconds that a run has trained for, where they are known."""
    tokens = run.metrics[-1].get("tokens_seen") if run.metrics else None
    found = {"steps": run.steps, "tokens": tokens, "seconds": run.training_seconds}
    return {name: x for name, x in found.items() if x is not None}
