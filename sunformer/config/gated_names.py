"""Migrates the names of a gated MLP's layers, in what earlier releases stored.

Until checkpoint version 5 and policy version 2, the layer before the activation was `hidden`, and
the one that multiplies it was `gate`. They are now `gate` and `up`, as in other libraries.
"""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from sunformer.files import JsonObject

T = TypeVar("T")
_NEW_NAMES = {"hidden": "gate", "gate": "up"}
_PATTERN_FIELDS = (("model", "lora_targets"), ("train", "frozen"), ("train", "trainable"))


def rename_in_pattern(pattern: str) -> str:
    """Renames both layers wherever a pattern over paths has them as whole words."""
    return re.sub(r"\b(hidden|gate)\b", lambda match: _NEW_NAMES[match[1]], pattern)


def rename_in_config(config: JsonObject) -> None:
    """Renames the layers in a stored config's patterns."""
    for group, field in _PATTERN_FIELDS:
        value = config.get(group, {}).get(field)
        if isinstance(value, str) and ":" not in value:  # which would name a function
            config[group][field] = rename_in_pattern(value)


def rename_in_checkpoint(arrays: Mapping[str, T], info: JsonObject) -> dict[str, T]:
    """Returns a gated model's arrays under the new names, and renames the layers in its `info`."""
    modules = _gated_modules([*(x.removeprefix("weights/") for x in arrays), *info.get("base", ())])
    if not modules:  # every block has an MLP of the user's own
        return dict(arrays)
    layer = re.compile(rf"\b({'|'.join(map(re.escape, modules))})/(hidden|gate)\b")

    def rename(name: str) -> str:
        return layer.sub(lambda match: f"{match[1]}/{_NEW_NAMES[match[2]]}", name)

    for field in info.keys() & {"base", "int8_error"}:
        info[field] = {rename(name): x for name, x in info[field].items()}
    architecture = info["architecture"]
    architecture["adapted"] = [rename(name) for name in architecture.get("adapted", ())]
    rename_in_config(info["config"])
    for policy in (info["policy"], info["scaling"]["policy"]):
        policy["rules"] = {rename_in_pattern(name): x for name, x in policy["rules"].items()}
    return {rename(name): x for name, x in arrays.items()}


def _gated_modules(parameters: Iterable[str]) -> list[str]:
    """Finds the modules that have all three of the old layers."""
    names = set(parameters)
    found = [x.removesuffix("/gate/kernel") for x in names if x.endswith("/gate/kernel")]
    return [x for x in found if {f"{x}/hidden/kernel", f"{x}/out/kernel"} <= names]


def has_gated_mlp(info: JsonObject) -> bool:
    """Returns whether a checkpoint is of one of our models with a gated MLP."""
    is_ours = not info.get("config", {}).get("model", {}).get("module")
    return is_ours and bool(info.get("architecture", {}).get("gated"))
