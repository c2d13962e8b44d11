"""A tokenizer.json as one of llama.cpp's four tokenizers, which are code with few settings."""

import base64
import json
from collections.abc import Callable, Iterator, Sequence

from gguf import GGUFWriter, TokenType

from sunformer.data.chat import template_of
from sunformer.data.tokenizer_files import SPEC
from sunformer.data.tokenizers import HubTokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = "".join(rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{x}{_LOWER}{y}|" for x, y in ("*+", "+*"))
# llama.cpp's name for each way of splitting a text before its bytes are merged.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_BY_CASE + r"\p{N}" + _REST.replace(r"\n]*", r"\n/]*", 1),): "tekken",
    (r" ?[^(\s|[.,!?…。，、।۔،])]+",): "bloom",
}
_NO_TEXT = "ÿ"  # the byte 0xFF, which UTF-8 never has. Without an end of text, it takes token 11
_NO_MERGE = "∅ ∅"  # it needs one, and no byte is spelt like this


def add_vocabulary(
    writer: GGUFWriter,
    tokenizer: HubTokenizer,
    size: int,
    ends: Sequence[int | None],
    has_suffix: bool,
) -> None:
    """With `size` tokens. `ends` stop a continuation, and a prompt has no suffix."""
    spec = json.loads(tokenizer.files()[SPEC])
    model, steps = spec["model"], [*_steps(spec.get("normalizer"), spec.get("pre_tokenizer"))]
    known = {number: token for token, number in tokenizer.fast.get_vocab().items()}
    tokens = [known.get(number, f"[unused {number}]") for number in range(size)]
    kinds = [TokenType.NORMAL if number in known else TokenType.UNUSED for number in range(size)]
    for x in spec["added_tokens"]:
        kinds[x["id"]] = TokenType.CONTROL if x["special"] else TokenType.USER_DEFINED

    if "continuing_subword_prefix" in model and "merges" not in model:
        _add_word_pieces(writer, steps, tokens, kinds)
    elif isinstance(model["vocab"], list):
        _add_unigrams(writer, model, steps, size)
    elif model.get("byte_fallback"):
        _add_sentence_pieces(writer, model, steps, tokens, kinds)
    else:
        _add_byte_pairs(writer, model, steps)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    prefix, suffix = tokenizer.prefix, tokenizer.suffix * has_suffix
    if len(prefix) > 1 or len(suffix) > 1:
        raise _unknown("puts several tokens at one end of a text")
    writer.add_add_bos_token(bool(prefix))
    writer.add_add_eos_token(bool(suffix))
    ends = [*suffix, *ends] or _found(tokenizer, _NO_TEXT)
    marks: dict[Callable[[int], None], Sequence[int | None]] = {
        writer.add_bos_token_id: [*prefix, tokenizer.marks.get("bos"), *ends],
        writer.add_eos_token_id: ends,
        writer.add_eot_token_id: ends[1 + len(suffix) :],
        writer.add_sep_token_id: suffix,
        writer.add_pad_token_id: [tokenizer.marks.get("pad")],
        writer.add_unk_token_id: [model.get("unk_id"), *_found(tokenizer, model.get("unk_token"))],
    }
    for add, choices in marks.items():
        if usable := [x for x in choices if x is not None]:
            add(usable[0])
    if template := template_of(tokenizer):
        writer.add_chat_template(template)


def _found(tokenizer: HubTokenizer, token: str | None) -> list[int | None]:
    return [tokenizer.fast.token_to_id(token)] if token else []


def _unknown(trait: str) -> UserError:
    return UserError(f"llama.cpp has no tokenizer like this one, which {trait}; export it as hf")


def _steps(*stages: JsonObject | None) -> Iterator[JsonObject]:
    for stage in filter(None, stages):
        inner = stage.get("normalizers", stage.get("pretokenizers"))
        yield from [stage] if inner is None else _steps(*inner)


def _merges(model: JsonObject) -> list[list[str]]:
    return [x.split(" ") if isinstance(x, str) else x for x in model["merges"]]


def _starts_with_space(steps: list[JsonObject]) -> bool:
    spaced = (x for x in steps if x["type"] in ("Metaspace", "Prepend"))
    return any(x.get("prepend_scheme") != "never" and x.get("add_prefix_space", 1) for x in spaced)


def _add_byte_pairs(writer: GGUFWriter, model: JsonObject, steps: list[JsonObject]) -> None:
    if not any(x["type"] == "ByteLevel" for x in steps):
        raise _unknown("cannot spell every byte")
    if any(x.get("add_prefix_space") for x in steps):
        raise _unknown("adds a space before a text")
    splits = (x for x in steps if x.get("use_regex", True) and x["type"] != "NFC")
    way = tuple(x.get("pattern", {}).get("Regex", x["type"]) for x in splits)
    if not (name := _SPLITTERS.get(way) if model["merges"] else "gpt-2"):
        raise _unknown(f"splits a text by {' and '.join(way) or 'nothing'}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in _merges(model)] or [_NO_MERGE])


def _add_sentence_pieces(
    writer: GGUFWriter,
    model: JsonObject,
    steps: list[JsonObject],
    tokens: list[str],
    kinds: list[TokenType],
) -> None:
    """It joins the two neighbours whose token has the highest score, which is the first merge."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(_merges(model))))}
    spelt = {f"<0x{byte:02X}>" for byte in range(256)}
    for number, token in enumerate(tokens):
        if token in spelt:
            kinds[number] = TokenType.BYTE
        elif kinds[number] == TokenType.USER_DEFINED:
            tokens[number] = token.replace("▁", " ")  # these are looked for before that change
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
    writer.add_add_space_prefix(_starts_with_space(steps))


def _add_unigrams(
    writer: GGUFWriter, model: JsonObject, steps: list[JsonObject], size: int
) -> None:
    scores = [float(score) for _, score in model["vocab"]]
    writer.add_tokenizer_model("t5")
    writer.add_token_scores(scores + [0.0] * (size - len(scores)))
    writer.add_add_space_prefix(_starts_with_space(steps))
    writer.add_remove_extra_whitespaces(True)
    for table in filter(None, (x.get("precompiled_charsmap") for x in steps)):
        writer.add_precompiled_charsmap(base64.b64decode(table))


def _add_word_pieces(
    writer: GGUFWriter, steps: list[JsonObject], tokens: list[str], kinds: list[TokenType]
) -> None:
    """It marks the pieces that begin a word, and not those that continue one."""
    if not any(x.get("lowercase") for x in steps):
        raise _unknown("has word pieces in both cases")
    for number, token in enumerate(tokens):
        if kinds[number] == TokenType.NORMAL:
            tokens[number] = token[2:] if token.startswith("##") else f"▁{token}"
    writer.add_tokenizer_model("bert")
