"""Between an Architecture and the config.json of Hugging Face's format.

Each key that Transformers reads is honoured, has one supported value, or cannot change a result.
The tables here are of the keys that all families share, and a `Family` adds its own.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.families import FAMILIES, Family, with_usual_sizes
from sunformer.models.positions import rotary_frequencies

Stored = dict[str, Any]

_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "silu": "silu", "relu": "relu"}
_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}
_FIXED: Stored = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "quantization_config": None,
    "auto_map": None,  # it names code in the repository
    "transformers_weights": None,  # it names another file of weights
    "pruned_heads": {},
    "problem_type": "single_label_classification",
    "function_to_apply": "softmax",
    "per_layer_config": {},
    # Transformers' cache obeys these, whatever the family.
    "sliding_window": None,
    "attention_chunk_size": None,
    "layer_types": None,
    "num_kv_shared_layers": 0,
}
_DERIVED = {"model_type", "architectures", "tie_word_embeddings", "id2label", "num_labels"}
_DERIVED |= {"pad_token_id", "eos_token_id", "tokenizer_class"}
_INERT = {"bos_token_id", "sep_token_id", "unk_token_id", "label2id", "use_cache"}
_INERT |= {"initializer_range", "classifier_dropout", "chunk_size_feed_forward"}
# These say how a model was saved or how to call it. The precision is the policy's to choose, and
# the search `generate`'s.
_ABOUT_CALLS = """
    transformers_version dtype torch_dtype attn_implementation return_dict output_attentions
    output_hidden_states output_past gradient_checkpointing finetuning_task task_specific_params
    transformers.js_config prefix decoder_start_token_id max_length min_length do_sample num_beams
    early_stopping temperature top_k top_p typical_p repetition_penalty length_penalty
    no_repeat_ngram_size bad_words_ids num_return_sequences forced_bos_token_id forced_eos_token_id
"""


def fixed_keys(family: Family) -> Stored:
    return _FIXED | {"is_causal": family.traits.get("causal", True)} | family.fixed


def honoured_keys(family: Family) -> set[str]:
    return {*_DERIVED, *family.derived, *family.aliases, *(key for key, _ in family.keys.values())}


def inert_keys(family: Family) -> set[str]:
    return {*_INERT, *_ABOUT_CALLS.split(), *family.inert} - honoured_keys(family)


def unknown_keys(stored: Stored) -> list[str]:
    """Those that Transformers is not known to read. It takes any key, so they are not refused."""
    family = FAMILIES[stored["model_type"]]
    known = {*fixed_keys(family), *honoured_keys(family), *inert_keys(family)}
    return [key for key, x in stored.items() if key not in known and key[:1] != "_" and x]


def _require(key: str, value: Any, supported: Iterable[Any]) -> None:
    if value not in (supported := list(supported)):
        choices = ", ".join(map(repr, supported))
        raise UserError(f"{key}={value!r:.80} is not supported; the choices are {choices}")


def _checked(key: str, value: Any, default: Any, least: int = 1) -> Any:
    """`value`, if it is of the kind of `default`. A default of None stands for a size."""
    value, kind = default if value is None else value, int if default is None else type(default)
    if kind is float and type(value) is int:
        value = float(value)
    if value is not None and (type(value) is not kind or (kind is int and value < least)):
        raise UserError(f"{key}={value!r:.80} must be a valid {kind.__name__}")
    return value


def read_architecture(stored: Stored) -> Architecture:
    """Refuses whatever it would not compute as Transformers does."""
    _require("model_type", name := stored.get("model_type"), FAMILIES)
    family = FAMILIES[str(name)]
    for each in (classes := _checked("architectures", stored.get("architectures"), [])):
        _require("architectures", each, filter(None, family.classes))
    for key, wanted in fixed_keys(family).items():
        if stored.get(key) is not None:
            _require(key, stored[key], [wanted])

    if name == "bloom" and _checked("pretraining_tp", stored.get("pretraining_tp"), 1) > 1:
        _require("slow_but_exact", bool(stored.get("slow_but_exact")), [False])  # it drops biases

    fields, aliases = {}, family.aliases.items()
    spelling = {key: alias for alias, key in aliases if stored.get(alias) is not None}
    for field, (key, default) in family.keys.items():
        key = spelling.get(key, key)
        fields[field] = _checked(key, stored.get(key), default, 0 if field == "start_token" else 1)
    tied = name == "t5" or family.traits.get("tied", True)
    fields["tied"] = _checked("tie_word_embeddings", stored.get("tie_word_embeddings"), tied)
    if name == "t5":
        fields |= _read_t5(stored, fields)
    elif "activation" in fields:
        _require(family.keys["activation"][0], fields["activation"], _ACTIVATIONS)
        fields["activation"] = _ACTIVATIONS[fields["activation"]]
    if name in ("bert", "distilbert"):
        fields["transform"] = fields["activation"]
    if name == "roberta":
        fields["pad_token"] = _checked("pad_token_id", stored.get("pad_token_id"), 1, 0)
        fields["first_position"] = fields["pad_token"] + 1
        fields["context"] -= fields["first_position"]
    if family.classes[1] in classes:
        fields["labels"] = _read_labels(stored)
        if family.traits.get("causal", True):
            fields["pad_token"] = _checked("pad_token_id", stored.get("pad_token_id"), None, -1)

    a = with_usual_sizes(str(name), fields)
    if a.heads % a.kv_heads or (a.width % a.heads and not fields.get("head_size")):
        raise UserError(f"{a.heads} heads do not fit width {a.width} and {a.kv_heads} key heads")
    if a.positions != "rotary":
        return a
    return dataclasses.replace(a, frequencies=tuple(_read_frequencies(stored, a).tolist()))


def _read_t5(stored: Stored, fields: Stored) -> Stored:
    kind = stored.get("feed_forward_proj", "relu")
    _require("feed_forward_proj", kind, [x + y for x in ("", "gated-") for y in _ACTIVATIONS])
    activation = "gelu_new" if kind == "gated-gelu" else kind.split("-")[-1]
    _require("dense_act_fn", activation := stored.get("dense_act_fn", activation), _ACTIVATIONS)
    return {
        "layers": fields["layers"] or fields["encoder_layers"],
        "gated": _checked("is_gated_act", stored.get("is_gated_act"), kind.startswith("gated-")),
        "activation": _ACTIVATIONS[activation],
        "scaled_output": bool(stored.get("scale_decoder_outputs", fields["tied"])),
    }


def _read_labels(stored: Stored) -> tuple[str, ...]:
    named = _checked("id2label", stored.get("id2label"), {"0": "LABEL_0", "1": "LABEL_1"})
    if (count := _checked("num_labels", stored.get("num_labels"), len(named))) != len(named):
        if count < 2:
            raise UserError(f"num_labels={count} is not supported; a classifier needs 2 or more")
        return tuple(f"LABEL_{number}" for number in range(count))
    if len(named) < 2 or set(named) != set(map(str, range(len(named)))):
        raise UserError(f"id2label must name 2 or more classes, from 0 on; got {named!r:.80}")
    return tuple(str(named[str(number)]) for number in range(len(named)))


def _read_frequencies(stored: Stored, a: Architecture) -> np.ndarray:
    if a.family == "gptj":
        size = _checked("rotary_dim", stored.get("rotary_dim", 64), a.head_size)
        _require("rotary_dim", size, range(2, a.head_size + 1, 2))
        return rotary_frequencies(size)
    given = _checked(
        "rope_parameters", stored.get("rope_scaling") or stored.get("rope_parameters"), {}
    )
    rope = {"rope_theta": stored.get("rope_theta")} | given
    _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1])
    kind = rope.get("rope_type", rope.get("type", "default"))
    _require("rope_type", kind, ["default", "linear", "llama3"])
    base, factor, low, high = (
        _checked(key, rope.get(key), default)
        for key, default in (
            ("rope_theta", 1e4),
            ("factor", 1.0),
            ("low_freq_factor", 1.0),
            ("high_freq_factor", 4.0),
        )
    )
    plain = rotary_frequencies(a.head_size, base)
    if kind != "llama3":
        return plain / factor if kind == "linear" else plain
    # Slow pairs are slowed by the factor, fast ones are left, and those between are blended.
    key = "original_max_position_embeddings"
    turns = plain * _checked(key, stored.get(key, rope.get(key)), a.context) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return plain * (kept + (1 - kept) / factor)


def write_architecture(a: Architecture, original: Stored) -> Stored:
    """`original` is the config that the model came with, if any.

    Its rotary settings, dropout rates and the like are kept. Its defaults for calls are not, since
    they had no part in what the model did here.
    """
    family: Family = FAMILIES[a.family]
    unsayable = {
        "block": a.block,
        "experts": a.experts,
        "post_norm": a.family == "gpt2" and a.norm == "post",
        "kv_heads": a.kv_heads != a.heads and "kv_heads" not in family.keys,
        "feed_forward": a.feed_forward != 4 * a.width and "feed_forward" not in family.keys,
    }
    if fields := [name for name, applies in unsayable.items() if applies]:
        raise UserError(
            f"Transformers' {a.family} has nothing like model.{fields[0]}; export it as stablehlo"
        )
    values: Stored = dataclasses.asdict(a) | {"context": (a.context or 0) + a.first_position}
    values["activation"] = next(k for k, x in _ACTIVATIONS.items() if x == a.activation)
    kept = {*_INERT, *family.inert, *family.derived, "eos_token_id", "pad_token_id"}
    kept -= {"label2id", "dense_act_fn", "is_gated_act", "slow_but_exact"}
    stored = {key: value for key, value in original.items() if key in kept}
    if a.family == "llama" and not np.allclose(_read_frequencies(stored, a), a.frequencies, atol=0):
        # Earlier releases passed over this key, and their runs keep the frequencies that they had.
        stored.pop("original_max_position_embeddings", None)
    stored |= {key: values[field] for field, (key, _) in family.keys.items()}
    stored |= {"model_type": a.family, "architectures": [family.classes[bool(a.labels)]]}
    stored |= {"tie_word_embeddings": a.tied, "dtype": "float32"}
    if a.labels:
        stored["id2label"] = {str(number): label for number, label in enumerate(a.labels)}
        stored["label2id"] = {label: number for number, label in enumerate(a.labels)}
    if a.family == "gptj":
        stored["rotary_dim"] = 2 * len(a.frequencies)
    if a.family == "t5":
        kind = "gated-" * a.gated + values["activation"]
        stored["feed_forward_proj"] = "gated-gelu" if kind == "gated-gelu_new" else kind
        stored["scale_decoder_outputs"] = a.scaled_output
    return stored
