"""Between our adapters and PEFT's format, and from a user's patterns to adapters' targets."""

import collections
import dataclasses
import fnmatch
import re
from typing import NamedTuple

import numpy as np

from sunformer.errors import UserError
from sunformer.models.adapters import NAMES, merged, parts
from sunformer.models.architecture import Architecture, LabelTask, Task, without_adapters
from sunformer.models.families import FAMILIES
from sunformer.models.families.family import Stored, checked, require
from sunformer.models.hub.model import HubModel, TensorFiles
from sunformer.models.hub.repository import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Repository
from sunformer.models.hub.weights import (
    Tensors,
    Weights,
    in_their_order,
    plain_name,
    read_weights,
    their_names,
    to_ours,
    weight_shapes,
    write_weights,
)

Head = tuple[LabelTask, tuple[str, ...]]  # a task and its labels, which PEFT does not store

_PREFIX = "base_model.model."
_TASK_TYPES: dict[Task, str | None] = {
    "next_token": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "masked_token": None,
    "token_classification": "TOKEN_CLS",
}
# The other ways to start an adapter change the base model's weights too.
_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
# Honoured here, or told by the tensors themselves. Any other key must be unset.
_KNOWN = """
    peft_type task_type r lora_alpha lora_dropout use_rslora init_lora_weights bias
    base_model_name_or_path target_modules exclude_modules modules_to_save layers_to_transform
    layers_pattern fan_in_fan_out inference_mode peft_version auto_mapping revision megatron_core
    qalora_group_size eva_config runtime_config
"""


class Target(NamedTuple):
    layer: str
    module: str  # Transformers' name, with the base model's prefix
    inputs: int
    outputs: int


def possible_targets(a: Architecture) -> dict[str, Target]:
    """One for each of Transformers' linear modules, but for the logits'."""
    found, prefix = {}, FAMILIES[a.family].prefix
    for name, shape in weight_shapes(without_adapters(a)).items():
        layer, _, kind = name.rpartition("/")
        if kind == "kernel":
            modules = [x.removesuffix(".weight") for x in their_names(a, name, prefix)]
            spans = parts(a, layer, shape[1]) if modules[1:] else {layer: range(shape[1])}
            for (target, span), module in zip(spans.items(), modules, strict=True):
                found[target] = Target(layer, module, shape[0], len(span))
    return found


def chosen_targets(a: Architecture, patterns: str | None) -> tuple[str, ...]:
    """A pattern may match any run of words in our path, or the end of Transformers' name."""
    if a.experts or a.block:
        raise UserError("model.lora_rank goes with neither experts nor a block of your own")
    possible = {k: x for k, x in possible_targets(a).items() if not k.startswith("head/")}
    chosen = set[str]()

    def matches(pattern: str, target: str) -> bool:
        layer, module, *_ = possible[target]
        ours = (fnmatch.fnmatchcase(f"/{x}/", f"*/{pattern}/*") for x in (target, layer))
        return any(ours) or fnmatch.fnmatchcase(f".{module}", f"*.{pattern}")

    for pattern in map(str.strip, ("blocks" if patterns is None else patterns).split(",")):
        if not (found := [target for target in possible if matches(pattern, target)]):
            shown = dict.fromkeys(re.sub(r"/\d+/", "/*/", target) for target in possible)
            raise UserError(
                f"model.lora_targets: {pattern!r} matches no layer; they are {', '.join(shown)}"
            )
        chosen.update(found)
    return tuple(target for target in possible if target in chosen)


def _by_layer(a: Architecture) -> dict[str, list[Target]]:
    """The targets that have an adapter, in the order of their columns."""
    found = collections.defaultdict(list)
    for name, target in possible_targets(a).items():
        if name in a.adapted:
            found[target.layer].append(target)
    return found


def write_adapter(
    a: Architecture, weights: Weights, base: Weights, base_name: str
) -> tuple[Stored, Weights]:
    """The config and the tensors. A head, and any module unlike the base's, is saved whole."""
    weights = weights | merged(a, {k: x for k, x in weights.items() if k.startswith("head/")})
    a = dataclasses.replace(a, adapted=tuple(x for x in a.adapted if not x.startswith("head/")))
    family, tensors, modules = FAMILIES[a.family], Weights(), []
    for layer, targets in _by_layer(a).items():
        low, high = (weights[f"{layer}/{name}"].T for name in NAMES)
        highs = np.split(high, np.cumsum([target.outputs for target in targets[:-1]], dtype=int))
        for target, *pair in zip(targets, np.split(low, len(targets)), highs, strict=True):
            pair[1] = in_their_order(a, layer, pair[1])
            tensors |= {
                f"{target.module}.lora_{x}.weight": y for x, y in zip("AB", pair, strict=True)
            }
            modules.append(target.module)

    plain = without_adapters(a)
    changed = [k for k in weight_shapes(plain) if not np.array_equal(weights[k], base.get(k, ()))]
    changed += [k for k in weights if a.labels and k.startswith("head/") and not k.endswith(NAMES)]
    saved = {x.rpartition(".")[0] for k in changed for x in their_names(a, k, family.prefix)}
    clashes = sorted(saved.intersection(modules))
    clashes += [k for k in changed if k == "token_embedding/table" and a.tied and not a.labels]
    if clashes:
        raise UserError(f"PEFT cannot hold the trained {clashes[0]}; export it with the format hf")
    whole = write_weights(plain, weights, family.prefix) if saved else {}
    tensors |= {name: x for name, x in whole.items() if name.rpartition(".")[0] in saved}

    config = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(a.task, "SEQ_CLS"),
        "base_model_name_or_path": base_name,
        "r": a.adapter_rank,
        "lora_alpha": a.adapter_alpha,
        "lora_dropout": a.adapter_dropout,
        "target_modules": modules,
        "modules_to_save": sorted(saved) or None,
        "fan_in_fan_out": not family.transposed,
        "inference_mode": True,
    }
    return config, {_PREFIX + name: np.ascontiguousarray(x) for name, x in tensors.items()}


def read_settings(repository: Repository) -> Stored:
    """Refuses what is not plain LoRA."""
    stored = repository.read_json(ADAPTER_CONFIG)
    try:
        require("peft_type", stored.get("peft_type"), ["LORA"])
        require("init_lora_weights", stored.get("init_lora_weights"), _STARTS)
        require("bias", stored.get("bias", "none"), ["none"])
        require("revision", stored.get("revision"), [None, "main"])
        for key in stored.keys() - _KNOWN.split():
            require(key, stored[key] or None, [None])
        if not checked(stored, "base_model_name_or_path", ""):
            raise UserError("it has no base_model_name_or_path; set that to the model's name")
        rank, alpha = checked(stored, "r", 8), checked(stored, "lora_alpha", 8.0)
        alpha *= rank**0.5 if stored.get("use_rslora") else 1
        rate = checked(stored, "lora_dropout", 0.0)
    except UserError as error:
        raise UserError(f"{repository.name}: {ADAPTER_CONFIG}: {error}") from None
    return stored | {"r": rank, "lora_alpha": alpha, "lora_dropout": rate}


class HubAdapter:
    """An adapter on its base model."""

    def __init__(
        self,
        repository: Repository,
        settings: Stored,
        base: HubModel,
        head: Head | None,
    ) -> None:
        if (path := repository.find(ADAPTER_WEIGHTS)) is None:
            raise UserError(
                f"{repository.name} has no {ADAPTER_WEIGHTS}. Pickled weights are never loaded, "
                "since they can run code; save the adapter again as safetensors"
            )
        a, self._name = base.architecture, repository.name
        own = TensorFiles(a, [path], _PREFIX)
        self._low_rank = {name: own[name] for name in own if ".lora_" in name}
        whole = {k.replace(".base_layer.", "."): own[k] for k in own if k not in self._low_rank}
        self._tensors = collections.ChainMap(whole, base.tensors)  # type: ignore[arg-type]
        if head:
            a = dataclasses.replace(a, label_task=head[0], labels=head[1])
        elif settings.get("task_type") in ("SEQ_CLS", "TOKEN_CLS"):
            a = _with_head_in(whole, a, settings["task_type"] == "TOKEN_CLS")
        if a.pools and a.causal:
            a = dataclasses.replace(a, pad_token=base.config.get("pad_token_id"))
        elif not a.labels and a.tied and "lm_head.weight" in whole:
            a = dataclasses.replace(a, tied=False)

        modules = {name.partition(".lora_")[0] for name in self._low_rank}
        known = {plain_name(a, x.module): target for target, x in possible_targets(a).items()}
        if strangers := sorted(modules - known.keys()):
            raise UserError(f"{self._name}: an adapter on {strangers[0]} is not supported")
        self.architecture = dataclasses.replace(
            a,
            adapted=tuple(target for module, target in known.items() if module in modules),
            adapter_rank=settings["r"],
            adapter_alpha=settings["lora_alpha"],
            adapter_dropout=settings["lora_dropout"],
        )

    def weights(self, a: Architecture) -> Weights:
        """What there is of `a`, which may have another head."""
        try:
            found = read_weights(a, self._tensors, self.architecture)
            for layer, targets in _by_layer(a).items():
                lows, highs = ([self._factor(a, x, side) for x in targets] for side in "AB")
                found[f"{layer}/lora_a"] = np.concatenate(lows, dtype=np.float32).T
                found[f"{layer}/lora_b"] = to_ours(a, f"{layer}/lora_b", highs).T
        except UserError as error:
            raise UserError(f"{self._name}: {error}") from None
        return found

    def _factor(self, a: Architecture, target: Target, side: str) -> np.ndarray:
        name = f"{plain_name(a, target.module)}.lora_{side}.weight"
        shape = (a.adapter_rank, target.inputs) if side == "A" else (target.outputs, a.adapter_rank)
        if np.shape(self._low_rank.get(name, ())) != shape:
            raise UserError(f"r and the base model need a weight {name} of shape {shape}")
        return self._low_rank[name]


def _with_head_in(tensors: Tensors, a: Architecture, by_token: bool) -> Architecture:
    """The base model's labels serve if there are as many."""
    task: LabelTask = "token_classification" if by_token else "classification"
    headed = dataclasses.replace(a, labels=("",), label_task=task)
    if (table := tensors.get(their_names(headed, "head/projection/table")[0])) is None:
        return a
    if (len(a.labels), a.pools) == (len(table), headed.pools):
        return a
    labels = tuple(f"LABEL_{number}" for number in range(len(table)))
    return dataclasses.replace(a, labels=labels, label_task=task if labels[1:] else "ranking")
