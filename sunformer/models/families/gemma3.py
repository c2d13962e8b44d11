"""Gemma 3, for text: GeGLU, norms around each branch, and a sliding window in most layers."""

import dataclasses

from sunformer.json_settings import checked, without
from sunformer.models.architecture import Architecture
from sunformer.models.families import llama, qwen3
from sunformer.models.families.family import (
    Fields,
    Gguf,
    HubConfig,
    full_layers,
    in_blocks,
    usual_keys,
    words,
)
from sunformer.models.positions import ROPE_BASE


def _read(stored: HubConfig, fields: Fields) -> Fields:
    every = checked(stored, "sliding_window_pattern", 6)
    scaling = checked(stored, "rope_scaling", {})
    full = {"rope_theta": checked(stored, "rope_theta", 1e6)}
    sliding = {"rope_theta": checked(stored, "rope_local_base_freq", ROPE_BASE)}
    return {
        "full_layers": full_layers(stored, fields["layers"], lambda n: (n + 1) % every == 0),
        "frequencies": llama.layer_frequencies(stored, fields, "full_attention", full, scaling),
        "window_frequencies": llama.layer_frequencies(
            stored, fields, "sliding_attention", sliding, {}
        ),
    }


def _write(a: Architecture, stored: HubConfig) -> HubConfig:
    if a.activation == "gelu_tanh":  # other tools know it by this name alone
        stored = stored | {"hidden_activation": "gelu_pytorch_tanh"}
    if a.score_width:
        return stored
    # It was trained from scratch here, so its layers are all alike.
    base = a.rope_base or ROPE_BASE
    stored = stored | {"rope_theta": base, "query_pre_attn_scalar": a.head_size}
    if a.window:
        return stored | {
            "layer_types": ["sliding_attention"] * a.layers,
            "rope_local_base_freq": base,
        }
    return without(stored, "sliding_window") | {"layer_types": ["full_attention"] * a.layers}


FAMILY = dataclasses.replace(
    llama.FAMILY,
    traits=llama.FAMILY.traits
    | dict.fromkeys(words("head_norm branch_norm gain_offset scaled_embedding tied"), True)
    | {"activation": "gelu_tanh"},
    model_type="gemma3_text",
    classes=("Gemma3ForCausalLM", "Gemma3TextForSequenceClassification", "Gemma3TextModel"),
    tagger=None,
    tokenizer="Gemma",
    keys=qwen3.FAMILY.keys
    | usual_keys(context=131072, width=2304, layers=26, heads=8, hidden=9216, vocab=262208)
    | {"kv_heads": ("num_key_value_heads", 4), "head_size": ("head_dim", 256)}
    | {"activation": ("hidden_activation", "gelu_pytorch_tanh"), "window": ("sliding_window", 4096)}
    | {"score_width": ("query_pre_attn_scalar", 256)},
    fixed=dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping"))
    | {"use_bidirectional_attention": False, "partial_rotary_factor": 1},
    inert=("attention_dropout", "cache_implementation"),
    derived=words(
        "rope_parameters rope_scaling rope_theta rope_local_base_freq layer_types "
        "sliding_window_pattern"
    ),
    read=_read,
    write=_write,
    names=qwen3.FAMILY.names
    | in_blocks(
        "layers",
        {
            "attention_out_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_out_norm": "post_feedforward_layernorm",
        },
    ),
    gguf=Gguf("gemma3", attention_bias=False, full_every=6),
)
