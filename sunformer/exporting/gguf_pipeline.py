"""The steps that a tokenizer.json takes before its model, in one spelling for both its formats.

Each step is a string with all of its settings that are not the usual ones, such as
`BertNormalizer(strip_accents=false)`. So a setting that nobody has foreseen makes another string.
"""

import json
from collections.abc import Iterator

from sunformer.files import JsonObject

Pipeline = tuple[str, ...]

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_USUAL: JsonObject = {
    "behavior": "Isolated",
    "invert": False,
    "replacement": "▁",
    "whitespace_match": "only_space",
    "clean_text": True,
    "handle_chinese_chars": True,
    "lowercase": True,
    "strip_accents": True,
}
# What tokenizer_config.json, where a user sets them, calls these.
_CONFIG_NAMES = {"handle_chinese_chars": "tokenize_chinese_chars", "lowercase": "do_lower_case"}
_INERT = ("trim_offsets", "str_rep")  # of offsets; a copy of `replacement`
_DATA = "precompiled_charsmap"


def step(kind: str, **settings: object) -> str:
    """Formats a step as `Kind(setting=value)`, without the settings that are usual or inert."""
    shown = [
        f"{_CONFIG_NAMES.get(key, key)}={json.dumps(value, ensure_ascii=False)}"
        for key, value in sorted(settings.items())
        if value is not None and value != _USUAL.get(key) and key not in (*_INERT, _DATA)
    ]
    return f"{kind}({', '.join(shown)})" if shown else kind


def split_by(regex: str) -> str:
    return step("Split", pattern={"Regex": regex})


SPLIT_AT_SPACES = step("Split", pattern={"String": "▁"}, behavior="MergedWithNext")


def pipeline_of(spec: JsonObject) -> Pipeline:
    """Lists the normalizers and pre-tokenizers in the order in which they run."""
    stages = (spec.get(key) for key in ("normalizer", "piece_normalizer", "pre_tokenizer"))
    steps = [name for stage in flattened(*stages) for name in _spelled(stage)]
    if spec["model"].get("byte_level"):  # where format 2.0 says it
        steps.append("ByteLevel")
    return tuple(steps)


def charsmap_of(spec: JsonObject) -> str | None:
    """Returns SentencePiece's normalization table, in base64."""
    return next((x[_DATA] for x in flattened(spec.get("normalizer")) if _DATA in x), None)


def flattened(*stages: JsonObject | None) -> Iterator[JsonObject]:
    """Yields the steps of those stages, with each `Sequence` opened."""
    for stage in filter(None, stages):
        if stage["type"] == "Sequence":
            for key in ("normalizers", "pretokenizers", "decoders"):
                yield from flattened(*stage.get(key, []))
        else:
            yield stage


def _spelled(stage: JsonObject) -> Iterator[str]:
    """Yields a stage's steps. Format 1.0's ByteLevel and Metaspace are each several in 2.0."""
    settings = dict(stage)
    kind = settings.pop("type")
    if kind == "PrefixSpace" or (kind == "ByteLevel" and settings.pop("add_prefix_space", True)):
        yield "add_prefix_space=true"
    if kind == "ByteLevel":
        if settings.pop("use_regex", True):
            yield split_by(GPT2_WORDS)
        yield step(kind, **settings)
    elif kind == "Metaspace":
        yield from _metaspace(settings)
    elif kind != "PrefixSpace":
        regex = settings.get("pattern", {}).get("Regex")
        if isinstance(regex, dict):  # format 2.0 also names the engine
            settings["pattern"] = {"Regex": regex["pattern"]}
        yield step(kind, **settings)


def _metaspace(settings: JsonObject) -> Iterator[str]:
    if "prepend" in settings:  # format 2.0
        if settings.get("whitespace_match") == "any_unicode":
            del settings["whitespace_match"]
            yield "WhitespaceSplit"
        yield step("Metaspace", prepend_scheme=settings.pop("prepend"), **settings)
        return
    if settings.pop("add_prefix_space", True) is False:
        settings["prepend_scheme"] = "never"
    settings.setdefault("prepend_scheme", "always")
    splits = settings.pop("split", True)
    yield step("Metaspace", **settings)
    if splits:
        yield SPLIT_AT_SPACES
