"""BLOOM: ALiBi, and a norm after the embedding."""

from sunformer.json_settings import checked, require, without
from sunformer.models.families.family import (
    SCORE,
    Family,
    Fields,
    Gguf,
    HubConfig,
    in_blocks,
    words,
)


def _read(stored: HubConfig, _: Fields) -> Fields:
    if checked(stored, "pretraining_tp", 1) > 1:
        require("slow_but_exact", bool(stored.get("slow_but_exact")), [False])  # it drops biases
    return {}


FAMILY = Family(
    traits={"positions": "alibi", "embedding_norm": True, "activation": "gelu_tanh"},
    classes=("BloomForCausalLM", "BloomForSequenceClassification", "BloomModel"),
    tagger=("BloomForTokenClassification", "classifier"),
    keys={"width": ("hidden_size", 64), "layers": ("n_layer", 2), "heads": ("n_head", 8)}
    | {"vocab_size": ("vocab_size", 250880), "epsilon": ("layer_norm_epsilon", 1e-5)},
    aliases={"n_embed": "hidden_size", "num_hidden_layers": "n_layer"}
    | {"num_attention_heads": "n_head"},
    fixed={"apply_residual_connection_post_layernorm": False},
    inert=words(
        "attention_dropout hidden_dropout attention_softmax_in_fp32 bias_dropout_fusion n_inner "
        "masked_softmax_fusion offset_alibi seq_length skip_bias_add skip_bias_add_qkv"
    ),
    derived=("pretraining_tp", "slow_but_exact"),
    read=_read,
    write=lambda _, stored: without(stored, "slow_but_exact"),
    prefix="transformer.",
    names={"token_embedding": "~word_embeddings", "embedding_norm": "~word_embeddings_layernorm"}
    | {"final_norm": "~ln_f", "head/projection": "lm_head"}
    | in_blocks(
        "h",
        {
            "attention_norm": "input_layernorm",
            "attention/qkv": "self_attention.query_key_value",
            "attention/out": "self_attention.dense",
            "mlp_norm": "post_attention_layernorm",
            "mlp/hidden": "mlp.dense_h_to_4h",
            "mlp/out": "mlp.dense_4h_to_h",
        },
    ),
    classifier=SCORE,
    qkv_by_head=True,
    gguf=Gguf("bloom"),
)
