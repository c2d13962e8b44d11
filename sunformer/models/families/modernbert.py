"""ModernBERT: a pre-norm encoder with RoPE, GeGLU, and a sliding window in two layers of three."""

from sunformer.config.fields import ModelConfig
from sunformer.errors import UserError
from sunformer.json_settings import checked, require
from sunformer.models.architecture import Architecture
from sunformer.models.families import llama
from sunformer.models.families.family import (
    ACTIVATIONS,
    NO_BIAS,
    Family,
    Fields,
    HubConfig,
    full_layers,
    in_blocks,
    usual_keys,
    words,
)
from sunformer.models.positions import ROPE_BASE

_FULL_EVERY = 3
_HEAD = {"head/dense": "head.dense", "head/norm": "head.norm"}


def _from_scratch(config: ModelConfig, _: int) -> Fields:
    return {"full_layers": tuple(range(0, config.layers, _FULL_EVERY))}


def _read(stored: HubConfig, fields: Fields) -> Fields:
    require("classifier_pooling", fields["classifier_pooling"], ["cls", "mean"])
    require("head_dim", stored.get("head_dim"), [None, fields["head_size"]])
    activation = stored.get("classifier_activation", "gelu")
    require("classifier_activation", activation, ACTIVATIONS)
    if stored.get("local_rope_theta", ROPE_BASE) is None:  # Transformers 5 cannot run it
        raise UserError("local_rope_theta=None is not supported; give it global_rope_theta's value")

    every = checked(stored, "global_attn_every_n_layers", _FULL_EVERY)
    # These are how many keys a query sees on both sides together, and on each.
    both_sides = checked(stored, "local_attention", 128, least=0)
    each_side = checked(stored, "sliding_window", both_sides // 2, least=0)
    scaling = checked(stored, "rope_scaling", {})
    full = {"rope_theta": checked(stored, "global_rope_theta", 160_000.0)}
    sliding = {"rope_theta": checked(stored, "local_rope_theta", ROPE_BASE)}
    return {
        "transform": ACTIVATIONS[activation],
        "window": each_side + 1,
        "full_layers": full_layers(stored, fields["layers"], lambda n: n % every == 0),
        "frequencies": llama.layer_frequencies(stored, fields, "full_attention", full, scaling),
        "window_frequencies": llama.layer_frequencies(
            stored, fields, "sliding_attention", sliding, scaling
        ),
    }


def _write(a: Architecture, stored: HubConfig) -> HubConfig:
    if a.window_frequencies:  # it came with a config.json, whose settings are kept
        return stored
    base = a.rope_base or ROPE_BASE
    stored = stored | {"global_rope_theta": base, "local_rope_theta": base}
    stored |= {"cls_token_id": None, "sep_token_id": None}  # the defaults are of another tokenizer
    if not a.window:
        return stored | {"global_attn_every_n_layers": 1}
    return stored | {"global_attn_every_n_layers": _FULL_EVERY, "local_attention": 2 * a.window - 2}


FAMILY = Family(
    traits={"causal": False, "positions": "rotary", "embedding_norm": True}
    | {"skips_first_norm": True, "gated": True, "fused_gate": True, **NO_BIAS}
    | {"transform": "gelu", "dense_bias": False, "shared_transform": True, "head_bias": True},
    from_scratch=_from_scratch,
    classes=("ModernBertForMaskedLM", "ModernBertForSequenceClassification", "ModernBertModel"),
    tagger=("ModernBertForTokenClassification", "classifier"),
    insists=True,
    keys=usual_keys(context=8192, width=768, layers=22, heads=12, hidden=1152, vocab=50368)
    | {"activation": ("hidden_activation", "gelu"), "epsilon": ("norm_eps", 1e-5)}
    | {name: (name, False) for name in NO_BIAS}
    | {"head_bias": ("decoder_bias", True), "dense_bias": ("classifier_bias", False)}
    | {"classifier_pooling": ("classifier_pooling", "cls")},
    inert=words(
        "attention_dropout embedding_dropout mlp_dropout initializer_cutoff_factor cls_token_id "
        "mask_token_id deterministic_flash_attn reference_compile repad_logits_with_grad "
        "sparse_prediction sparse_pred_ignore_index layer_norm_eps position_embedding_type"
    ),
    derived=words(
        "classifier_activation head_dim layer_types global_attn_every_n_layers local_attention "
        "sliding_window rope_parameters rope_scaling global_rope_theta local_rope_theta"
    ),
    read=_read,
    write=_write,
    prefix="model.",
    names={"token_embedding": "~embeddings.tok_embeddings", "embedding_norm": "~embeddings.norm"}
    | in_blocks(
        "layers",
        {
            "attention_norm": "attn_norm",
            "attention/qkv": "attn.Wqkv",
            "attention/out": "attn.Wo",
            "mlp_norm": "mlp_norm",
            "mlp/gate_up": "mlp.Wi",
            "mlp/out": "mlp.Wo",
        },
    )
    | {"final_norm": "~final_norm", **_HEAD, "head/projection": "decoder"},
    classifier=_HEAD | {"head/projection": "classifier"},
    unused=(r"^decoder\.",),
)
