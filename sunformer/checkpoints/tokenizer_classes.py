"""Rewrites a repository's tokenizer files so that they give the tokens that Transformers gives.

Transformers' classes keep only the vocabulary of `tokenizer.json`, and build the rest from their
settings. Here the result is written back as plain JSON in that file's version 1.0, which every
release of `tokenizers` reads. Its 1.x writes only version 2.0, which Transformers cannot read.

Transformers is not used for this, since it would decide our other dependencies. Its 5.27.1 takes
133 MB, and requires `tokenizers` 0.23, safetensors 0.8 and huggingface-hub 2.4, where we run from
0.22, 0.6 and 1.0. Neither it nor 5.0.0 can be installed beside `tokenizers` 1.x, without which a
`tokenizer.json` of version 2.0 does not open.
"""

import json
import logging
from collections.abc import Callable
from typing import NamedTuple

from sunformer.data.tokenizer_files import (
    AS_WRITTEN,
    OLD_SETTINGS,
    SETTINGS,
    SPEC,
    TEMPLATE,
    Files,
    added_token,
    byte_level,
    named_tokens,
    spec_of,
    wrapping,
)
from sunformer.errors import UserError
from sunformer.files import JsonObject, decode_file
from sunformer.json_settings import without
from sunformer.models.families import FAMILIES, MODEL_TYPES
from sunformer.models.hub.repository import Repository

log = logging.getLogger("sunformer")

_ALSO_AS_WRITTEN = ("", "PreTrainedTokenizer", "TokenizersBackend", "BloomTokenizer")
_REFUSED = ("split_special_tokens", "sanitize_control_tokens", "fix_mistral_regex")
_ROLES = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _bert(spec: JsonObject, settings: JsonObject) -> JsonObject:
    model = {"type": "WordPiece", "vocab": spec["model"]["vocab"], "max_input_chars_per_word": 100}
    model |= {"unk_token": named_tokens(settings)["unk_token"], "continuing_subword_prefix": "##"}
    return spec_of(
        model,
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )


def _bpe(spec: JsonObject, **options: bool) -> JsonObject:
    return {"type": "BPE"} | {key: spec["model"][key] for key in ("vocab", "merges")} | options


def _gpt2(spec: JsonObject, settings: JsonObject) -> JsonObject:
    splitter = byte_level(bool(settings.get("add_prefix_space")))
    return spec_of(_bpe(spec), pre_tokenizer=splitter, decoder=byte_level())


def _qwen2(spec: JsonObject, settings: JsonObject) -> JsonObject:
    words = {"type": "Split", "pattern": {"Regex": _QWEN2_WORDS}}
    steps = [words | {"behavior": "Isolated", "invert": False}]
    steps += [byte_level(bool(settings.get("add_prefix_space")), regex=False)]
    splitter = {"type": "Sequence", "pretokenizers": steps}
    return spec_of(
        _bpe(spec), normalizer={"type": "NFC"}, pre_tokenizer=splitter, decoder=byte_level()
    )


def _gemma(spec: JsonObject, settings: JsonObject) -> JsonObject:
    model = _bpe(spec, fuse_unk=True, byte_fallback=True)
    return spec_of(
        model | {"unk_token": named_tokens(settings)["unk_token"]},
        normalizer={"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        decoder=_llama(spec, {"add_prefix_space": False})["decoder"],
    )


def _metaspace(scheme: str, split: bool) -> JsonObject:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _llama(spec: JsonObject, settings: JsonObject) -> JsonObject:
    space = settings.get("add_prefix_space") is not False
    scheme = "never"
    if space:
        scheme = "always" if settings.get("legacy") else "first"
    steps: list[JsonObject] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    steps += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return spec_of(
        _bpe(spec, fuse_unk=True, byte_fallback=True),
        pre_tokenizer=_metaspace(scheme, split=False),
        decoder={"type": "Sequence", "decoders": steps},
    )


def _code_llama(spec: JsonObject, settings: JsonObject) -> JsonObject:
    stripping = _llama(spec, {})["decoder"]
    return _llama(spec, settings | {"legacy": False}) | {"decoder": stripping}


def _camembert(spec: JsonObject, settings: JsonObject) -> JsonObject:
    pieces = [x for x, _ in spec["model"]["vocab"]]
    unknown = named_tokens(settings)["unk_token"]
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    return _unigram(spec, pieces.index(unknown) if unknown in pieces else 0, scheme)


def _t5(spec: JsonObject, _: JsonObject) -> JsonObject:
    return _unigram(spec, 2, "always")


def _xlm_roberta(spec: JsonObject, settings: JsonObject) -> JsonObject:
    return _unigram(spec, 3, "always" if settings.get("add_prefix_space", True) else "never")


def _unigram(spec: JsonObject, unknown: int, scheme: str) -> JsonObject:
    """Builds a SentencePiece Unigram tokenizer, with `unknown` as its unknown token's id."""
    words = _metaspace(scheme, split=True)
    normalizer = spec.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    return spec_of(
        {"type": "Unigram", "vocab": spec["model"]["vocab"], "unk_id": unknown},
        normalizer=next((x for x in steps if x.get("type") == "Precompiled"), None),
        pre_tokenizer={"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, words]},
        decoder=words,
    )


class _TokenizerClass(NamedTuple):
    """One of Transformers' tokenizer classes."""

    model: str  # the kind that it is made for
    build: Callable[[JsonObject, JsonObject], JsonObject]
    tokens: dict[str, str]  # its defaults, by role
    around: tuple[tuple[str, ...], ...] = ()  # the roles before and after a text, if it decides
    doubles: bool = False  # the token between the texts of a pair, which then have one type


_BRACKETS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA = _BRACKETS | {"sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_BERT = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_T5 = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
_QWEN2 = dict.fromkeys(("unk", "eos", "pad"), "<|endoftext|>")
_GEMMA = {role: f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")}
_INFILLING = {"prefix": "▁<PRE>", "middle": "▁<MID>", "suffix": "▁<SUF>", "eot": "▁<EOT>"}
_INFILLING |= {"fill": "<FILL_ME>"}
_CLASSES = {
    "BertTokenizer": _TokenizerClass("WordPiece", _bert, _BERT, (("cls",), ("sep",))),
    "MPNetTokenizer": _TokenizerClass(
        "WordPiece", _bert, _ROBERTA | {"unk": "[UNK]"}, (("cls",), ("sep",)), True
    ),
    "GPT2Tokenizer": _TokenizerClass(
        "byte-level BPE", _gpt2, dict.fromkeys(_BRACKETS, "<|endoftext|>")
    ),
    "RobertaTokenizer": _TokenizerClass(
        "byte-level BPE", _gpt2, _ROBERTA, (("cls",), ("sep",)), True
    ),
    "Qwen2Tokenizer": _TokenizerClass("byte-level BPE", _qwen2, _QWEN2),
    "GemmaTokenizer": _TokenizerClass("BPE", _gemma, _GEMMA),
    "LlamaTokenizer": _TokenizerClass("BPE", _llama, _BRACKETS),
    "CodeLlamaTokenizer": _TokenizerClass(
        "BPE", _code_llama, _BRACKETS | _INFILLING, (("bos",), ())
    ),
    "CamembertTokenizer": _TokenizerClass(
        "Unigram", _camembert, _ROBERTA, (("bos",), ("eos",)), True
    ),
    "T5Tokenizer": _TokenizerClass("Unigram", _t5, _T5, ((), ("eos",))),
    "XLMRobertaTokenizer": _TokenizerClass(
        "Unigram", _xlm_roberta, _ROBERTA, (("bos",), ("eos",)), True
    ),
}
_ALIASES = dict.fromkeys(("DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert"), "Bert")
_ALIASES |= {"Bart": "Roberta", "Longformer": "Roberta", "CodeGen": "GPT2"}
_CLASSES |= {f"{name}Tokenizer": _CLASSES[f"{x}Tokenizer"] for name, x in _ALIASES.items()}
_BY_MODEL = {kind: FAMILIES[name].tokenizer for kind, name in MODEL_TYPES.items()}
_INSISTING = {kind for kind, name in MODEL_TYPES.items() if FAMILIES[name].insists}


def read_files(repository: Repository, for_model: bool, rows: int | None = None) -> Files | None:
    """Reads and rewrites a tokenizer's files. Returns None with no tokenizer.json or vocab.txt.

    A tokenizer that goes with a model's weights must give Transformers' tokens, or is refused.
    `rows` is the size of that model's embedding.
    """
    names = (SPEC, SETTINGS, OLD_SETTINGS, TEMPLATE)
    files = {name: decode_file(path) for name in names if (path := repository.find(name))}
    if SPEC in files:
        spec = repository.read_json(SPEC)
    elif words := repository.find("vocab.txt"):
        lines = decode_file(words).removesuffix("\n").split("\n")
        spec = spec_of({"type": "WordPiece", "vocab": {x.rstrip(): n for n, x in enumerate(lines)}})
    else:
        return None
    settings = repository.read_json(SETTINGS)
    config = repository.read_json("config.json")
    if SPEC in files and repository.is_export:  # it holds what its model was trained with
        return files
    for key in _REFUSED:
        if for_model and settings.get(key):
            raise UserError(f"{repository.name}: {SETTINGS}: {key}=true is not supported")

    try:
        kind = _choose_class(spec, settings, config, repository.name, for_model)
        if kind is None and SPEC not in files:
            kind = _CLASSES["BertTokenizer"]
        spec, settings = _rebuilt(
            repository, spec, settings, kind, rows or config.get("vocab_size")
        )
        if rows:
            spec, settings = _within_embedding(spec, settings, rows, files.get(TEMPLATE, ""))
    except (KeyError, TypeError, AttributeError) as error:  # JSON of another shape
        raise UserError(
            f"{repository.name}: {SPEC} or its settings lack an entry or have one of the wrong "
            f"kind ({error!r})"
        ) from error
    files.pop(OLD_SETTINGS, None)
    return files | {SPEC: json.dumps(spec, ensure_ascii=False), SETTINGS: json.dumps(settings)}


def _within_embedding(
    spec: JsonObject, settings: JsonObject, rows: int, template: str
) -> tuple[JsonObject, JsonObject]:
    """Removes the special tokens that have no row in the embedding, such as Gemma 3's for images.

    A text that spells one is then split like any other. Nothing is removed if one of them is
    needed to frame a text or a chat: that tokenizer is not this model's, and is refused later.
    """
    beyond = [token for token in spec.get("added_tokens", []) if token["id"] >= rows]
    if not beyond or not all(token["special"] for token in beyond):
        return spec, settings
    gone = [token["content"] for token in beyond]
    named = named_tokens(settings)
    framing = [named.get(key) for key in _ROLES if key != "pad_token"]
    framing += [spec.get("post_processor"), template, settings.get("chat_template")]
    if any(content in json.dumps(framing, ensure_ascii=False) for content in gone):
        return spec, settings

    def without_gone(value: object) -> object:
        if isinstance(value, list):
            return [x for x in value if not is_gone(x)]
        if isinstance(value, dict):
            return {key: without_gone(x) for key, x in value.items() if not is_gone(x)}
        return value

    def is_gone(token: object) -> bool:
        return (token.get("content") if isinstance(token, dict) else token) in gone

    # Transformers would add any token that the settings still named.
    settings = {key: without_gone(x) for key, x in settings.items() if not is_gone(x)}
    return spec | {"added_tokens": without_gone(spec["added_tokens"])}, settings


def survives_rebuilding(files: Files, class_name: str) -> bool:
    """Returns whether that Transformers class, which keeps only the vocabulary, splits alike."""
    spec = json.loads(files[SPEC])
    if spec.get("version", "1.0") != "1.0":  # no class rebuilds it
        return True
    if "merges" not in spec["model"] or spec["model"].get("ignore_merges"):
        return False
    rebuilt = _CLASSES[f"{class_name}Tokenizer"].build(spec, json.loads(files.get(SETTINGS, "{}")))

    def steps(stage: JsonObject | None) -> list[JsonObject]:
        stage = stage or {}
        return [without(x, "trim_offsets") for x in stage.get("pretokenizers", [stage])]

    return all(steps(spec.get(x)) == steps(rebuilt[x]) for x in ("normalizer", "pre_tokenizer"))


def _algorithm(spec: JsonObject) -> str:
    """Returns the kind of vocabulary, such as "WordPiece" or "byte-level BPE"."""
    model = spec["model"]
    inferred = "Unigram" if "unk_id" in model else "WordPiece"  # older files leave out the type
    name = model.get("type", "BPE" if "merges" in model else inferred)
    return "byte-level " + name if "ByteLevel" in str(spec.get("pre_tokenizer")) else name


def _choose_class(
    spec: JsonObject, settings: JsonObject, config: JsonObject, name: str, for_model: bool
) -> _TokenizerClass | None:
    """Returns the class that AutoTokenizer would use, or None to use tokenizer.json as it is."""
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if config.get("model_type") in _INSISTING:
        declared = None
    usual = _BY_MODEL.get(config.get("model_type", ""))
    chosen = (declared or (f"{usual}Tokenizer" if usual else "")).removesuffix("Fast")
    if chosen in _ALSO_AS_WRITTEN or spec.get("version", "1.0") != "1.0":
        return None

    actual = _algorithm(spec)
    if chosen in _CLASSES and _CLASSES[chosen].model == actual:
        return _CLASSES[chosen]
    if (chosen, actual) == ("LlamaTokenizer", "byte-level BPE") or not for_model:
        return None
    if declared:
        raise UserError(
            f"{name}: tokenizer_class={declared!r} is not supported for a {actual} vocabulary; to "
            f"use {SPEC} as it is, set it to {AS_WRITTEN!r} in {SETTINGS}"
        )
    log.warning(
        "%s names no tokenizer_class, so its %s is used as it is. Transformers would misread it "
        "as a %s",
        *(name, SPEC, chosen),
    )
    return None


def _rebuilt(
    repository: Repository,
    spec: JsonObject,
    settings: JsonObject,
    kind: _TokenizerClass | None,
    rows: int | None,
) -> tuple[JsonObject, JsonObject]:
    """Returns the spec and settings as the class `kind` rebuilds them, with its added tokens.

    `rows` is the number of the model's embeddings, if there is a model.
    """
    defaults = {f"{role}_token": x for role, x in (kind.tokens if kind else {}).items()}
    listed = settings.get("added_tokens_decoder")
    if listed is None:  # or the older files are stale
        settings = settings | repository.read_json(OLD_SETTINGS)
    settings = defaults | settings
    if spec.get("version", "1.0") != "1.0":
        return spec, settings
    if spec.get("padding"):
        settings.setdefault("pad_token", spec["padding"]["pad_token"])
    if spec.get("truncation"):
        settings.setdefault("truncation_side", spec["truncation"].get("direction", "Right").lower())

    named = named_tokens(settings)
    extra = settings.get("extra_special_tokens")
    if not (extra and isinstance(extra, list)):
        extra = settings.get("additional_special_tokens")
    if not extra and kind is _CLASSES["T5Tokenizer"]:
        extra = [f"<extra_id_{n}>" for n in range(settings.get("extra_ids", 100))]
    keys = [key for key in dict.fromkeys([*_ROLES, *named]) if key in named]
    special = [
        added_token(x, True) for x in [settings.get(k, named[k]) for k in keys] + (extra or [])
    ]
    if listed is None:
        special_texts = {x["content"] for x in special}
        old = repository.read_json("added_tokens.json")
        listed = {number: added_token(x, x in special_texts) for x, number in old.items()}
        listed |= {x["id"]: x for x in spec.get("added_tokens", [])}

    in_spec = [] if kind else spec.get("added_tokens", [])
    in_settings = [listed[n] for n in sorted(listed, key=int)]
    tokens = [added_token(x, False) for x in (*in_spec, *in_settings)]
    added = {x["content"]: x for x in tokens}
    for token in special:
        entry = added.setdefault(token["content"], token)
        entry["special"] |= token["content"] in named.values()

    vocab = spec["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {x: n for n, (x, _) in enumerate(vocab)}
    size = len(vocab)
    for content in [x for x in added if x not in ids]:
        if rows and size >= rows and content not in {x["content"] for x in tokens}:
            del added[content]  # a class's default, say, for which the model has no embedding
        else:
            ids[content] = size
            size += 1

    if kind:
        spec = kind.build(spec, settings) | {"post_processor": spec.get("post_processor")}
    if kind and kind.around:
        prefix, suffix = ([named[f"{role}_token"] for role in side] for side in kind.around)
        repeated = suffix if kind.doubles else []
        spec["post_processor"] = wrapping(prefix, suffix, ids, repeated, int(not kind.doubles))
    return spec | {"added_tokens": [{"id": ids[k]} | x for k, x in added.items()]}, settings
