"""Writes a GGUF file's special tokens, stop tokens and chat template."""

import json

import numpy as np
from gguf import GGUFWriter

from sunformer.checkpoints.model_source import ModelSource
from sunformer.data.chat import chat_prompt, template_of
from sunformer.data.pairs import encode_pair
from sunformer.data.tokenizer_files import SPEC
from sunformer.data.tokenizers import HubTokenizer
from sunformer.errors import UserError
from sunformer.exporting.gguf_vocabulary import Vocabulary, unsupported

_NO_TEXT = "ÿ"  # the byte 0xFF, which UTF-8 never has. Without an end of text, it takes token 11
_CHAT = [
    {"role": "user", "content": "A question"},
    {"role": "assistant", "content": "An answer"},
    {"role": "user", "content": "Another"},
]
# llama.cpp's space prefix, as a normalizer.
_SPACE_PREFIX = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]


def add_special_tokens(
    writer: GGUFWriter, model: ModelSource, tokenizer: HubTokenizer, vocabulary: Vocabulary
) -> None:
    """Writes the tokens that start, separate and end texts."""
    a = model.architecture
    prefix = tokenizer.prefix
    suffix = [] if a.is_causal_lm else tokenizer.suffix  # a prompt has none
    if len(prefix) > 1 or len(suffix) > 1:
        raise unsupported("several tokens at one end of a text")
    if vocabulary.is_word_piece and not (prefix and suffix):
        raise unsupported("word pieces and no special token at each end of a text")
    doubles_separator = bool(suffix) and not vocabulary.is_word_piece  # as RoBERTa does
    if a.is_reranker or (model.usage.pair_column and not a.embeds):
        between = suffix + suffix if doubles_separator else suffix
        _check_pairs(model, tokenizer, prefix, between, suffix)
    writer.add_add_bos_token(bool(prefix))
    writer.add_add_eos_token(bool(suffix))
    writer.add_add_sep_token(doubles_separator)

    ends = _ends(model, tokenizer, suffix)
    end_writers = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    if len(ends) > len(end_writers):
        raise unsupported(f"more than three end tokens, and eos_token_id gives {ends}")
    for add, token in zip(end_writers, ends, strict=False):
        add(token)
    starts = [x for x in (*prefix, tokenizer.special_ids.get("bos"), *ends) if x is not None]
    if starts:
        writer.add_bos_token_id(starts[0])
    if suffix:
        writer.add_sep_token_id(suffix[0])
    if "pad" in tokenizer.special_ids:
        writer.add_pad_token_id(tokenizer.special_ids["pad"])


def _ends(model: ModelSource, tokenizer: HubTokenizer, suffix: list[int]) -> list[int]:
    """Lists the end tokens. The first also follows an input, and is a template's `eos_token`."""
    ends = list(suffix)
    if "eos" in tokenizer.special_ids and "eos_token" in (template_of(tokenizer) or ""):
        ends.append(tokenizer.special_ids["eos"])
    ends += [x for x in model.stop_tokens if x < model.architecture.vocab_size]
    no_text = tokenizer.fast.token_to_id(_NO_TEXT)
    if not ends and no_text is not None:
        return [no_text]
    return list(dict.fromkeys(ends))


def _check_pairs(
    model: ModelSource,
    tokenizer: HubTokenizer,
    before: list[int],
    between: list[int],
    after: list[int],
) -> None:
    """Refuses a model of pairs, unless llama.cpp gives it the same tokens and token types."""
    text = np.zeros(1, int)
    tokens, is_first_type, _ = encode_pair(tokenizer, text, text, length=64)
    if model.architecture.token_types > 1 and not is_first_type.all():
        raise UserError(
            "llama.cpp has no token types, so it would give this model's pairs other scores "
            f"(type_vocab_size={model.architecture.token_types}); export it as hf"
        )
    if tokens.tolist() != [*before, 0, *between, 0, *after]:
        raise unsupported("this post_processor's layout of a pair")


def add_chat_template(writer: GGUFWriter, tokenizer: HubTokenizer, vocabulary: Vocabulary) -> None:
    """Writes the chat template, if there is one."""
    template = template_of(tokenizer)
    if not template:
        return
    _check_chat(tokenizer, vocabulary)
    templates = [{"name": "default", "template": template}]
    for_tools = template_of(tokenizer, with_tools=True)
    if for_tools and for_tools != template:
        templates.append({"name": "tool_use", "template": for_tools})
    writer.add_chat_template(templates)


def _check_chat(tokenizer: HubTokenizer, vocabulary: Vocabulary) -> None:
    """Refuses a template whose chats would get other tokens in llama.cpp."""
    try:
        tokens = chat_prompt(tokenizer, _CHAT).tolist()
    except UserError:  # the model has then had no such chat here either
        return
    if tokens[: len(tokenizer.prefix)] != tokenizer.prefix:
        raise UserError(
            "llama.cpp would start each chat with the bos_token, which this chat_template leaves "
            "out; export it as hf"
        )
    if vocabulary.has_space_prefix and tokens != chat_prompt(_spaced(tokenizer), _CHAT).tolist():
        raise UserError(
            "llama.cpp would put a space before each turn of a chat, where this tokenizer's "
            "prepend_scheme puts none; export it as hf"
        )


def _spaced(tokenizer: HubTokenizer) -> HubTokenizer:
    """Makes a tokenizer that puts a space wherever llama.cpp does."""
    spec = json.loads(tokenizer.files()[SPEC])
    spec.pop("piece_normalizer", None)
    spec["pre_tokenizer"] = None
    spec["normalizer"] = {"type": "Sequence", "normalizers": _SPACE_PREFIX}
    for token in spec.get("added_tokens", []):
        token["normalized"] = False
    return HubTokenizer(tokenizer.files() | {SPEC: json.dumps(spec)})
