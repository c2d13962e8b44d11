"""Reads and writes the files in which sentence-transformers says how a model embeds a text.

They are kept as they came, and checked only when a model is to embed: one whose modules we lack is
still a good encoder to fine-tune.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping

from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.json_settings import checked, require, without
from sunformer.models.architecture import Architecture, Pooling, without_head
from sunformer.models.hub.repository import Repository

KEY = "sentence_transformers"  # of these files, among a model's `hub_files`
MODULES, ENCODER, MODEL = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
POOLING = "1_Pooling/config.json"
_OLD_ENCODERS = [f"sentence_{x}_config.json" for x in ("roberta", "distilbert", "xlm-roberta")]
_KINDS = ["Transformer", "Pooling", "Normalize"]
_FLAGS: dict[Pooling, str] = {  # each pooling's key in the older form, which every release reads
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ENCODER_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}


def read_files(repository: Repository, is_uncased: bool) -> JsonObject:
    """Returns the files' contents by name, for a repository that has a modules.json."""
    try:
        modules = repository.read_json_list(MODULES)
        folder = next((str(x.get("path")) for x in modules if _kind(x) == "Pooling"), "")
        has_folder = re.fullmatch(r"\w[\w.-]*", folder, re.ASCII)
        pooling = repository.read_json(f"{folder}/config.json") if has_folder else {}
        encoder = next(filter(None, map(repository.read_json, [ENCODER, *_OLD_ENCODERS])), {})
        model = repository.read_json(MODEL)
    except UserError as error:
        return {"error": str(error)}
    if is_uncased:
        encoder = without(encoder, "do_lower_case")
    return {MODULES: modules, POOLING: pooling, ENCODER: encoder, MODEL: model}


def _kind(module: JsonObject) -> str:
    """Returns a module's class, without the package if that is sentence-transformers itself."""
    name = str(module.get("type"))
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def as_embedder(a: Architecture, hub_files: Mapping[str, JsonObject]) -> Architecture:
    """Returns the model with pooling in place of its head, and refuses what we would get wrong.

    Without the files it is pooled as sentence-transformers would: by the mean, or a decoder's last
    token.
    """
    if a.embeds:
        return a
    if a.encoder_layers or a.reads_images:
        raise UserError(f"the {a.family} family has no embeddings here; use an encoder of text")
    files = hub_files.get(KEY)
    bare = without_head(a)
    bare = dataclasses.replace(bare, adapted=tuple(x for x in a.adapted if "head/" not in x))
    if not files:
        return dataclasses.replace(bare, pooling="lasttoken" if a.causal else "mean")
    if "error" in files:
        raise UserError(files["error"])
    fields: JsonObject = {}
    for name, read in _READERS.items():
        try:
            fields |= read(files[name])
        except UserError as error:
            raise UserError(f"the model's {name}: {error}") from None
    return dataclasses.replace(bare, **fields)


def _read_modules(modules: list[JsonObject]) -> JsonObject:
    kinds = list(map(_kind, modules))
    for kind in kinds:
        require("module", kind, _KINDS)
    require("modules", kinds, [_KINDS[:2], _KINDS])
    require("the Transformer's path", modules[0].get("path"), [""])
    return {"normalizes": "Normalize" in kinds}


def _read_pooling(stored: JsonObject) -> JsonObject:
    if not stored:
        raise UserError("it is missing")
    require("include_prompt", stored.get("include_prompt", True), [True])
    names = {flag: name for name, flag in _FLAGS.items()}
    flagged = [names.get(k, k) for k, x in stored.items() if k.startswith("pooling_mode_") and x]
    mode = stored.get("pooling_mode") or flagged or "mean"
    mode = mode[0] if isinstance(mode, list) and len(mode) == 1 else mode
    require("pooling_mode", mode, _FLAGS)
    return {"pooling": mode}


def _read_encoder(stored: JsonObject) -> JsonObject:
    checked(stored, "max_seq_length", None)
    for key, value in without(stored, "max_seq_length", "unpad_inputs").items():
        if value:
            require(key, value, [_ENCODER_DEFAULTS.get(key)])
    return {}


def _read_model(stored: JsonObject) -> JsonObject:
    require("model_type", stored.get("model_type", "SentenceTransformer"), ["SentenceTransformer"])
    require("truncate_dim", stored.get("truncate_dim"), [None])
    named = checked(stored, "prompts", {})
    prompts = tuple((name, checked(named, name, "")) for name in named)
    require("default_prompt_name", stored.get("default_prompt_name"), [None, *named])
    return {"prompts": prompts, "default_prompt": stored.get("default_prompt_name")}


_READERS: dict[str, Callable[..., JsonObject]] = {
    MODULES: _read_modules,
    POOLING: _read_pooling,
    ENCODER: _read_encoder,
    MODEL: _read_model,
}


def max_length(a: Architecture, hub_files: Mapping[str, JsonObject], of_tokenizer: object) -> int:
    """Returns the length that texts are cut to: the files', the tokenizer's, or the context."""
    named = hub_files.get(KEY, {}).get(ENCODER, {}).get("max_seq_length") or of_tokenizer
    is_sane = isinstance(named, int) and 0 < named < 1 << 30  # Transformers writes 1e30 for none
    lengths = [named if is_sane else None, a.context]
    return min((x for x in lengths if isinstance(x, int)), default=512)


def stored_similarity(hub_files: Mapping[str, JsonObject]) -> str:
    """Returns the name of the similarity that a model's files are for."""
    return hub_files.get(KEY, {}).get(MODEL, {}).get("similarity_fn_name") or "cosine"


def written_files(a: Architecture, seq_len: int, similarity: str) -> dict[str, object]:
    """Returns the contents of an embedder's files, by path."""
    kinds = _KINDS if a.normalizes else _KINDS[:2]
    modules = [
        {
            "idx": number,
            "name": str(number),
            "path": f"{number}_{kind}" if number else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for number, kind in enumerate(kinds)
    ]
    pooling = {flag: name == a.pooling for name, flag in _FLAGS.items()}
    # Its `encode_query` and `encode_document` read only these two names.
    in_use = zip(("query", "document"), a.search_prompts, strict=True)
    prompts = dict(a.prompts) | {name: text for name, text in in_use if text}
    return {
        MODULES: modules,
        POOLING: {"word_embedding_dimension": a.width, **pooling},
        ENCODER: {"max_seq_length": seq_len, "do_lower_case": False},
        MODEL: {
            "prompts": prompts,
            "default_prompt_name": a.default_prompt,
            "similarity_fn_name": similarity,
        },
    }
