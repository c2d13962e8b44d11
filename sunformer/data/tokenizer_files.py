"""The files of a Hugging Face tokenizer, and the parts of a tokenizer.json in its version 1.0."""

from collections.abc import Iterable, Sequence

from sunformer.files import JsonObject

Files = dict[str, str]  # a tokenizer's files in Hugging Face's format, by name

SPEC, SETTINGS, OLD_SETTINGS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
AS_WRITTEN = "PreTrainedTokenizerFast"  # the class that takes tokenizer.json as it is

_FLAGS = ("single_word", "lstrip", "rstrip")


def spec_of(model: JsonObject, **parts: object) -> JsonObject:
    """Builds a whole tokenizer.json around `model`. The parts that are not given are null."""
    others = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    return {"version": "1.0", "added_tokens": [], "model": model} | dict.fromkeys(others) | parts


def byte_level(prefix_space: bool = False, regex: bool = True) -> JsonObject:
    flags = {"add_prefix_space": prefix_space, "trim_offsets": True, "use_regex": regex}
    return {"type": "ByteLevel"} | flags


def added_token(token: str | JsonObject, special: bool) -> JsonObject:
    given: JsonObject = {"content": token} if isinstance(token, str) else token
    special = given.get("special", special)
    fields = {"content": given["content"]} | {flag: given.get(flag, False) for flag in _FLAGS}
    return fields | {"normalized": given.get("normalized", not special), "special": special}


def wrapping(
    prefix: Sequence[str],
    suffix: Sequence[str],
    ids: dict[str, int],
    between: Sequence[str] = (),
    second_type: int = 1,
) -> JsonObject:
    """Builds a post-processor that puts special tokens around a text, and `between` a pair."""

    def around(before: Iterable[str], text: str, part: int) -> list[JsonObject]:
        first, last = (
            [{"SpecialToken": {"id": x, "type_id": part}} for x in side]
            for side in (before, suffix)
        )
        return [*first, {"Sequence": {"id": text, "type_id": part}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": around(prefix, "A", 0),
        "pair": around(prefix, "A", 0) + around(between, "B", second_type),
        "special_tokens": {
            x: {"id": x, "ids": [ids[x]], "tokens": [x]} for x in (*prefix, *suffix, *between)
        },
    }


def named_tokens(settings: JsonObject) -> dict[str, str]:
    """Returns the special tokens that the settings name, such as `eos_token`, by name."""
    extra = settings.get("extra_special_tokens")
    named = {key: x for key, x in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    named = {key: x.get("content") if isinstance(x, dict) else x for key, x in named.items()}
    return {key: x for key, x in named.items() if isinstance(x, str)}
