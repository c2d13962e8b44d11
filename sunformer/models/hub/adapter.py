"""Reads a LoRA adapter in PEFT's format, on its base model."""

import collections
import dataclasses

import numpy as np

from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.json_settings import checked, require
from sunformer.models.architecture import Architecture, without_head
from sunformer.models.families import FAMILIES
from sunformer.models.families.family import HubConfig
from sunformer.models.hub.config import class_name, read_labels, read_problem_type
from sunformer.models.hub.model import HubModel, TensorFiles
from sunformer.models.hub.repository import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Repository
from sunformer.models.hub.targets import Target, factor_shapes, possible_targets, targets_by_layer
from sunformer.models.hub.weights import (
    EMBEDDING,
    HEAD_TABLE,
    LazyWeights,
    Tensors,
    Weights,
    from_hub_layout,
    hub_names,
    plain_name,
    read_weights,
    with_rope_reversed,
)

PREFIX = "base_model.model."
# The other ways to start an adapter change the base model's weights too.
_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal")
# Honoured here, or told by the tensors themselves. Any other key must be unset.
_KNOWN = """
    peft_type task_type r lora_alpha lora_dropout use_rslora init_lora_weights bias
    base_model_name_or_path target_modules exclude_modules modules_to_save layers_to_transform
    layers_pattern fan_in_fan_out inference_mode peft_version auto_mapping revision megatron_core
    qalora_group_size eva_config runtime_config ensure_weight_tying
"""


def task_type(a: Architecture) -> str | None:
    """Returns PEFT's name for a model's head. It has none for images or for masked tokens."""
    if a.reads_images or a.is_masked_lm:
        return None
    if a.labels:
        return "TOKEN_CLS" if a.per_token else "SEQ_CLS"
    return "SEQ_2_SEQ_LM" if a.encoder_layers else "CAUSAL_LM"


def read_settings(repository: Repository) -> HubConfig:
    """Reads adapter_config.json, and refuses what is not plain LoRA."""
    stored = repository.read_json(ADAPTER_CONFIG)
    try:
        require("peft_type", stored.get("peft_type"), ["LORA"])
        require("init_lora_weights", stored.get("init_lora_weights"), _INITIALIZATIONS)
        require("bias", stored.get("bias", "none"), ["none"])
        checked(stored, "revision", "")
        checked(stored, "modules_to_save", [])
        checked(stored, "auto_mapping", {})
        for key in stored.keys() - _KNOWN.split():
            require(key, stored[key] or None, [None])
        if not checked(stored, "base_model_name_or_path", ""):
            raise UserError("it has no base_model_name_or_path; set that to the model's name")
        rank, alpha = checked(stored, "r", 8), checked(stored, "lora_alpha", 8.0)
        alpha *= rank**0.5 if stored.get("use_rslora") else 1
        rate = checked(stored, "lora_dropout", 0.0)
    except UserError as error:
        raise UserError(f"{repository.name}: {ADAPTER_CONFIG}: {error}") from None
    return stored | {"r": rank, "lora_alpha": alpha, "lora_dropout": rate}


class HubAdapter:
    """A LoRA adapter in PEFT's format, on its base model."""

    def __init__(
        self, repository: Repository, settings: HubConfig, base: HubModel, head: JsonObject
    ) -> None:
        if (path := repository.find(ADAPTER_WEIGHTS)) is None:
            raise UserError(
                f"{repository.name} has no {ADAPTER_WEIGHTS}. Pickled weights are never loaded, "
                "since they can run code; save the adapter again as safetensors"
            )
        self._name = repository.name
        a = base.architecture
        saved = TensorFiles(a, [path], PREFIX)
        self._low_rank = {name: saved[name] for name in saved if ".lora_" in name}
        copies, replacements = _whole_tensors(a, saved, settings)
        whole = replacements | copies
        try:
            if head:
                a = dataclasses.replace(a, **head)
            else:
                a = _with_head(a, whole, settings, repository.read_json("config.json"))
            if not a.reads_images:
                a, tables = _with_tables(a, copies, replacements, base.tensors, settings)
                whole |= tables
        except UserError as error:
            raise UserError(f"{self._name}: {error}") from None
        self._tensors = collections.ChainMap(whole, base.tensors.unread())  # type: ignore[arg-type]
        if a.pools and a.causal:
            a = dataclasses.replace(a, pad_token=base.config.get("pad_token_id"))

        modules = {name.partition(".lora_")[0] for name in self._low_rank}
        known = {plain_name(a, x.module): target for target, x in possible_targets(a).items()}
        if unsupported := sorted(modules - known.keys()):
            raise UserError(f"{self._name}: an adapter on {unsupported[0]} is not supported")
        self.architecture = dataclasses.replace(
            a,
            adapted=tuple(target for module, target in known.items() if module in modules),
            adapter_rank=settings["r"],
            adapter_alpha=settings["lora_alpha"],
            adapter_dropout=settings["lora_dropout"],
        )

    def weights(self, a: Architecture) -> LazyWeights:
        """Opens the base and LoRA weights of `a`, which may have another head."""
        try:
            params = read_weights(a, self._tensors, self.architecture)
            for layer, targets in targets_by_layer(a).items():
                a_factors = [self._factor(a, x, "A") for x in targets]
                b_factors = [
                    with_rope_reversed(a, x.module, self._factor(a, x, "B")) for x in targets
                ]
                params[f"{layer}/lora_a"] = np.concatenate(a_factors, dtype=np.float32).T
                params[f"{layer}/lora_b"] = from_hub_layout(a, f"{layer}/lora_b", b_factors).T
        except UserError as error:
            raise UserError(f"{self._name}: {error}") from None
        return params

    def _factor(self, a: Architecture, target: Target, side: str) -> np.ndarray:
        """Returns A (rank, inputs) or B (outputs, rank)."""
        name = f"{plain_name(a, target.module)}.lora_{side}.weight"
        shape = factor_shapes(a, target)["AB".index(side)]
        if np.shape(self._low_rank.get(name, ())) != shape:
            raise UserError(f"r and the base model need a weight {name} of shape {shape}")
        return self._low_rank[name].reshape(shape[0], -1)


def _whole_tensors(a: Architecture, saved: Tensors, settings: HubConfig) -> tuple[Weights, Weights]:
    """Splits the tensors that are not low-rank by where PEFT loads them.

    The first go into copies of the `modules_to_save`, which share no weight with another module.
    The second replace the base model's own weights, and so reach every module that is tied to one.
    """
    prefix = FAMILIES[a.family].prefix
    copied = [f".{plain_name(a, str(x))}." for x in settings.get("modules_to_save") or []]
    copies = Weights()
    replacements = Weights()
    for stored in saved:
        if ".lora_" in stored or ".modules_to_save." in stored:  # the second repeats a copy's
            continue
        name = stored.replace(".base_layer.", ".").replace(".original_module.", ".")
        if ".original_module." not in stored and any(x in f".{prefix}{name}" for x in copied):
            copies[name] = saved[stored]
        else:
            replacements[name] = saved[stored]
    return copies, replacements


def _with_tables(
    a: Architecture, copies: Weights, replacements: Weights, base: Tensors, settings: HubConfig
) -> tuple[Architecture, Weights]:
    """Finds the token embedding and the tied head's table that the adapted model uses.

    Returns them by name, and the architecture with their size, untied if they differ.
    """
    (embedding_name,) = hub_names(a, EMBEDDING)
    (head_name,) = hub_names(a, HEAD_TABLE)
    readers = FAMILIES[a.family].embedding_copies or (embedding_name,)
    tied_names = [embedding_name, *readers]
    has_tied_head = a.tied and not a.labels
    if has_tied_head:
        tied_names.append(head_name)
    if not any(name in copies or name in replacements for name in tied_names):
        return a, {}

    replaced = [replacements[name] for name in tied_names if name in replacements]
    if not replaced and embedding_name not in base:
        raise UserError(f"the base model's weight {embedding_name} is missing")
    shared = replaced[-1] if replaced else base[embedding_name]
    embedding = copies.get(readers[0], shared)
    for name in readers[1:]:
        if not np.array_equal(copies.get(name, shared), embedding):
            raise UserError(
                f"modules_to_save has made {name} differ from {readers[0]}, and only one token "
                "embedding is supported"
            )
    a = dataclasses.replace(a, vocab_size=len(embedding))
    if not has_tied_head:
        return a, {embedding_name: embedding}

    head = embedding if _ties_copies(settings) else copies.get(head_name, shared)
    a = dataclasses.replace(a, tied=np.array_equal(head, embedding))
    return a, {embedding_name: embedding, head_name: head}


def _ties_copies(settings: HubConfig) -> bool:
    """Whether PEFT ties the head to its copy of the embedding. It knows the two by these names."""
    names = {str(x).rpartition(".")[2] for x in settings.get("modules_to_save") or []}
    return bool(settings.get("ensure_weight_tying") and names & {"embed_tokens", "lm_head"})


def _with_head(
    a: Architecture, whole: Tensors, settings: HubConfig, config: HubConfig
) -> Architecture:
    """Gives the base model's architecture the head that the adapter was trained with.

    `config` is the config.json beside the adapter, if any. Its labels serve if there are as many
    as the head has outputs, or else the base model's.
    """
    classes = [(settings.get("auto_mapping") or {}).get("base_model_class")]
    classes += checked(config, "architectures", [])
    headed = _saved_head(a, whole, settings.get("task_type"), classes)
    if headed is None:
        bare = without_head(a)
        is_named = class_name(bare) == classes[0]
        has_task = settings.get("task_type") in ("CAUSAL_LM", "SEQ_2_SEQ_LM")
        return bare if (is_named or has_task) and not a.reads_images else a

    outputs = len(whole[hub_names(headed, HEAD_TABLE)[0]])
    if not config.get("id2label") or len(read_labels(config)) != outputs:
        if len(a.labels) == outputs and a.pools == headed.pools:
            return a
        config = {"num_labels": outputs}
    if headed.pools:
        headed = dataclasses.replace(headed, problem_type=read_problem_type(config, outputs))
    return dataclasses.replace(headed, labels=read_labels(config))


def _saved_head(
    a: Architecture, whole: Tensors, named_type: str | None, classes: list[str | None]
) -> Architecture | None:
    """Returns `a` with the kind of classifier that `whole` holds, or None if it holds none."""
    family = FAMILIES[a.family]
    if not family.classifier:
        return None
    pooled = dataclasses.replace(without_head(a), labels=("",))
    tagger = dataclasses.replace(pooled, per_token=True)
    kinds = [pooled, tagger] if family.tagger else [pooled]
    candidates = [x for x in kinds if hub_names(x, HEAD_TABLE)[0] in whole]
    if len(candidates) < 2:
        return candidates[0] if candidates else None

    # The last layer has one name in both heads.
    for kind in candidates:
        if named_type == task_type(kind):
            return kind
    for name in classes:
        for kind in candidates:
            if name == class_name(kind):
                return kind
    if a.causal:  # only its tagger has a bias
        return tagger if hub_names(tagger, "head/projection/bias")[0] in whole else pooled
    if hub_names(pooled, "head/dense/kernel")[0] in whole:
        return pooled
    if a.labels:
        return pooled if a.pools else tagger
    raise UserError(
        f"its classifier could label whole texts or each token; set task_type in {ADAPTER_CONFIG} "
        "to 'SEQ_CLS' or 'TOKEN_CLS'"
    )
