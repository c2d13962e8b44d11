"""T5: an encoder-decoder with a relative position bias. From scratch it is the gated kind."""

from sunformer.config.fields import ModelConfig
from sunformer.json_settings import checked, require, without
from sunformer.models.architecture import Architecture
from sunformer.models.families.family import (
    ACTIVATIONS,
    NO_BIAS,
    Family,
    Fields,
    Gguf,
    HubConfig,
    hub_activation,
    in_blocks,
    usual_aliases,
    words,
)


def _from_scratch(config: ModelConfig, pad: int) -> Fields:
    gated = {"activation": "gelu_tanh", "gated": True, "tied": False}
    return gated | {"encoder_layers": config.layers, "start_token": pad}


def _read(stored: HubConfig, fields: Fields) -> Fields:
    kind = stored.get("feed_forward_proj", "relu")
    require("feed_forward_proj", kind, [x + y for x in ("", "gated-") for y in ACTIVATIONS])
    activation = "gelu_new" if kind == "gated-gelu" else kind.split("-")[-1]
    activation = stored.get("dense_act_fn", activation)
    require("dense_act_fn", activation, ACTIVATIONS)
    return {
        "layers": fields.get("layers", fields["encoder_layers"]),
        "gated": checked(stored, "is_gated_act", kind.startswith("gated-")),
        "activation": ACTIVATIONS[activation],
        "scaled_output": bool(stored.get("scale_decoder_outputs", fields["tied"])),
    }


def _write(a: Architecture, stored: HubConfig) -> HubConfig:
    kind = ("gated-" if a.gated else "") + hub_activation(a)
    return without(stored, "dense_act_fn", "is_gated_act") | {
        "feed_forward_proj": "gated-gelu" if kind == "gated-gelu_new" else kind,
        "scale_decoder_outputs": a.scaled_output,
    }


def _stack(ours: str, theirs: str, attentions: dict[str, str]) -> dict[str, str]:
    """Returns the table of weight names of the encoder or the decoder."""
    names, last = {}, f"layer.{len(attentions)}"
    for number, (branch, module) in enumerate(attentions.items()):
        names[f"{branch}_norm"] = f"layer.{number}.layer_norm"
        for layer in ("qkv", "q", "kv", "out"):
            parts = (f"layer.{number}.{module}.{x}" for x in ("o" if layer == "out" else layer))
            names[f"{branch}/{layer}"] = " ".join(parts)
    for layer, name in (("hidden", "wi"), ("gate", "wi_0"), ("up", "wi_1"), ("out", "wo")):
        names[f"mlp/{layer}"] = f"{last}.DenseReluDense.{name}"
    first_attention = f"~{theirs}.block.0.layer.0.SelfAttention"
    return {
        f"{ours}final_norm": f"~{theirs}.final_layer_norm",
        f"{ours}distance_embedding": f"{first_attention}.relative_attention_bias",
    } | in_blocks(f"{theirs}.block", names | {"mlp_norm": f"{last}.layer_norm"}, f"{ours}blocks")


_NAMES = (
    {"token_embedding": "~shared", "head/projection": "lm_head"}
    | _stack("encoder/", "encoder", {"attention": "SelfAttention"})
    | _stack("", "decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"})
)

FAMILY = Family(
    traits={"positions": "buckets", "rms": True, "epsilon": 1e-6, "scaled_scores": False} | NO_BIAS,
    from_scratch=_from_scratch,
    classes=("T5ForConditionalGeneration", "", "T5WithLMHeadModel", "T5Model"),
    tokenizer="T5",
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
    aliases=usual_aliases("d_model", "num_layers", "num_heads") | {"head_dim": "d_kv"},
    fixed={"is_encoder_decoder": True, "is_causal": None},
    inert=words("dropout_rate initializer_factor is_decoder n_positions"),
    derived=words("feed_forward_proj dense_act_fn is_gated_act scale_decoder_outputs"),
    read=_read,
    write=_write,
    prefix="",
    names=_NAMES,
    classifier={},
    embedding_copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    unused=(r"EncDecAttention\.relative_attention_bias\.weight$",),
    gguf=Gguf("t5", ungated_activations=("relu",)),
)
