"""Mistral: Llama with no biases, and perhaps with one sliding window for every layer."""

import dataclasses

from sunformer.json_settings import checked, without
from sunformer.models.families import llama
from sunformer.models.families.family import Fields, HubConfig, usual_keys


def _read(stored: HubConfig, fields: Fields) -> Fields:
    window = checked({"sliding_window": 4096} | stored, "sliding_window", None)
    return llama.FAMILY.read(stored, fields) | {"window": window}


FAMILY = dataclasses.replace(
    llama.FAMILY,
    classes=("MistralForCausalLM", "MistralForSequenceClassification", "MistralModel"),
    tagger=("MistralForTokenClassification", "score"),
    insists=True,
    keys=without(llama.FAMILY.keys, "attention_bias", "mlp_bias")
    | usual_keys(context=131072, width=4096, layers=32, heads=32, hidden=14336, vocab=32000)
    | {"kv_heads": ("num_key_value_heads", 8)},
    inert=("attention_dropout",),
    derived=(*llama.FAMILY.derived, "sliding_window"),
    read=_read,
    write=lambda a, stored: llama.FAMILY.write(a, stored) | {"sliding_window": a.window},
)
