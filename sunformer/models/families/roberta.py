"""RoBERTa: BERT, with positions that start after the pad token's id and pass over padding."""

import dataclasses

from sunformer.json_settings import checked
from sunformer.models.families import bert
from sunformer.models.families.family import Fields, HubConfig


def _after(pad: int) -> Fields:
    return {"pad_token": pad, "first_position": pad + 1}


def _read(stored: HubConfig, fields: Fields) -> Fields:
    pad = checked(stored, "pad_token_id", 1, least=0)
    return _after(pad) | {"context": fields["context"] - pad - 1}


FAMILY = dataclasses.replace(
    bert.FAMILY,
    from_scratch=lambda _, pad: _after(pad),
    classes=("RobertaForMaskedLM", "RobertaForSequenceClassification", "RobertaModel"),
    tagger=("RobertaForTokenClassification", "classifier"),
    tokenizer="Roberta",
    keys=bert.FAMILY.keys | {"vocab_size": ("vocab_size", 50265)},
    read=_read,
    prefix="roberta.",
    names=bert.FAMILY.names
    | {"head/dense": "lm_head.dense", "head/norm": "lm_head.layer_norm"}
    | {"head/projection": "lm_head.decoder", "head/projection/bias": "lm_head"},
    classifier={"head/dense": "classifier.dense", "head/projection": "classifier.out_proj"},
    copies={"lm_head.decoder.bias": "lm_head.bias"},
)
