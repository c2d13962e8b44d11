"""Qwen3: Qwen2 with a norm of each head's query and key (QK norm), in place of their biases."""

import dataclasses

from sunformer.models.families import llama, qwen2
from sunformer.models.families.family import Gguf, in_blocks

FAMILY = dataclasses.replace(
    qwen2.FAMILY,
    traits=llama.FAMILY.traits | {"head_norm": True},
    classes=("Qwen3ForCausalLM", "Qwen3ForSequenceClassification", "Qwen3Model"),
    tagger=("Qwen3ForTokenClassification", "score"),
    insists=False,
    keys=qwen2.FAMILY.keys
    | {"head_size": ("head_dim", 128), "attention_bias": ("attention_bias", False)},
    names=llama.FAMILY.names
    | in_blocks("layers", {"attention/query_norm": "self_attn.q_norm"})
    | in_blocks("layers", {"attention/key_norm": "self_attn.k_norm"}),
    gguf=Gguf("qwen3", ("silu",), attention_bias=False),
)
