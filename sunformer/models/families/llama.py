"""Llama: RoPE, RMSNorm, SwiGLU, and grouped-query attention (GQA)."""

import math

import numpy as np

from sunformer.errors import UserError
from sunformer.json_settings import checked, require, without
from sunformer.models.architecture import Architecture
from sunformer.models.families.family import (
    NO_BIAS,
    SCORE,
    Family,
    Fields,
    Gguf,
    HubConfig,
    in_blocks,
    usual_keys,
    words,
)
from sunformer.models.positions import rope_inverse_frequencies

_ORIGINAL_CONTEXT = "original_max_position_embeddings"


def _frequencies(stored: HubConfig, head_size: int, context: int | None) -> np.ndarray:
    given = checked(stored, "rope_scaling" if stored.get("rope_scaling") else "rope_parameters", {})
    rope = {"rope_theta": stored.get("rope_theta")} | given
    first = checked(rope | stored, _ORIGINAL_CONTEXT, context)
    return rope_frequencies(rope | {_ORIGINAL_CONTEXT: first}, head_size, context)


def rope_frequencies(rope: HubConfig, head_size: int, context: int | None) -> np.ndarray:
    """Returns RoPE's frequencies for one set of `rope_parameters`: plain, linear or Llama 3's."""
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1])
    kind = rope.get("rope_type", rope.get("type", "default"))
    require("rope_type", kind, ["default", "linear", "llama3"])
    plain = rope_inverse_frequencies(head_size, checked(rope, "rope_theta", 1e4))
    factor = checked(rope, "factor", 1.0)
    if kind != "llama3":
        return plain / factor if kind == "linear" else plain
    # Slow pairs are slowed by the factor, fast ones are left, and those between are blended.
    low, high = checked(rope, "low_freq_factor", 1.0), checked(rope, "high_freq_factor", 4.0)
    turns = plain * checked(rope, _ORIGINAL_CONTEXT, context) / (2 * math.pi)
    smooth = np.clip((turns - low) / (high - low), 0, 1)
    return plain * (smooth + (1 - smooth) / factor)


def layer_frequencies(
    stored: HubConfig, fields: Fields, kind: str, defaults: HubConfig, scaling: HubConfig
) -> tuple[float, ...]:
    """Returns RoPE's frequencies for one of the `layer_types`, where each has its own parameters.

    Its entry in `rope_parameters` overrides `defaults`, and `scaling` overrides both.
    """
    given = checked(stored, "rope_parameters", {})
    if given and not any("attention" in x for x in given):
        raise UserError("rope_parameters must be given for full_attention and sliding_attention")
    rope = defaults | checked(given, kind, {"rope_type": "default"}) | scaling
    return tuple(rope_frequencies(rope, fields["head_size"], fields["context"]).tolist())


def _read(stored: HubConfig, fields: Fields) -> Fields:
    frequencies = _frequencies(stored, fields["head_size"], fields["context"])
    return {"frequencies": tuple(frequencies.tolist())}


def _write(a: Architecture, stored: HubConfig) -> HubConfig:
    if a.rope_base:
        return stored | {"rope_theta": a.rope_base}
    # Earlier releases passed over this key, and their runs keep the frequencies that they had.
    fits = np.allclose(_frequencies(stored, a.head_size, a.context), a.frequencies, atol=0)
    return stored if fits else without(stored, _ORIGINAL_CONTEXT)


FAMILY = Family(
    traits={"positions": "rotary", "rms": True, "epsilon": 1e-6, "tied": False}
    | {"activation": "silu", "gated": True, **NO_BIAS},
    options=("kv_heads",),
    classes=("LlamaForCausalLM", "LlamaForSequenceClassification", "LlamaModel"),
    tagger=("LlamaForTokenClassification", "score"),
    keys=usual_keys(context=2048, width=4096, layers=32, heads=32, hidden=11008, vocab=32000)
    | {"kv_heads": ("num_key_value_heads", None), "head_size": ("head_dim", None)}
    | {"activation": ("hidden_act", "silu"), "epsilon": ("rms_norm_eps", 1e-6)}
    | {"attention_bias": ("attention_bias", False), "mlp_bias": ("mlp_bias", False)},
    fixed={"rope_interleaved": False, "partial_rotary_factor": 1},
    inert=words("attention_dropout pretraining_tp is_llama_config max_sequence_length"),
    derived=("rope_parameters", "rope_scaling", "rope_theta", _ORIGINAL_CONTEXT),
    read=_read,
    write=_write,
    prefix="model.",
    names={"token_embedding": "~embed_tokens", "final_norm": "~norm", "head/projection": "lm_head"}
    | in_blocks(
        "layers",
        {
            "attention_norm": "input_layernorm",
            "attention/qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attention/out": "self_attn.o_proj",
            "mlp_norm": "post_attention_layernorm",
            "mlp/gate": "mlp.gate_proj",
            "mlp/up": "mlp.up_proj",
            "mlp/out": "mlp.down_proj",
        },
    ),
    classifier=SCORE,
    gguf=Gguf("llama", ("silu",), interleaved=True),
)
