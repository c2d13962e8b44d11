"""GPT-J: attention and MLP in parallel, and RoPE on part of each head."""

from sunformer.json_settings import checked, require
from sunformer.models.families import gpt2
from sunformer.models.families.family import SCORE, Family, Fields, HubConfig, in_blocks
from sunformer.models.positions import rope_inverse_frequencies


def _read(stored: HubConfig, fields: Fields) -> Fields:
    size = checked({"rotary_dim": 64} | stored, "rotary_dim", fields["head_size"])
    require("rotary_dim", size, range(2, fields["head_size"] + 1, 2))
    return {"frequencies": tuple(rope_inverse_frequencies(size).tolist())}


FAMILY = Family(
    traits={"positions": "rotary", "interleaved": True, "norm": "parallel", "tied": False}
    | {"activation": "gelu_tanh", "attention_bias": False, "head_bias": True},
    classes=("GPTJForCausalLM", "GPTJForSequenceClassification", "GPTJModel"),
    tokenizer="GPT2",
    keys=gpt2.keys(context=2048, width=4096, layers=28, heads=16, vocab=50400),
    aliases=gpt2.FAMILY.aliases,
    inert=(*gpt2.INERT, "rotary", "scale_attn_weights"),
    derived=("rotary_dim",),
    read=_read,
    write=lambda a, stored: stored | {"rotary_dim": 2 * len(a.frequencies)},
    prefix="transformer.",
    names={"token_embedding": "~wte", "final_norm": "~ln_f", "head/projection": "lm_head"}
    | in_blocks("h", {"attention/qkv": "attn.q_proj attn.k_proj attn.v_proj"})
    | in_blocks("h", {"attention_norm": "ln_1", "attention/out": "attn.out_proj"})
    | in_blocks("h", {"mlp/hidden": "mlp.fc_in", "mlp/out": "mlp.fc_out"}),
    classifier=SCORE,
)
