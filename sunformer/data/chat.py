"""Chats as tokens, through the tokenizer's own template, which runs in Jinja's sandbox."""

import functools
import json
import re
import time
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sunformer.data.records import Messages
from sunformer.data.tokenizer_files import TEMPLATE, named_tokens
from sunformer.data.tokenizers import HubTokenizer, Tokenizer
from sunformer.errors import UserError


def chat_prompt(tokenizer: Tokenizer, messages: Messages) -> np.ndarray:
    """Up to where the assistant's next turn starts."""
    return tokenizer.encode(_render(tokenizer, messages, prompt=True))


def chat_tokens(tokenizer: Tokenizer, messages: Messages) -> tuple[np.ndarray, np.ndarray]:
    """The whole chat, and which of its tokens are the assistant's."""
    text = _render(tokenizer, messages, prompt=False)
    assert isinstance(tokenizer, HubTokenizer)
    tokens = tokenizer.encode(text)
    spoken = np.zeros(len(tokens), bool)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            before = _render(tokenizer, messages[:turn], prompt=True) if turn else ""
            after = _render(tokenizer, messages[: turn + 1], prompt=False)
            if not (text.startswith(before) and text.startswith(after)):
                raise UserError(
                    "the chat template rewrites earlier turns, so the assistant's cannot be found; "
                    "give prompts and completions instead"
                )
            first, end = (tokenizer.count_within(tokens, start) for start in (before, after))
            spoken[first:end] = True
    return tokens, spoken


@functools.lru_cache(4)
def turn_end(tokenizer: Tokenizer) -> int | None:
    """The special token that the template puts after what the assistant says, if there is one."""
    said = "The last word"
    chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": said}]
    try:
        _, found, rest = _render(tokenizer, chat, prompt=False).rpartition(said)
    except UserError:  # it has no template that works, which only a chat needs
        return None
    assert isinstance(tokenizer, HubTokenizer)
    after = tokenizer.encode(rest).tolist() if found else []
    return next((x for x in after if tokenizer.added.get(x, "").strip()), None)


def _render(tokenizer: Tokenizer, messages: Messages, prompt: bool) -> str:
    template, variables = _template(tokenizer)
    try:
        return template.render(messages=messages, add_generation_prompt=prompt, **variables)
    except (jinja2.TemplateError, TypeError, OverflowError) as error:
        raise UserError(f"the chat template refused this chat: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **more: Any
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


@functools.lru_cache(4)
def _template(tokenizer: Tokenizer) -> tuple[jinja2.Template, Mapping[str, object]]:
    stored = (
        tokenizer.settings.get("chat_template") if isinstance(tokenizer, HubTokenizer) else None
    )
    if isinstance(stored, list):
        stored = {x["name"]: x["template"] for x in stored}
    if isinstance(stored, dict):
        stored = stored.get("default")
    if not (source := tokenizer.files().get(TEMPLATE, stored)):
        raise UserError("the tokenizer has no chat template; name a chat model's as the tokenizer")
    assert isinstance(tokenizer, HubTokenizer)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    # Transformers' own tag marks the assistant's turns, which are found here without it.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    variables = named_tokens(tokenizer.settings) | {"tools": None, "documents": None}
    if tokenizer.version == 1:
        marks = tokenizer.marks.items()
        variables = {f"{role}_token": tokenizer.fast.id_to_token(x) for role, x in marks}
    try:
        return sandbox.from_string(source), variables
    except jinja2.TemplateError as error:
        raise UserError(f"the tokenizer's chat template is broken: {error}") from None
