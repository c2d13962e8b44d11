"""The vision transformer (ViT): an encoder of image patches, whose head reads a class token."""

from sunformer.config.fields import ModelConfig
from sunformer.errors import UserError
from sunformer.json_settings import without
from sunformer.models.architecture import Architecture
from sunformer.models.families import bert
from sunformer.models.families.family import Family, Fields, HubConfig, in_blocks, usual_keys, words


def _sizes(image_size: int, patch_size: int, channels: int) -> Fields:
    if image_size % patch_size:
        raise UserError(f"patch_size={patch_size} must divide image_size={image_size}")
    if channels not in (1, 3):
        raise UserError(f"pictures have 1 channel or 3, and not {channels}")
    return {"context": (image_size // patch_size) ** 2 + 1}


def _from_scratch(config: ModelConfig, _: int) -> Fields:
    sizes = {"image_size": config.image_size or 224, "patch_size": config.patch_size or 16}
    sizes["channels"] = config.channels or 3
    return sizes | _sizes(**sizes)


def _read(_: HubConfig, fields: Fields) -> Fields:
    """Returns the context and the vocabulary's size. Its one token is the class token."""
    sizes = _sizes(fields["image_size"], fields["patch_size"], fields["channels"])
    return sizes | {"vocab_size": 1}


def _shapes(a: Architecture) -> dict[str, tuple[int, ...]]:
    return {
        "token_embedding/table": (1, 1, a.width),
        "position_embedding/table": (1, -1, a.width),
        "patch_embedding/kernel": (a.width, a.channels, a.patch_size, a.patch_size),
    }


_KEYS = usual_keys(context=0, width=768, layers=12, heads=12, hidden=3072, vocab=0)

FAMILY = Family(
    traits={"causal": False, "epsilon": 1e-12},
    options=("image_size", "patch_size", "channels"),
    from_scratch=_from_scratch,
    classes=("ViTModel", "ViTForImageClassification"),
    keys=without(_KEYS, "context", "vocab_size")
    | {name: bert.FAMILY.keys[name] for name in ("activation", "epsilon")}
    | {"image_size": ("image_size", 224), "patch_size": ("patch_size", 16)}
    | {"channels": ("num_channels", 3), "head_size": ("head_dim", None)},
    fixed={"qkv_bias": True},
    inert=words(
        "attention_probs_dropout_prob hidden_dropout_prob encoder_stride pooler_act "
        "pooler_output_size"
    ),
    read=_read,
    prefix="vit.",
    names={
        "token_embedding": "~embeddings.cls_token!",
        "position_embedding": "~embeddings.position_embeddings!",
        "patch_embedding": "~embeddings.patch_embeddings.projection",
        "final_norm": "~layernorm",
        "head/projection": "lm_head",
    }
    | in_blocks(
        "encoder.layer",
        {
            "attention_norm": "layernorm_before",
            "attention/qkv": " ".join(f"attention.attention.{x}" for x in words("query key value")),
            "attention/out": "attention.output.dense",
            "mlp_norm": "layernorm_after",
            "mlp/hidden": "intermediate.dense",
            "mlp/out": "output.dense",
        },
    ),
    renamed={
        "encoder.layer.": "layers.",
        "attention.attention.query": "attention.q_proj",
        "attention.attention.key": "attention.k_proj",
        "attention.attention.value": "attention.v_proj",
        "attention.output.dense": "attention.o_proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    },
    shapes=_shapes,
    classifier={"head/projection": "classifier"},
)
