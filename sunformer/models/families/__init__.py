"""The model families. Each is one file, and a line in `FAMILIES`."""

import dataclasses

from sunformer.config.fields import BLOCK_OPTIONS, ModelConfig
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.families import (
    bert,
    bloom,
    distilbert,
    gemma3,
    gpt2,
    gptj,
    llama,
    mistral,
    modernbert,
    mpnet,
    nanochat,
    qwen2,
    qwen3,
    roberta,
    t5,
    vit,
    xlm_roberta,
)
from sunformer.models.families.family import Family
from sunformer.models.families.options import with_options

FAMILIES = {
    "gpt2": gpt2.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "gemma3": gemma3.FAMILY,
    "nanochat": nanochat.FAMILY,
    "gptj": gptj.FAMILY,
    "bloom": bloom.FAMILY,
    "t5": t5.FAMILY,
    "bert": bert.FAMILY,
    "roberta": roberta.FAMILY,
    "xlm-roberta": xlm_roberta.FAMILY,
    "distilbert": distilbert.FAMILY,
    "mpnet": mpnet.FAMILY,
    "modernbert": modernbert.FAMILY,
    "vit": vit.FAMILY,
}
# Each family's name, by `model_type` in config.json.
MODEL_TYPES = {x.model_type or name: name for name, x in FAMILIES.items()}


def family_of(config: ModelConfig) -> Family:
    if config.family not in FAMILIES:
        raise UserError(f"model.family must be one of {', '.join(FAMILIES)}; got {config.family!r}")
    return FAMILIES[config.family]


def from_scratch(config: ModelConfig, pad: int = 0) -> Architecture:
    """Builds the architecture of a config whose `vocab_size` is known. `pad` is the pad token."""
    family, given = family_of(config), dataclasses.asdict(config)
    for option in ("bias", "kv_heads", "post_norm", "image_size", "patch_size", "channels"):
        if given[option] and option not in family.options:
            raise UserError(f"the {config.family} family has no option model.{option}; unset it")
    shared = {x.name for x in dataclasses.fields(Architecture)}.difference(BLOCK_OPTIONS)
    fields = {name: x for name, x in given.items() if name in shared}
    fields["context"] = config.seq_len if "context" in family.keys else None
    # While the router is even, a token's weights then add up to 1, as in a dense layer.
    fields["gate_scale"] = config.gate_scale or (config.experts or 1) / config.experts_per_token
    a = Architecture(**family.completed(fields) | family.from_scratch(config, pad))
    return with_options(a, config)
