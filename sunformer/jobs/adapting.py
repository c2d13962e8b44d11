"""A run's LoRA adapters, from its config and from any that its pretrained model has."""

import dataclasses

from sunformer.config.fields import ModelConfig
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.hub.targets import chosen_targets


def with_adapters(a: Architecture, model: ModelConfig) -> Architecture:
    """Adds the config's LoRA adapters to an architecture. One that has adapters keeps its own."""
    if a.adapted:
        targets = model.lora_targets and set(chosen_targets(a, model.lora_targets))
        asked = {"rank": model.lora_rank, "alpha": model.lora_alpha, "targets": targets}
        stored = {"rank": a.adapter_rank, "alpha": a.adapter_alpha, "targets": set(a.adapted)}
        for field, x in asked.items():
            if x not in (None, stored[field]):
                raise UserError(
                    f"model.lora_{field} is not that of the model's own adapters; leave it unset, "
                    "or merge those first, by an export with the format hf"
                )
        return dataclasses.replace(a, adapter_dropout=model.lora_dropout)
    if not model.lora_rank:
        if given := [x for x in ("alpha", "dropout", "targets") if getattr(model, f"lora_{x}")]:
            raise UserError(
                f"model.lora_{given[0]} has no effect without model.lora_rank; set that"
            )
        return a
    return dataclasses.replace(
        a,
        adapted=chosen_targets(a, model.lora_targets),
        adapter_rank=model.lora_rank,
        adapter_alpha=model.lora_alpha or float(model.lora_rank),
        adapter_dropout=model.lora_dropout,
    )
