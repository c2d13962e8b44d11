"""Converts between an Architecture and the config.json of Hugging Face's format.

Each key that Transformers reads is honoured, has one supported value, or cannot change a result.
The tables here are of the keys that all families share, and a `Family` adds its own.
"""

import collections
import dataclasses

import numpy as np

from sunformer.errors import UserError
from sunformer.json_settings import checked, require, without
from sunformer.models.architecture import Architecture, ProblemType
from sunformer.models.families import FAMILIES, MODEL_TYPES
from sunformer.models.families.family import (
    ACTIVATIONS,
    BIASES,
    Family,
    Fields,
    HubConfig,
    hub_activation,
    words,
)
from sunformer.models.families.options import OPTION_OF_FIELD

_FIXED: HubConfig = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "quantization_config": None,
    "auto_map": None,  # it names code in the repository
    "transformers_weights": None,  # it names another file of weights
    "pruned_heads": {},
    "token_classification_bias": True,
    "per_layer_config": {},
    # Transformers' cache obeys these, whatever the family.
    "sliding_window": None,
    "attention_chunk_size": None,
    "layer_types": None,
    "num_kv_shared_layers": 0,
}
_DERIVED = {"model_type", "architectures", "tie_word_embeddings", "id2label", "num_labels"}
_DERIVED |= {"pad_token_id", "eos_token_id", "tokenizer_class", "problem_type", "function_to_apply"}
_FUNCTIONS: dict[ProblemType, str] = {  # each one's function_to_apply
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "none",
    None: "sigmoid",
}
_INERT = {"bos_token_id", "sep_token_id", "unk_token_id", "label2id", "use_cache"}
_INERT |= {"initializer_range", "classifier_dropout", "chunk_size_feed_forward"}
# These say how a model was saved or how to call it. The precision is the policy's to choose, and
# the search `generate`'s.
_ABOUT_CALLS = """
    transformers_version dtype torch_dtype attn_implementation return_dict output_attentions
    output_hidden_states output_past gradient_checkpointing finetuning_task task_specific_params
    sbert_ce_default_activation_function sentence_transformers
    transformers.js_config prefix decoder_start_token_id max_length min_length do_sample num_beams
    early_stopping temperature top_k top_p typical_p repetition_penalty length_penalty
    no_repeat_ngram_size bad_words_ids num_return_sequences forced_bos_token_id forced_eos_token_id
"""
# The fields that decide what a block computes, each with the setting that chooses it.
_STRUCTURE = {x: x for x in ("block", "experts", "kv_heads", "feed_forward")} | {
    "norm": "post_norm"
}
_STRUCTURE |= without(OPTION_OF_FIELD, "rope_base", "window", "zero_init")
_STRUCTURE |= dict.fromkeys(
    words("branch_norm final_norm gain_offset scaled_embedding interleaved epsilon head_bias"),
    "family",
)


def fixed_keys(family: Family) -> HubConfig:
    """Returns the keys of config.json that have one supported value, with that value."""
    shared = without(_FIXED, *family.inert, *honoured_keys(family))
    return shared | {"is_causal": family.traits.get("causal", True)} | family.fixed


def honoured_keys(family: Family) -> set[str]:
    return {*_DERIVED, *family.derived, *family.aliases, *(key for key, _ in family.keys.values())}


def inert_keys(family: Family) -> set[str]:
    """Returns the keys of config.json that cannot change a result."""
    return {*_INERT, *_ABOUT_CALLS.split(), *family.inert} - honoured_keys(family)


def unknown_keys(stored: HubConfig) -> list[str]:
    """Returns the keys that Transformers is not known to read, and would accept all the same."""
    family = FAMILIES[MODEL_TYPES[stored["model_type"]]]
    known = {*fixed_keys(family), *honoured_keys(family), *inert_keys(family)}
    return [key for key, x in stored.items() if key not in known and key[:1] != "_" and x]


def read_architecture(stored: HubConfig) -> Architecture:
    """Parses a config.json, and refuses whatever would not be computed as Transformers does."""
    require("model_type", stored.get("model_type"), MODEL_TYPES)
    name = MODEL_TYPES[stored["model_type"]]
    family = FAMILIES[name]
    tagger = family.tagger and family.tagger[0]
    classes = checked(stored, "architectures", [])
    for each in classes:
        require("architectures", each, filter(None, (*family.classes, tagger)))
    for key, wanted in fixed_keys(family).items():
        if stored.get(key) is not None:
            require(key, stored[key], [wanted])

    given = Fields(family=name)
    aliases = family.aliases.items()
    spelling = {key: alias for alias, key in aliases if stored.get(alias) is not None}
    for field, (key, default) in family.keys.items():
        given[field] = checked(stored, spelling.get(key, key), default, 0 if default == 0 else 1)
    given["tied"] = checked(stored, "tie_word_embeddings", family.traits.get("tied", True))
    if "activation" in given:
        require(family.keys["activation"][0], given["activation"], ACTIVATIONS)
        given["activation"] = ACTIVATIONS[given["activation"]]
    if tagger in classes:
        given |= {"labels": read_labels(stored), "per_token": True}
    elif family.classes[1] in classes:
        given["labels"] = read_labels(stored)
        if family.traits.get("causal", True):
            given["pad_token"] = checked(stored, "pad_token_id", None, least=-1)

    fields = family.completed(given)
    if "labels" in given and "per_token" not in given:  # None is a reranker's, and no gap to fill
        fields["problem_type"] = read_problem_type(stored, len(given["labels"]))
    width, heads, kv_heads = fields["width"], fields["heads"], fields["kv_heads"]
    if heads % kv_heads or (width % heads and not given.get("head_size")):
        raise UserError(f"{heads} heads do not fit width {width} and {kv_heads} key heads")
    return Architecture(**fields | family.read(stored, fields))


def read_labels(stored: HubConfig) -> tuple[str, ...]:
    """Returns the class names in `id2label`, made unique, or else numbered ones."""
    named = checked(stored, "id2label", {"0": "LABEL_0", "1": "LABEL_1"})
    if (count := checked(stored, "num_labels", len(named))) != len(named):
        return tuple(f"LABEL_{number}" for number in range(count))
    if not named or set(named) != set(map(str, range(len(named)))):
        raise UserError(f"id2label must name the classes, from 0 on; got {named!r:.80}")
    names = [str(named[str(number)]) for number in range(len(named))]
    uses = collections.Counter(names)  # ImageNet has a bird and a machine that are both "crane"
    return tuple(x if uses[x] == 1 else f"{x} ({number})" for number, x in enumerate(names))


def read_problem_type(stored: HubConfig, outputs: int) -> ProblemType:
    """Returns what the outputs of a sequence classifier's head are."""
    named = stored.get("problem_type")
    possible = [x for x, function in _FUNCTIONS.items() if outputs == 1 or function != "none"]
    require("problem_type", named, possible)
    if named in (None, Architecture.problem_type):  # a softmax over one output is never applied
        named = Architecture.problem_type if outputs > 1 else None
    require("function_to_apply", stored.get("function_to_apply"), [None, _FUNCTIONS[named]])
    return named


def class_name(a: Architecture) -> str:
    """Returns the name of Transformers' class for this family with this head."""
    family = FAMILIES[a.family]
    if a.pools and not family.classes[1]:
        raise UserError(f"Transformers' {a.family} has no classifier; export it as stablehlo")
    if a.embeds:
        return family.classes[2]
    if not a.per_token:
        return family.classes[bool(a.labels)]
    if not family.tagger:
        raise UserError(f"Transformers' {a.family} cannot label tokens; export it as stablehlo")
    return family.tagger[0]


def write_architecture(a: Architecture, original: HubConfig) -> HubConfig:
    """Returns the config.json of an architecture.

    `original` is the config that the model came with, if any. Its RoPE settings, dropout rates and
    the like are kept. Its defaults for calls are not, since they had no part in what the model did
    here.
    """
    _refuse(a, _lost_setting(a, original))
    return _written(a, original)


def require_block_of_family(a: Architecture) -> None:
    """Refuses a block that its family cannot have, whatever its RoPE and its windows."""
    _refuse(a, _lost_structure(a, read_architecture(_written(a, {}))))


def _refuse(a: Architecture, setting: str | None) -> None:
    if setting:
        raise UserError(
            f"Transformers' {a.family} has nothing like this model.{setting}; "
            "export it as stablehlo"
        )


def in_fitting_family(a: Architecture, original: HubConfig) -> Architecture:
    """Returns the same model in a family whose config.json can describe it, or else as it is.

    Its own family comes first. Only a decoder with no labels may take another's name.
    """
    if not a.is_causal_lm or not _lost_setting(a, original):
        return a
    for name, family in FAMILIES.items():
        other = dataclasses.replace(a, family=name)
        is_decoder = family.traits.get("causal", True) and "encoder_layers" not in family.keys
        has_context = a.context or "context" not in family.keys
        if is_decoder and has_context and not _lost_setting(other, {}):
            return other
    return a


def _lost_setting(a: Architecture, original: HubConfig) -> str | None:
    """Names a setting of `a` that does not come back when its config.json is read, if any."""
    if a.positions != FAMILIES[a.family].traits.get("positions", Architecture.positions):
        return "positions"  # without which the family's settings cannot be written
    read = read_architecture(_written(a, original))
    if setting := _lost_structure(a, read):
        return setting
    if not a.embeds and a.head_activation != read.head_activation:
        return "activation"
    for number in range(a.layers):
        ours, theirs = a.of_layer(number), read.of_layer(number)
        if ours.window != theirs.window:
            return "window"
        has_same_pairs = len(ours.frequencies) == len(theirs.frequencies)
        if not (has_same_pairs and np.allclose(ours.frequencies, theirs.frequencies, atol=0)):
            return "rope_base"
    return None


def _lost_structure(a: Architecture, read: Architecture) -> str | None:
    for field, setting in _STRUCTURE.items():
        if getattr(a, field) != getattr(read, field):
            return setting
    # A bias that only the family has is written as zeros.
    return "bias" if any(getattr(a, x) and not getattr(read, x) for x in BIASES) else None


def _written(a: Architecture, original: HubConfig) -> HubConfig:
    """Writes what the family's config.json can say of an architecture."""
    family = FAMILIES[a.family]
    kind = class_name(a)
    values: HubConfig = dataclasses.asdict(a) | {"context": (a.context or 0) + a.first_position}
    values["activation"] = hub_activation(a)
    carried_over = {*_INERT, *family.inert, *family.derived, "eos_token_id", "pad_token_id"}
    stored = {key: value for key, value in original.items() if key in carried_over - {"label2id"}}
    stored |= {key: values[field] for field, (key, _) in family.keys.items()}
    if a.pools:
        stored["problem_type"] = a.problem_type
    stored |= {"model_type": family.model_type or a.family, "architectures": [kind]}
    stored |= {"tie_word_embeddings": a.tied, "dtype": "float32"}
    if a.labels:
        stored["id2label"] = {str(number): label for number, label in enumerate(a.labels)}
        stored["label2id"] = {label: number for number, label in enumerate(a.labels)}
    return family.write(a, stored)
