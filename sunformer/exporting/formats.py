"""Writes a model for other tools: Transformers, PEFT, llama.cpp, or as a `jax.export` program."""

import dataclasses
import json
import logging
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from sunformer.batch import Packing
from sunformer.checkpoints.model_source import (
    ADAPTER_HEAD_FIELDS,
    GENERATION_FILE,
    USAGE_VERSION,
    ModelSource,
)
from sunformer.checkpoints.tokenizer_classes import survives_rebuilding
from sunformer.checkpoints.workdir import is_run
from sunformer.config.fields import KernelConfig
from sunformer.data.tokenizer_files import (
    AS_WRITTEN,
    OLD_SETTINGS,
    SETTINGS,
    SPEC,
    named_tokens,
    wrapping,
)
from sunformer.data.tokenizers import HubTokenizer
from sunformer.errors import UserError
from sunformer.exporting.gguf_model import write_gguf
from sunformer.models.architecture import Architecture
from sunformer.models.families import FAMILIES
from sunformer.models.hub.adapter_export import write_adapter
from sunformer.models.hub.config import (
    class_name,
    in_fitting_family,
    read_architecture,
    write_architecture,
)
from sunformer.models.hub.model import HubModel
from sunformer.models.hub.repository import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    USAGE_FILE,
    WEIGHTS,
    Repository,
)
from sunformer.models.hub.sentence_files import stored_similarity, written_files
from sunformer.models.hub.weights import Weights, write_weights
from sunformer.models.transformer import abstract_model
from sunformer.trees import by_name, map_named

log = logging.getLogger("sunformer")


def write_files(model: ModelSource, format: str, folder: Path, **options: str) -> None:
    """Writes the files of that format into an empty folder. `options` go to its writer."""
    if format != "stablehlo":  # whose program scales the scores itself
        _refuse_custom_head(model.architecture)
        model = _with_plain_scores(model)
    written = model if format == "peft" else model.merged()
    if format in ("hf", "gguf"):
        written = _in_fitting_family(written)
    FORMATS[format](written, folder, **options)
    if format != "gguf":  # whose one file holds everything
        _write_tokenizer_and_usage(model, format, folder)
    if model.usage.template != "{text}":
        log.warning("Other tools must fill in the training's template: %r", model.usage.template)


def _in_fitting_family(model: ModelSource) -> ModelSource:
    """Gives a model with options of the block the name of a family that has them, if one has."""
    own = model.architecture.family
    a = in_fitting_family(model.architecture, model.hub_files.get("config.json", {}))
    if a.family == own:
        return model
    log.info("With its options, this %s is written as a %s", own, a.family)

    def read(variant: Architecture) -> Weights:
        return model.read(dataclasses.replace(variant, family=own))

    return dataclasses.replace(model, architecture=a, open_weights=read)


def _refuse_custom_head(a: Architecture) -> None:
    if a.custom_task and a.labels:
        raise UserError(
            f"other tools would take the outputs of the task {a.custom_task} for classes; export "
            "it as stablehlo"
        )


def _with_plain_scores(model: ModelSource) -> ModelSource:
    """Folds a regression's mean and deviation into its head, which then gives the user's units."""
    a = model.architecture
    scale = {"score_mean": a.score_mean, "score_std": a.score_std}
    if (a.score_mean, a.score_std) == (0, 1):
        return model
    if a.causal and a.score_mean:
        raise UserError(
            f"other tools' {a.family} has no bias in its head, which scores around "
            f"{a.score_mean:.4g} need; export it as stablehlo"
        )

    def read(variant: Architecture) -> Weights:
        weights = dict(model.read(dataclasses.replace(variant, **scale)))  # type: ignore[arg-type]
        for name, shift in (("head/projection/table", 0), ("head/projection/bias", a.score_mean)):
            if name in weights:
                weights[name] = weights[name] * np.float32(a.score_std) + np.float32(shift)
        return weights

    plain = dataclasses.replace(a, score_mean=0.0, score_std=1.0)
    return dataclasses.replace(model, architecture=plain, open_weights=read)


def _write_tokenizer_and_usage(model: ModelSource, format: str, folder: Path) -> None:
    _write_tokenizer(model, folder)
    a = model.architecture
    usage = dataclasses.asdict(model.usage)
    if format == "peft" and a.labels:
        usage |= {name: getattr(a, name) for name in ADAPTER_HEAD_FIELDS}
    _write_json(folder / USAGE_FILE, {"format_version": USAGE_VERSION} | usage)
    is_run = not model.files  # whose loss was on cosines
    similarity = "cosine" if is_run else stored_similarity(model.hub_files)
    for name, contents in written_files(a, model.seq_len, similarity).items() if a.embeds else ():
        (folder / name).parent.mkdir(exist_ok=True)
        _write_json(folder / name, contents)
    for path in folder.glob("*.safetensors"):  # which come readable by their owner alone
        path.chmod((folder / USAGE_FILE).stat().st_mode)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _pad_token(model: ModelSource) -> int | None:
    """Returns the id that Transformers is to pad with: the pad token, or else the end of text."""
    a, tokenizer = model.architecture, model.tokenizer
    is_causal_classifier = a.pools and a.causal
    if a.first_position:  # RoBERTa's positions start after it
        return a.first_position - 1
    if is_causal_classifier and a.pad_token is not None:
        return a.pad_token
    if tokenizer is None:
        return model.hub_files.get("config.json", {}).get("pad_token_id")
    choices = [
        tokenizer.special_ids[x]
        for x in ("pad", "eos", "bos", "mask")
        if x in tokenizer.special_ids
    ]
    # Such a classifier reads the last token that is not padding, so no text may end in one.
    taken = tokenizer.suffix[-1:] if is_causal_classifier else []
    return next((x for x in choices if x not in taken), None)


def _write_tokenizer(model: ModelSource, folder: Path) -> None:
    """Writes files with which Transformers gives our tokens, and pads and truncates harmlessly."""
    if model.tokenizer is None:
        log.warning("%s has no tokenizer, so none was written", model.name)
        return
    if model.architecture.reads_images:
        for name, text in model.tokenizer.files().items():
            (folder / name).write_text(text, encoding="utf-8")
        return
    a = model.architecture
    continues = a.is_causal_lm
    tokenizer = HubTokenizer(model.tokenizer.files())
    spec = json.loads(tokenizer.files()[SPEC])
    spec |= {"padding": None, "truncation": None}
    if continues and tokenizer.suffix and spec.get("version", "1.0") == "1.0":  # prompts have none
        prefix = [tokenizer.fast.id_to_token(x) for x in tokenizer.prefix]
        spec["post_processor"] = wrapping(prefix, [], tokenizer.fast.get_vocab())

    # tokenizer.json holds every added token, and Transformers would add any other that is named.
    settings = dict(tokenizer.settings)
    for key in ("added_tokens_decoder", "auto_map", "split_special_tokens", "pad_token"):
        settings.pop(key, None)
    for key, name in named_tokens(settings).items():
        if tokenizer.fast.token_to_id(name) is None:
            settings.pop(key, None)
    pad = _pad_token(model)
    if pad not in tokenizer.added and not a.causal:  # any will do, on the right of an encoder
        pad = tokenizer.special_ids.get("pad")
    for role, number in (tokenizer.special_ids | {"pad": pad}).items():
        if number in tokenizer.added:
            settings[f"{role}_token"] = tokenizer.added[number]
    input_names = ["input_ids", "attention_mask"]
    if a.token_types > 1:
        input_names.append("token_type_ids")
    settings |= {
        "tokenizer_class": AS_WRITTEN,
        "model_input_names": input_names,
        "model_max_length": a.context if continues else model.seq_len,
        # Only `generate` counts positions from the first token that is not padding.
        "padding_side": "left" if continues else "right",
        "truncation_side": "left" if continues else settings.get("truncation_side", "right"),
    }
    files = tokenizer.files() | {SPEC: json.dumps(spec, ensure_ascii=False)}
    for name in files.keys() - {SETTINGS, OLD_SETTINGS}:
        (folder / name).write_text(files[name], encoding="utf-8")
    _write_json(folder / SETTINGS, settings)


def _export_architecture(model: ModelSource) -> Architecture:
    """Returns the architecture, in another family if AutoTokenizer would change its tokens."""
    a = model.architecture
    family = FAMILIES[a.family]
    if not (family.insists and family.tokenizer and model.tokenizer):
        return a
    if survives_rebuilding(model.tokenizer.files(), family.tokenizer):
        return a
    cause = f"Transformers gives every {a.family} a {family.tokenizer}Tokenizer, with other tokens"
    equivalent = family.equivalent(a)
    if equivalent is None:
        raise UserError(f"{cause} than this model's data.tokenizer; export it as stablehlo")
    log.info("%s, so this one is written as the equal %s", cause, equivalent.family)
    return equivalent


def _as_hub(model: ModelSource, folder: Path) -> None:
    a = _export_architecture(model)
    ends = model.stop_tokens
    config = write_architecture(a, model.hub_files.get("config.json", {}))
    special_tokens = {"bos_token_id": config.get("bos_token_id"), "pad_token_id": _pad_token(model)}
    if model.tokenizer:
        special_tokens["bos_token_id"] = model.tokenizer.special_ids.get("bos")
    special_tokens["eos_token_id"] = ends if len(ends) > 1 else next(iter(ends), None)
    _write_json(folder / "config.json", config | special_tokens)
    if a.generates:  # greedy, as `generate` is by default
        start = {"decoder_start_token_id": a.start_token} if a.encoder_layers else {}
        _write_json(folder / GENERATION_FILE, special_tokens | start | {"do_sample": False})
    tensors = write_weights(a, model.weights(), "" if a.embeds else FAMILIES[a.family].prefix)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def _as_adapter(model: ModelSource, folder: Path) -> None:
    a = model.architecture
    if not model.base:
        raise UserError(f"{model.name} has no adapters, which model.lora_rank trains; use hf")
    if is_run(Path(model.base)):
        raise UserError(
            f"PEFT cannot load the base model, which is the run {model.base}; use hf, or train "
            "the adapters on an export of that run"
        )
    class_name(a)  # refuses a head that Transformers lacks
    base = HubModel(Repository(model.base, model.base_revision))
    first_config = model.hub_files.get("config.json", base.config)
    if read_architecture(first_config) != read_architecture(base.config):
        raise UserError(
            f"the config.json of the base model {model.base} has changed, so PEFT would compute "
            "another model; restore it, or use the format hf"
        )
    config, tensors = write_adapter(a, model.weights(), base)
    config["revision"] = model.base_revision
    _write_json(folder / ADAPTER_CONFIG, config)
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})


def _as_stablehlo(model: ModelSource, folder: Path) -> None:
    """Exports `call(weights, tokens, mask[, target or types]) -> logits`, for any B and T.

    An embedder's gives its vectors.
    """
    a = model.architecture
    if a.reads_images:
        raise UserError("a model of pictures has no export as stablehlo; use hf")
    module, shapes = abstract_model(a, kernels=KernelConfig("xla", attention_fusion="none"))
    graph = nnx.graphdef(module)

    def logits(
        weights: dict[str, jax.Array],
        tokens: jax.Array,
        mask: jax.Array,
        third: jax.Array | None = None,
    ) -> jax.Array:
        run = nnx.merge(graph, map_named(lambda name, _: weights[name], shapes))
        if third is not None and a.encoder_layers:
            return run(third, None, Packing(jnp.ones_like(third), None, tokens, mask))
        if a.embeds:
            position = (mask.cumsum(1) if a.pooling == "lasttoken" else mask).argmax(1)
            return run.embed(tokens, None, Packing(mask, position[:, None]))[0][:, 0]
        if not a.pools:
            return run(tokens, None, Packing(mask))
        position = (mask.cumsum(1) if a.causal else mask).argmax(1)
        return run(tokens, None, Packing(mask, position[:, None], types=third))[:, 0]

    limit = [f"length <= {a.context}"] if a.context else []
    B, T, U = jax.export.symbolic_shape("batch, length, target_length", constraints=limit)
    has_types = (model.usage.pair_column or a.is_reranker) and a.token_types > 1 and not a.embeds
    sizes = [T, T]
    if a.encoder_layers or has_types:
        sizes.append(U if a.encoder_layers else T)
    inputs = [jax.ShapeDtypeStruct((B, size), jnp.int32) for size in sizes]
    exporter = jax.export.export(jax.jit(logits), platforms=("cpu", "cuda", "tpu"))
    program = exporter(by_name(shapes), *inputs)
    (folder / "model.jaxexport").write_bytes(program.serialize())
    save_file(model.weights(), folder / "weights.safetensors")
    if a.labels:
        _write_json(folder / "labels.json", a.labels)


def _as_gguf(model: ModelSource, folder: Path, quantize: str | None = None) -> None:
    write_gguf(model, folder / "model.gguf", quantize)


FORMATS: dict[str, Callable[..., None]] = {
    "hf": _as_hub,
    "peft": _as_adapter,
    "gguf": _as_gguf,
    "stablehlo": _as_stablehlo,
}
