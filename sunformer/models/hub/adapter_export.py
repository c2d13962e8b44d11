"""Writes our LoRA adapters in PEFT's format."""

import dataclasses

import numpy as np

from sunformer.errors import UserError
from sunformer.models.adapters import LORA_NAMES, merge_lora
from sunformer.models.architecture import Architecture, without_adapters
from sunformer.models.families import FAMILIES
from sunformer.models.families.family import HubConfig
from sunformer.models.hub.adapter import PREFIX, task_type
from sunformer.models.hub.config import class_name
from sunformer.models.hub.model import HubModel
from sunformer.models.hub.targets import factor_shapes, targets_by_layer
from sunformer.models.hub.weights import (
    EMBEDDING,
    HEAD_TABLE,
    Weights,
    hub_names,
    in_hub_order,
    runtime_name,
    with_rope_reversed,
    write_weights,
)
from sunformer.parallel.regions import loaded


def write_adapter(a: Architecture, weights: Weights, base: HubModel) -> tuple[HubConfig, Weights]:
    """Returns adapter_config.json and the tensors that turn `base` into this model.

    A head with labels is saved whole, and so is any module that differs from the base's.
    """
    of_head = {name: x for name, x in weights.items() if name.startswith("head/")}
    weights = weights | loaded(merge_lora(a, of_head))
    a = dataclasses.replace(a, adapted=tuple(x for x in a.adapted if not x.startswith("head/")))
    factors = _factors(a, weights)
    targets = list(dict.fromkeys(name.partition(".lora_")[0] for name in factors))

    plain = {name: x for name, x in weights.items() if not name.endswith(LORA_NAMES)}
    saved, whole = _modules_to_save(without_adapters(a), plain, base)
    for target in targets:
        if any(_is_within(target, module) for module in saved):
            raise UserError(
                f"PEFT cannot hold both an adapter on {target} and other weights there than "
                f"{base.name} has now, as they were trained or it has changed; use the format hf"
            )

    tensors = factors | whole
    if a.embeds:  # which Transformers loads as a base model, with no prefix
        prefix = FAMILIES[a.family].prefix
        targets, saved = ([x.removeprefix(prefix) for x in names] for names in (targets, saved))
        tensors = {name.removeprefix(prefix): x for name, x in tensors.items()}

    config: HubConfig = {
        "peft_type": "LORA",
        "task_type": task_type(a),
        "base_model_name_or_path": base.name,
        "r": a.adapter_rank,
        "lora_alpha": a.adapter_alpha,
        "lora_dropout": a.adapter_dropout,
        "target_modules": targets,
        "modules_to_save": saved or None,
        "fan_in_fan_out": not FAMILIES[a.family].transposed,
        "inference_mode": True,
    }
    if config["task_type"] is None:
        config["auto_mapping"] = {
            "base_model_class": class_name(a),
            "parent_library": "transformers",
        }
    # PEFT ties by putting a linear layer with no bias in the place of each of the table's users.
    can_tie = a.tied and a.is_causal_lm and not a.head_bias
    if can_tie and hub_names(a, HEAD_TABLE)[0] in whole:
        config["ensure_weight_tying"] = True
    return config, {PREFIX + name: np.ascontiguousarray(x) for name, x in tensors.items()}


def _factors(a: Architecture, weights: Weights) -> Weights:
    """Splits each layer's joined A and B into a pair for each of Transformers' modules."""
    tensors = Weights()
    for layer, targets in targets_by_layer(a).items():
        edges = np.cumsum([target.outputs for target in targets[:-1]], dtype=int)
        a_factors = np.split(weights[f"{layer}/lora_a"].T, len(targets))
        b_factors = np.split(weights[f"{layer}/lora_b"].T, edges)
        for target, lora_a, lora_b in zip(targets, a_factors, b_factors, strict=True):
            module = runtime_name(a, target.module)
            a_shape, b_shape = factor_shapes(a, target)
            tensors[f"{module}.lora_A.weight"] = lora_a.reshape(a_shape)
            rows = with_rope_reversed(a, target.module, in_hub_order(a, layer, lora_b))
            tensors[f"{module}.lora_B.weight"] = rows.reshape(b_shape)
    return tensors


def _modules_to_save(
    a: Architecture, weights: Weights, base: HubModel
) -> tuple[list[str], Weights]:
    """Returns the modules that PEFT is to replace with copies, and all of their tensors."""
    family = FAMILIES[a.family]
    of_base = dataclasses.replace(
        a, tied=base.architecture.tied, vocab_size=base.architecture.vocab_size
    )
    original = _untied(of_base, loaded(base.weights(of_base)))
    weights = _untied(a, weights)
    in_use = {name: copy for copy, name in family.copies.items()}

    modules = set[str]()
    for parameter, x in weights.items():
        is_classifier = bool(a.labels) and parameter.startswith("head/")
        if not is_classifier and np.array_equal(x, original.get(parameter, ())):
            continue
        names = hub_names(a, parameter, family.prefix)
        if parameter == EMBEDDING:
            names += family.embedding_copies
        modules.update(in_use.get(name, name).rpartition(".")[0] for name in names)
    if a.labels:  # PEFT copies a classifier's top module, whether it is listed or not
        modules.add(hub_names(a, HEAD_TABLE)[0].partition(".")[0])
    if not modules:
        return [], {}
    outermost = [x for x in modules if not any(_is_within(x, y) for y in modules - {x})]

    tensors = write_weights(dataclasses.replace(a, tied=False), weights, family.prefix)
    for name in family.embedding_copies:
        tensors[name] = weights[EMBEDDING]
    whole = {
        runtime_name(a, name): x
        for name, x in tensors.items()
        if any(_is_within(name, module) for module in outermost)
    }
    return sorted(runtime_name(a, module) for module in outermost), whole


def _untied(a: Architecture, weights: Weights) -> Weights:
    """Gives a tied head its own entry, since each module that PEFT copies has its own weights."""
    if a.labels or not a.tied:
        return weights
    return weights | {HEAD_TABLE: weights[EMBEDDING]}


def _is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")
