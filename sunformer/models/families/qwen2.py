"""Qwen2 and Qwen2.5: Llama with QKV biases, and perhaps a sliding window in the later layers."""

import dataclasses

from sunformer.errors import UserError
from sunformer.json_settings import checked, without
from sunformer.models.architecture import Architecture
from sunformer.models.families import llama
from sunformer.models.families.family import Fields, Gguf, HubConfig, full_layers, usual_keys, words


def _read(stored: HubConfig, fields: Fields) -> Fields:
    rope = llama.FAMILY.read(stored, fields)
    window = None
    if checked(stored, "use_sliding_window", False):
        window = checked({"sliding_window": 4096} | stored, "sliding_window", None)
    first = checked(stored, "max_window_layers", 28, least=0) if window else fields["layers"]
    full = full_layers(stored, fields["layers"], lambda number: number < first)
    if len(full) == fields["layers"]:
        return rope
    if not window:
        raise UserError("layer_types has 'sliding_attention', which needs use_sliding_window")
    return rope | {"window": window, "full_layers": full}


def _write(a: Architecture, stored: HubConfig) -> HubConfig:
    stored = llama.FAMILY.write(a, stored)
    if not a.window or stored.get("use_sliding_window"):
        return stored
    return stored | {"use_sliding_window": True, "sliding_window": a.window, "max_window_layers": 0}


def _as_llama(a: Architecture) -> Architecture | None:
    """Returns the equivalent Llama, or None with a sliding window, which Llama lacks.

    Llama has a bias on attention's output too, which is then zero.
    """
    if a.window:
        return None
    return dataclasses.replace(a, family="llama", attention_out_bias=True)


FAMILY = dataclasses.replace(
    llama.FAMILY,
    traits=llama.FAMILY.traits | {"attention_bias": True, "attention_out_bias": False},
    classes=("Qwen2ForCausalLM", "Qwen2ForSequenceClassification", "Qwen2Model"),
    tagger=("Qwen2ForTokenClassification", "score"),
    tokenizer="Qwen2",
    insists=True,
    equivalent=_as_llama,
    keys=without(llama.FAMILY.keys, "attention_bias", "mlp_bias")
    | usual_keys(context=32768, width=4096, layers=32, heads=32, hidden=22016, vocab=151936),
    inert=("attention_dropout", "use_mrope"),
    derived=llama.FAMILY.derived
    + words("use_sliding_window sliding_window max_window_layers layer_types"),
    read=_read,
    write=_write,
    gguf=Gguf("qwen2", ("silu",)),
)
