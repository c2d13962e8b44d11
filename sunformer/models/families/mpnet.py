"""MPNet: RoBERTa without token types, and with a relative position bias that all layers share."""

import dataclasses

from sunformer.json_settings import without
from sunformer.models.architecture import Architecture
from sunformer.models.families import bert, roberta
from sunformer.models.families.family import in_blocks

# Transformers' positions pass over this token, whatever `pad_token_id` says.
_POSITIONS = {"pad_token": 1, "first_position": 2}

FAMILY = dataclasses.replace(
    roberta.FAMILY,
    traits=bert.ENCODER | _POSITIONS | {"relative_bias": True, "pooler": "tanh"},
    from_scratch=lambda _config, _pad_token: {},
    classes=("MPNetForMaskedLM", "MPNetForSequenceClassification", "MPNetModel"),
    tagger=("MPNetForTokenClassification", "classifier"),
    tokenizer="MPNet",
    keys=without(bert.FAMILY.keys, "token_types") | {"vocab_size": ("vocab_size", 30527)},
    # Transformers sorts distances into 32 buckets, however many rows their table has.
    fixed={"relative_attention_num_buckets": Architecture.buckets, "is_decoder": False},
    inert=("attention_probs_dropout_prob", "hidden_dropout_prob", "embedding_size"),
    read=lambda _, fields: {"context": fields["context"] - fields["first_position"]},
    prefix="mpnet.",
    names=roberta.FAMILY.names
    | {"distance_embedding": "~encoder.relative_attention_bias"}
    | in_blocks(
        "encoder.layer",
        {
            "attention/qkv": "attention.attn.q attention.attn.k attention.attn.v",
            "attention/out": "attention.attn.o",
            "attention_norm": "attention.LayerNorm",
        },
    ),
    gguf=None,
)
