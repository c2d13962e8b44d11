"""The model families: what sets each apart, and what Hugging Face calls its settings and weights.

In a table of names, `#` is a block's number, and `~` starts a name inside the base model, which a
file may hold with or without the family's prefix. Several names are joined into one of our layers.
"""

import dataclasses
from typing import Any

from sunformer.errors import UserError
from sunformer.models.architecture import Architecture, ModelConfig
from sunformer.models.positions import rotary_frequencies


@dataclasses.dataclass(frozen=True)
class Family:
    classes: tuple[str, ...]  # the language model, the classifier if any, then others that load
    prefix: str
    traits: dict[str, Any]  # fields of the Architecture
    keys: dict[str, tuple[str, Any]]  # by such a field: its key in config.json, and the default
    names: dict[str, str]  # by our layer, or by our parameter
    classifier: dict[str, str]  # the names of that head
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)  # keys with one supported value
    derived: tuple[str, ...] = ()  # other keys that are honoured, and are no one field
    inert: tuple[str, ...] = ()  # keys that cannot change a result: dropout, other heads, relics
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # keys that override others
    # Tensors that a file may hold twice, by the name of the copy, which is the one that is used.
    copies: dict[str, str] = dataclasses.field(default_factory=dict)
    options: tuple[str, ...] = ()  # fields of the ModelConfig that not every family has


def _in_blocks(theirs: str, names: dict[str, str], ours: str = "blocks") -> dict[str, str]:
    return {
        f"{ours}/#/{layer}": " ".join(f"~{theirs}.#.{name}" for name in joined.split())
        for layer, joined in names.items()
    }


def _gpt_keys(context: int, width: int, layers: int, heads: int, vocab: int) -> dict[str, Any]:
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


def _usual_keys(
    *, context: int, width: int, layers: int, heads: int, hidden: int, vocab: int
) -> dict[str, Any]:
    return {
        "context": ("max_position_embeddings", context),
        "width": ("hidden_size", width),
        "layers": ("num_hidden_layers", layers),
        "heads": ("num_attention_heads", heads),
        "feed_forward": ("intermediate_size", hidden),
        "vocab_size": ("vocab_size", vocab),
    }


def _aliases(width: str, layers: str, heads: str) -> dict[str, str]:
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_GPT_ALIASES = _aliases("n_embd", "n_layer", "n_head") | {"max_position_embeddings": "n_positions"}
_GPT_INERT = _words(
    "attn_pdrop embd_pdrop resid_pdrop n_ctx summary_activation summary_first_dropout "
    "summary_last_dropout summary_proj_to_labels summary_type summary_use_proj"
)
_SCORE = {"head/projection": "score"}
_NO_BIAS = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), False)

GPT2 = Family(
    ("GPT2LMHeadModel", "GPT2ForSequenceClassification", "GPT2Model"),
    "transformer.",
    traits={},
    keys=_gpt_keys(1024, 768, 12, 12, 50257),
    names={"token_embedding": "~wte", "position_embedding": "~wpe", "final_norm": "~ln_f"}
    | _in_blocks("h", {"attention/qkv": "attn.c_attn", "attention/out": "attn.c_proj"})
    | _in_blocks("h", {"mlp/hidden": "mlp.c_fc", "mlp/out": "mlp.c_proj"})
    | _in_blocks("h", {"attention_norm": "ln_1", "mlp_norm": "ln_2"})
    | {"head/projection": "lm_head"},
    classifier=_SCORE,
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    inert=(*_GPT_INERT, "reorder_and_upcast_attn", "hidden_dropout"),
    aliases=_GPT_ALIASES,
    options=("kv_heads", "bias", "post_norm"),
)

LLAMA = Family(
    ("LlamaForCausalLM", "LlamaForSequenceClassification", "LlamaModel"),
    "model.",
    traits={"positions": "rotary", "rms": True, "epsilon": 1e-6, "tied": False}
    | {"activation": "silu", "gated": True, **_NO_BIAS},
    keys=_usual_keys(context=2048, width=4096, layers=32, heads=32, hidden=11008, vocab=32000)
    | {"kv_heads": ("num_key_value_heads", None), "head_size": ("head_dim", None)}
    | {"activation": ("hidden_act", "silu"), "epsilon": ("rms_norm_eps", 1e-6)}
    | {"attention_bias": ("attention_bias", False), "mlp_bias": ("mlp_bias", False)},
    names={"token_embedding": "~embed_tokens", "final_norm": "~norm", "head/projection": "lm_head"}
    | _in_blocks(
        "layers",
        {
            "attention_norm": "input_layernorm",
            "attention/qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attention/out": "self_attn.o_proj",
            "mlp_norm": "post_attention_layernorm",
            "mlp/hidden": "mlp.gate_proj",  # the one that goes through the activation
            "mlp/gate": "mlp.up_proj",
            "mlp/out": "mlp.down_proj",
        },
    ),
    classifier=_SCORE,
    fixed={"rope_interleaved": False, "partial_rotary_factor": 1},
    derived=_words("rope_parameters rope_scaling rope_theta original_max_position_embeddings"),
    inert=_words("attention_dropout pretraining_tp is_llama_config max_sequence_length"),
    options=("kv_heads",),
)

GPTJ = Family(
    ("GPTJForCausalLM", "GPTJForSequenceClassification", "GPTJModel"),
    "transformer.",
    traits={"positions": "rotary", "interleaved": True, "norm": "parallel", "tied": False}
    | {"activation": "gelu_tanh", "attention_bias": False, "head_bias": True},
    keys=_gpt_keys(2048, 4096, 28, 16, 50400),
    names={"token_embedding": "~wte", "final_norm": "~ln_f", "head/projection": "lm_head"}
    | _in_blocks("h", {"attention/qkv": "attn.q_proj attn.k_proj attn.v_proj"})
    | _in_blocks("h", {"attention_norm": "ln_1", "attention/out": "attn.out_proj"})
    | _in_blocks("h", {"mlp/hidden": "mlp.fc_in", "mlp/out": "mlp.fc_out"}),
    classifier=_SCORE,
    derived=("rotary_dim",),
    inert=(*_GPT_INERT, "rotary", "scale_attn_weights"),
    aliases=_GPT_ALIASES,
)

BLOOM = Family(
    ("BloomForCausalLM", "BloomForSequenceClassification", "BloomModel"),
    "transformer.",
    traits={"positions": "alibi", "embedding_norm": True, "activation": "gelu_tanh"},
    keys={"width": ("hidden_size", 64), "layers": ("n_layer", 2), "heads": ("n_head", 8)}
    | {"vocab_size": ("vocab_size", 250880), "epsilon": ("layer_norm_epsilon", 1e-5)},
    names={"token_embedding": "~word_embeddings", "embedding_norm": "~word_embeddings_layernorm"}
    | {"final_norm": "~ln_f", "head/projection": "lm_head"}
    | _in_blocks(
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
    classifier=_SCORE,
    fixed={"apply_residual_connection_post_layernorm": False},
    derived=("pretraining_tp", "slow_but_exact"),
    inert=_words(
        "attention_dropout hidden_dropout attention_softmax_in_fp32 bias_dropout_fusion n_inner "
        "masked_softmax_fusion offset_alibi seq_length skip_bias_add skip_bias_add_qkv"
    ),
    aliases={"n_embed": "hidden_size", "num_hidden_layers": "n_layer"}
    | {"num_attention_heads": "n_head"},
)

_ENCODER = {"causal": False, "norm": "post", "embedding_norm": True, "final_norm": False}
_ENCODER_TRAITS = _ENCODER | {"epsilon": 1e-12, "head_bias": True, "transform": "gelu"}
_ENCODER_EMBEDDINGS = {
    "token_embedding": "~embeddings.word_embeddings",
    "position_embedding": "~embeddings.position_embeddings",
    "type_embedding": "~embeddings.token_type_embeddings",
    "embedding_norm": "~embeddings.LayerNorm",
}

BERT = Family(
    ("BertForMaskedLM", "BertForSequenceClassification", "BertModel", "BertForPreTraining"),
    "bert.",
    traits=_ENCODER_TRAITS | {"token_types": 2, "pooler": "tanh"},
    keys=_usual_keys(context=512, width=768, layers=12, heads=12, hidden=3072, vocab=30522)
    | {"activation": ("hidden_act", "gelu"), "epsilon": ("layer_norm_eps", 1e-12)}
    | {"token_types": ("type_vocab_size", 2)},
    names=_ENCODER_EMBEDDINGS
    | _in_blocks(
        "encoder.layer",
        {
            "attention/qkv": "attention.self.query attention.self.key attention.self.value",
            "attention/out": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "mlp/hidden": "intermediate.dense",
            "mlp/out": "output.dense",
            "mlp_norm": "output.LayerNorm",
        },
    )
    | {
        "head/dense": "cls.predictions.transform.dense",
        "head/norm": "cls.predictions.transform.LayerNorm",
        "head/projection": "cls.predictions.decoder",
        "head/projection/bias": "cls.predictions",
    },
    classifier={"head/dense": "~pooler.dense", "head/projection": "classifier"},
    fixed={"position_embedding_type": "absolute", "is_decoder": False},
    inert=_words(
        "attention_probs_dropout_prob hidden_dropout_prob embedding_size directionality "
        "pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head "
        "pooler_type"
    ),
    copies={"cls.predictions.decoder.bias": "cls.predictions.bias"},
)

ROBERTA = dataclasses.replace(
    BERT,
    classes=("RobertaForMaskedLM", "RobertaForSequenceClassification", "RobertaModel"),
    prefix="roberta.",
    keys=BERT.keys | {"vocab_size": ("vocab_size", 50265)},
    copies={"lm_head.decoder.bias": "lm_head.bias"},
    names=BERT.names
    | {"head/dense": "lm_head.dense", "head/norm": "lm_head.layer_norm"}
    | {"head/projection": "lm_head.decoder", "head/projection/bias": "lm_head"},
    classifier={"head/dense": "classifier.dense", "head/projection": "classifier.out_proj"},
)

DISTILBERT = Family(
    ("DistilBertForMaskedLM", "DistilBertForSequenceClassification", "DistilBertModel"),
    "distilbert.",
    traits=_ENCODER_TRAITS | {"pooler": "relu"},
    keys={"width": ("dim", 768), "layers": ("n_layers", 6), "heads": ("n_heads", 12)}
    | {"feed_forward": ("hidden_dim", 3072), "activation": ("activation", "gelu")}
    | {"context": ("max_position_embeddings", 512), "vocab_size": ("vocab_size", 30522)},
    names=_ENCODER_EMBEDDINGS
    | _in_blocks(
        "transformer.layer",
        {
            "attention/qkv": "attention.q_lin attention.k_lin attention.v_lin",
            "attention/out": "attention.out_lin",
            "attention_norm": "sa_layer_norm",
            "mlp/hidden": "ffn.lin1",
            "mlp/out": "ffn.lin2",
            "mlp_norm": "output_layer_norm",
        },
    )
    | {"head/dense": "vocab_transform", "head/norm": "vocab_layer_norm"}
    | {"head/projection": "vocab_projector"},
    classifier={"head/dense": "pre_classifier", "head/projection": "classifier"},
    inert=_words(
        "attention_dropout dropout qa_dropout seq_classif_dropout sinusoidal_pos_embds tie_weights_"
    ),
    aliases=_aliases("dim", "n_layers", "n_heads"),
)


def _t5_stack(ours: str, theirs: str, attentions: dict[str, str]) -> dict[str, str]:
    names, last = {}, f"layer.{len(attentions)}"
    for number, (branch, module) in enumerate(attentions.items()):
        names[f"{branch}_norm"] = f"layer.{number}.layer_norm"
        for layer in ("qkv", "q", "kv", "out"):
            parts = (f"layer.{number}.{module}.{x}" for x in ("o" if layer == "out" else layer))
            names[f"{branch}/{layer}"] = " ".join(parts)
    for layer, name in (("hidden", "wi_0"), ("gate", "wi_1"), ("out", "wo")):
        names[f"mlp/{layer}"] = f"{last}.DenseReluDense.{name}"
    first_attention = f"~{theirs}.block.0.layer.0.SelfAttention"
    return {
        f"{ours}final_norm": f"~{theirs}.final_layer_norm",
        f"{ours}distance_embedding": f"{first_attention}.relative_attention_bias",
    } | _in_blocks(f"{theirs}.block", names | {"mlp_norm": f"{last}.layer_norm"}, f"{ours}blocks")


T5 = Family(
    ("T5ForConditionalGeneration", "", "T5WithLMHeadModel", "T5Model"),
    "",
    traits={"positions": "buckets", "rms": True, "epsilon": 1e-6, "scaled_scores": False}
    | {"activation": "gelu_tanh", "gated": True, "tied": False, **_NO_BIAS},
    keys={
        "width": ("d_model", 512),
        "encoder_layers": ("num_layers", 6),
        "layers": ("num_decoder_layers", None),
        "heads": ("num_heads", 8),
        "head_size": ("d_kv", 64),
        "feed_forward": ("d_ff", 2048),
        "vocab_size": ("vocab_size", 32128),
        "epsilon": ("layer_norm_epsilon", 1e-6),
        "buckets": ("relative_attention_num_buckets", 32),
        "max_distance": ("relative_attention_max_distance", 128),
        "start_token": ("decoder_start_token_id", 0),
    },
    names={"token_embedding": "~shared", "head/projection": "lm_head"}
    | _t5_stack("encoder/", "encoder", {"attention": "SelfAttention"})
    | _t5_stack(
        "", "decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}
    ),
    classifier={},
    fixed={"is_encoder_decoder": True, "is_causal": None},
    derived=_words("feed_forward_proj dense_act_fn is_gated_act scale_decoder_outputs"),
    inert=_words("dropout_rate initializer_factor is_decoder n_positions"),
    aliases=_aliases("d_model", "num_layers", "num_heads") | {"head_dim": "d_kv"},
)

FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "gptj": GPTJ, "bloom": BLOOM, "t5": T5}
FAMILIES |= {"bert": BERT, "roberta": ROBERTA, "distilbert": DISTILBERT}


def with_usual_sizes(family: str, fields: dict[str, Any]) -> Architecture:
    """A family's traits under `fields`, in which a size that is None follows from the others."""
    width, heads = fields["width"], fields["heads"]
    usual = {"kv_heads": heads, "head_size": width // heads, "feed_forward": 4 * width}
    given = {name: value for name, value in fields.items() if value is not None}
    return Architecture(family, **(FAMILIES[family].traits | usual | given))


def from_scratch(config: ModelConfig, pad: int = 0) -> Architecture:
    """The architecture of a config whose `vocab_size` is known. `pad` is the tokenizer's."""
    family = FAMILIES[config.family]
    for option in sorted(set(GPT2.options) - set(family.options)):
        if getattr(config, option):
            raise UserError(f"the {config.family} family has no option model.{option}; unset it")
    names = "layers width heads kv_heads feed_forward vocab_size dropout remat block"
    names += " experts experts_per_token capacity_factor balance_weight z_weight"
    fields = {name: getattr(config, name) for name in names.split()}
    fields["context"] = config.seq_len if "context" in family.keys else None
    if family is GPT2:
        fields |= dict.fromkeys(_NO_BIAS, config.bias)
        fields["norm"] = "post" if config.post_norm else "pre"
    if family.traits.get("positions") == "rotary":
        if (size := config.width // config.heads) % 2:
            raise UserError(f"rotary positions need model.width / model.heads even, got {size}")
        fields["frequencies"] = tuple(rotary_frequencies(size).tolist())
    if family is T5:
        fields |= {"encoder_layers": config.layers, "start_token": pad}
    if family is ROBERTA:
        fields |= {"first_position": pad + 1, "pad_token": pad}
    return with_usual_sizes(config.family, fields)
