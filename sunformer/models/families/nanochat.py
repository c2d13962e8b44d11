"""nanochat: the speedruns' block, with ReLU², QK norm, RMSNorms with no gain, and a softcap."""

import dataclasses

from sunformer.json_settings import checked, without
from sunformer.models.architecture import Architecture
from sunformer.models.families import gpt2, llama
from sunformer.models.families.family import Fields, HubConfig, in_blocks, usual_keys

_SOFTCAP_KEY, _SOFTCAP = "final_logit_softcapping", 15.0


def _read(stored: HubConfig, fields: Fields) -> Fields:
    is_off = stored.get(_SOFTCAP_KEY, _SOFTCAP) is None
    softcap = None if is_off else checked(stored, _SOFTCAP_KEY, _SOFTCAP)
    return llama.FAMILY.read(stored, fields) | {"softcap": softcap}


def _write(a: Architecture, stored: HubConfig) -> HubConfig:
    return llama.FAMILY.write(a, stored) | {_SOFTCAP_KEY: a.softcap}


FAMILY = dataclasses.replace(
    llama.FAMILY,
    traits=llama.FAMILY.traits
    | {"activation": "relu2", "gated": False, "head_norm": True, "embedding_norm": True}
    | {"norm_gain": False, "softcap": _SOFTCAP, "zero_init": True},
    options=gpt2.FAMILY.options,
    from_scratch=gpt2.FAMILY.from_scratch,
    classes=("NanoChatForCausalLM", "", "NanoChatModel"),
    tagger=None,
    keys=without(llama.FAMILY.keys, "mlp_bias")
    | usual_keys(context=2048, width=768, layers=12, heads=6, hidden=8192, vocab=50304)
    | {"activation": ("hidden_act", "relu2")},
    inert=("attention_dropout",),
    derived=(*llama.FAMILY.derived, _SOFTCAP_KEY),
    read=_read,
    write=_write,
    names={"token_embedding": "~embed_tokens", "head/projection": "lm_head"}
    | in_blocks(
        "layers",
        {
            "attention/qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attention/out": "self_attn.o_proj",
            "mlp/hidden": "mlp.fc1",
            "mlp/out": "mlp.fc2",
        },
    ),
    reversed_rope=("q_proj", "k_proj"),
    gguf=None,
)
