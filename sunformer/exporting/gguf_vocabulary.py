"""Writes a tokenizer.json as one of llama.cpp's four tokenizers, which have few settings.

The tables list what each of them is known to compute. Any other step or setting is refused.
"""

import base64
import json
from collections.abc import Collection
from typing import NamedTuple

from gguf import GGUFWriter, TokenType
from gguf.vocab import bytes_to_unicode

from sunformer.data.tokenizer_files import SPEC
from sunformer.data.tokenizers import HubTokenizer
from sunformer.errors import UserError
from sunformer.exporting.gguf_pipeline import (
    GPT2_WORDS,
    SPLIT_AT_SPACES,
    Pipeline,
    charsmap_of,
    flattened,
    pipeline_of,
    split_by,
    step,
)
from sunformer.files import JsonObject

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = "".join(rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{x}{_LOWER}{y}|" for x, y in ("*+", "+*"))
# By the steps before bytes are merged: llama.cpp's name for them, for each `ignore_merges`.
_SPLITTERS: dict[Pipeline, dict[bool, str]] = {
    (split_by(GPT2_WORDS),): {False: "gpt-2"},
    (step("Digits", individual_digits=True), split_by(GPT2_WORDS)): {False: "smollm"},
    (split_by(_WORDS + r"\p{N}" + _REST),): {False: "qwen2"},
    ("NFC", split_by(_WORDS + r"\p{N}" + _REST)): {False: "qwen2"},
    (split_by(_WORDS + r"\p{N}{1,3}" + _REST),): {False: "smaug-bpe", True: "llama-bpe"},
    (split_by(_BY_CASE + r"\p{N}" + _REST.replace(r"\n]*", r"\n/]*", 1)),): {True: "tekken"},
    (split_by(r" ?[^(\s|[.,!?…。，、।۔،])]+"),): {False: "bloom"},
}

_PREPEND = step("Prepend", prepend="▁")
_ESCAPE = step("Replace", pattern={"String": " "}, content="▁")
_ALWAYS, _FIRST, _NEVER = (
    step("Metaspace", prepend_scheme=x) for x in ("always", "first", "never")
)
# For SentencePiece's BPE: whether a space goes before the text.
_SPACE_PREFIXES: dict[Pipeline, bool] = {
    (_PREPEND, _ESCAPE): True,
    (_ESCAPE,): False,
    # Gemma's, where no space is left to split at.
    (_ESCAPE, step("Split", pattern={"String": " "}, behavior="MergedWithPrevious")): False,
    (_ALWAYS,): True,
    (_ALWAYS, SPLIT_AT_SPACES): True,
    (_FIRST,): True,
    (_FIRST, SPLIT_AT_SPACES): True,
    (_NEVER,): False,
    (_NEVER, SPLIT_AT_SPACES): False,
}
_UNIGRAM = ("Precompiled", "WhitespaceSplit", _ALWAYS, SPLIT_AT_SPACES)
_WORD_PIECE = ("BertNormalizer", "BertPreTokenizer")

# The post-processor is judged by the tokens that it adds. The others act on no token here.
_PARTS = {"normalizer", "piece_normalizer", "pre_tokenizer", "model", "added_tokens", "decoder"}
_PARTS |= {"post_processor", "version", "truncation", "padding", "role_to_token"}
_BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(256)}
_NO_MERGE = "∅ ∅"  # llama.cpp needs one, and no byte is spelt like this


class Vocabulary(NamedTuple):
    """What the rest of the file needs to know of the tokenizer that was written."""

    is_word_piece: bool
    has_space_prefix: bool  # before a text, and after each added token


def add_vocabulary(writer: GGUFWriter, tokenizer: HubTokenizer, size: int) -> Vocabulary:
    """Writes `size` tokens, and how a text is split into them."""
    spec = json.loads(tokenizer.files()[SPEC])
    model = spec["model"]
    pipeline = pipeline_of(spec)
    _require_only(spec, _PARTS)
    known = {number: token for token, number in tokenizer.fast.get_vocab().items()}
    tokens = [known.get(number, f"[unused {number}]") for number in range(size)]
    kinds = [TokenType.NORMAL if number in known else TokenType.UNUSED for number in range(size)]
    for added in spec.get("added_tokens", []):
        if added["id"] < size:  # Gemma 3 has one past its embedding
            _check_added(added, pipeline, is_mask=added["id"] == tokenizer.special_ids.get("mask"))
            kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if SPLIT_AT_SPACES in pipeline:
        _require_no_inner_space(tokens, kinds)

    is_word_piece = "continuing_subword_prefix" in model and "merges" not in model
    has_space_prefix = False
    if is_word_piece:
        _add_word_pieces(writer, spec, pipeline, tokens, kinds)
    elif isinstance(model["vocab"], list):
        _add_unigrams(writer, spec, pipeline, size)
    elif "ByteLevel" in pipeline:
        _add_byte_pairs(writer, spec, pipeline)
    elif model.get("byte_fallback"):
        _add_sentence_pieces(writer, spec, pipeline, tokens, kinds)
        has_space_prefix = _SPACE_PREFIXES[pipeline]
    else:
        raise unsupported("a vocabulary that cannot spell every byte")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    unknown = model.get("unk_id")
    if model.get("unk_token"):
        unknown = tokenizer.fast.token_to_id(model["unk_token"])
    if unknown is not None:
        writer.add_unk_token_id(unknown)
    return Vocabulary(is_word_piece, has_space_prefix)


def unsupported(trait: str) -> UserError:
    return UserError(f"llama.cpp has no tokenizer with {trait}; export it as hf")


def _require_only(settings: JsonObject, honoured: Collection[str], where: str = "") -> None:
    """Refuses any setting that is on and is not in `honoured`."""
    for key, value in settings.items():
        if value and key not in honoured:
            raise unsupported(f"{key}={json.dumps(value, ensure_ascii=False):.80}{where}")


def _require_pipeline(pipeline: Pipeline, known: Collection[Pipeline]) -> None:
    """Refuses an unknown pipeline, naming the first step at which it leaves all known ones."""
    if pipeline in known:
        return
    for count, name in enumerate(pipeline, 1):
        if not any(x[:count] == pipeline[:count] for x in known):
            place = f"after {pipeline[count - 2]:.40}" if count > 1 else "as its first step"
            raise unsupported(f"this kind of vocabulary and {name:.200} {place}")
    raise unsupported(f"this kind of vocabulary and only these steps: {list(pipeline)}")


def _require_decoders(spec: JsonObject, *known: str) -> None:
    for decoder in flattened(spec.get("decoder")):
        if decoder["type"] not in known:
            raise unsupported(f"this kind of vocabulary and the decoder {decoder['type']}")


def _require_no_inner_space(tokens: list[str], kinds: list[TokenType]) -> None:
    """Refuses a token that spans a space, since llama.cpp does not split at spaces."""
    for token, kind in zip(tokens, kinds, strict=True):
        if kind == TokenType.NORMAL and "▁" in token[1:]:
            raise unsupported(f"Metaspace(split=true) and a token such as {token!r}")


def _check_added(token: JsonObject, pipeline: Pipeline, is_mask: bool) -> None:
    """Refuses an added token that is normalized or strips spaces: llama.cpp matches raw text."""
    honoured = {"id", "content", "special"}
    # Only the head for masked tokens reads the mask, and that is not exported.
    if is_mask or pipeline in (_UNIGRAM, _WORD_PIECE):  # those two drop spaces anyway
        honoured |= {"lstrip", "rstrip"}
    has_space = not {" ", "▁"}.isdisjoint(token["content"])
    changes_token = _PREPEND in pipeline or (_ESCAPE in pipeline and has_space)
    if not changes_token and pipeline != _WORD_PIECE:
        honoured.add("normalized")
    _require_only(token, honoured, f" on the added token {token['content']!r}")


def _merges(model: JsonObject) -> list[list[str]]:
    return [x.split(" ") if isinstance(x, str) else x for x in model["merges"]]


def _add_byte_pairs(writer: GGUFWriter, spec: JsonObject, pipeline: Pipeline) -> None:
    model = spec["model"]
    splitters = {(*steps, "ByteLevel"): names for steps, names in _SPLITTERS.items()}
    if not model["merges"]:  # it then makes no difference where a text is split
        splitters[("ByteLevel",)] = {False: "gpt-2"}
    _require_pipeline(pipeline, splitters)
    ignores_merges = bool(model.get("ignore_merges"))
    if ignores_merges not in splitters[pipeline]:
        raise unsupported(f"this way of splitting and ignore_merges={json.dumps(ignores_merges)}")
    honoured = {"type", "vocab", "merges", "byte_level", "ignore_merges", "fuse_unk"}
    if model["vocab"].keys() >= set(bytes_to_unicode().values()):  # so nothing is unknown
        honoured |= {"unk_token", "byte_fallback"}
    _require_only(model, honoured)
    _require_decoders(spec, "ByteLevel")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitters[pipeline][ignores_merges])
    writer.add_token_merges([" ".join(pair) for pair in _merges(model)] or [_NO_MERGE])


def _add_sentence_pieces(
    writer: GGUFWriter,
    spec: JsonObject,
    pipeline: Pipeline,
    tokens: list[str],
    kinds: list[TokenType],
) -> None:
    """Writes SentencePiece BPE. llama.cpp merges by score, so the first merge scores highest."""
    model = spec["model"]
    _require_pipeline(pipeline, _SPACE_PREFIXES)
    _require_only(model, {"type", "vocab", "merges", "byte_fallback", "unk_token", "fuse_unk"})
    _require_decoders(spec, "Replace", "ByteFallback", "Fuse", "Strip", "Metaspace")
    for name, byte in _BYTE_TOKENS.items():
        if name not in model["vocab"] and not (byte < 128 and chr(byte) in model["vocab"]):
            raise unsupported(f"byte_fallback and no token {name}")
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(_merges(model)):
        ranks.setdefault("".join(pair), rank)
    # The pieces that merging can reach.
    pieces = ranks.keys() | {token for token in tokens if len(token) == 1}
    for number, token in enumerate(tokens):
        if token in _BYTE_TOKENS:
            kinds[number] = TokenType.BYTE
        elif kinds[number] == TokenType.USER_DEFINED and "▁" in token and token in pieces:
            kinds[number] = TokenType.NORMAL  # Gemma's runs of spaces, which merging makes
        elif kinds[number] == TokenType.NORMAL and token not in pieces:
            halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
            if any(left in pieces and right in pieces for left, right in halves):
                raise unsupported(f"a token that no merge makes, such as {token!r}")
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
    writer.add_add_space_prefix(_SPACE_PREFIXES[pipeline])


def _add_unigrams(writer: GGUFWriter, spec: JsonObject, pipeline: Pipeline, size: int) -> None:
    model = spec["model"]
    _require_pipeline(pipeline, [_UNIGRAM])
    _require_only(model, {"type", "vocab", "unk_id"})
    _require_decoders(spec, "Metaspace")
    scores = [float(score) for _, score in model["vocab"]][:size]
    writer.add_tokenizer_model("t5")
    writer.add_token_scores(scores + [0.0] * (size - len(scores)))
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    writer.add_precompiled_charsmap(base64.b64decode(charsmap_of(spec) or ""))


def _add_word_pieces(
    writer: GGUFWriter,
    spec: JsonObject,
    pipeline: Pipeline,
    tokens: list[str],
    kinds: list[TokenType],
) -> None:
    """Writes WordPiece. llama.cpp marks the pieces that begin a word, not those that go on."""
    model = spec["model"]
    _require_pipeline(pipeline, [_WORD_PIECE])
    honoured = {"type", "vocab", "unk_token", "continuing_subword_prefix"}
    if model.get("max_input_chars_per_word", 100) >= 100:  # llama.cpp has no such limit
        honoured.add("max_input_chars_per_word")
    _require_only(model, honoured)
    _require_decoders(spec, "WordPiece")
    prefix = model["continuing_subword_prefix"]
    if not prefix:
        raise unsupported('continuing_subword_prefix=""')
    for number, token in enumerate(tokens):
        if kinds[number] == TokenType.NORMAL:
            continues = token.startswith(prefix) and token != prefix
            tokens[number] = token.removeprefix(prefix) if continues else f"▁{token}"
    writer.add_tokenizer_model("bert")
