"""GPT-2: learned positions, pre-norm, and tied embeddings."""

from sunformer.config.fields import ModelConfig
from sunformer.models.families.family import (
    BIASES,
    SCORE,
    Family,
    Fields,
    Gguf,
    Value,
    in_blocks,
    usual_aliases,
    words,
)

INERT = words(
    "attn_pdrop embd_pdrop resid_pdrop n_ctx summary_activation summary_first_dropout "
    "summary_last_dropout summary_proj_to_labels summary_type summary_use_proj"
)


def keys(
    *, context: int, width: int, layers: int, heads: int, vocab: int
) -> dict[str, tuple[str, Value]]:
    return {
        "context": ("n_positions", context),
        "width": ("n_embd", width),
        "layers": ("n_layer", layers),
        "heads": ("n_head", heads),
        "vocab_size": ("vocab_size", vocab),
        "feed_forward": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "epsilon": ("layer_norm_epsilon", 1e-5),
    }


def _from_scratch(config: ModelConfig, _: int) -> Fields:
    return {**dict.fromkeys(BIASES, config.bias), "norm": "post" if config.post_norm else "pre"}


FAMILY = Family(
    traits={},
    options=("kv_heads", "bias", "post_norm"),
    from_scratch=_from_scratch,
    classes=("GPT2LMHeadModel", "GPT2ForSequenceClassification", "GPT2Model"),
    tagger=("GPT2ForTokenClassification", "classifier"),
    tokenizer="GPT2",
    keys=keys(context=1024, width=768, layers=12, heads=12, vocab=50257),
    aliases=usual_aliases("n_embd", "n_layer", "n_head")
    | {"max_position_embeddings": "n_positions"},
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    inert=(*INERT, "reorder_and_upcast_attn", "hidden_dropout"),
    prefix="transformer.",
    names={"token_embedding": "~wte", "position_embedding": "~wpe", "final_norm": "~ln_f"}
    | in_blocks("h", {"attention/qkv": "attn.c_attn", "attention/out": "attn.c_proj"})
    | in_blocks("h", {"mlp/hidden": "mlp.c_fc", "mlp/out": "mlp.c_proj"})
    | in_blocks("h", {"attention_norm": "ln_1", "mlp_norm": "ln_2"})
    | {"head/projection": "lm_head"},
    classifier=SCORE,
    transposed=False,
    gguf=Gguf("gpt2"),
)
