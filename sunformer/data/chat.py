"""Renders chats with the tokenizer's chat template, in Jinja's sandbox, and tokenizes them."""

import datetime
import functools
import json
import re
from typing import Any, NamedTuple, NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sunformer.data.messages import Messages, carries_loss
from sunformer.data.tokenizer_files import TEMPLATE, named_tokens
from sunformer.data.tokenizers import HubTokenizer, Tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject

Tools = list[JsonObject] | None  # the functions that a chat may call


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Messages,
    tools: Tools = None,
    variables: JsonObject | None = None,
) -> np.ndarray:
    """Tokenizes a chat with the generation prompt, up to where the assistant's turn starts."""
    return tokenizer.encode(render_prompt(tokenizer, messages, tools, variables))


def render_prompt(
    tokenizer: Tokenizer,
    messages: Messages,
    tools: Tools = None,
    variables: JsonObject | None = None,
    *,
    continues: bool = False,
) -> str:
    """Renders a chat up to the assistant's turn, or if it `continues`, to its last message's end.

    `variables` are the template's own, such as `enable_thinking`. Those or `tools` are refused if
    the template has no use for them.
    """
    source = template_of(tokenizer, bool(tools)) or ""
    for name in variables or {}:
        if name in ("messages", "tools", "add_generation_prompt"):
            raise UserError(f"{name} cannot be set as a variable of the chat template")
        if source and not re.search(rf"\b{re.escape(name)}\b", source):
            raise UserError(f"the chat template has no variable {name!r}")
    text = _render(tokenizer, messages, not continues, tools, given=variables)
    if tools and text == _render(tokenizer, messages, not continues, given=variables):
        raise UserError("the chat template leaves out tools; use a model whose template has them")
    if not continues:
        return text
    content = messages[-1]["content"].lstrip()
    start = text.rfind(content.rstrip())
    if start < 0:
        raise UserError("the chat template rewrites the last message, so it cannot be continued")
    kept = content if text.startswith(content, start) else content.rstrip()  # it may be trimmed
    return text[:start] + kept


class ChatTokens(NamedTuple):
    """A tokenized chat with its loss mask."""

    tokens: np.ndarray
    is_answer: np.ndarray  # the assistant's tokens that carry the loss
    is_muted: np.ndarray  # those of its turns that have a weight of 0


def chat_tokens(
    tokenizer: Tokenizer,
    messages: Messages,
    tools: Tools = None,
    date: str | None = None,
    *,
    last_only: bool = False,
) -> list[ChatTokens]:
    """Tokenizes a whole chat, and marks the assistant's turns. The template's today is `date`.

    Some templates rewrite a turn once later ones follow, as Qwen3's drops its thinking. Each such
    turn is then given again, in a chat that ends with it.
    """
    turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    render = functools.partial(_render, tokenizer, tools=tools, date=date)
    # For each text, the turns in it: what comes before one, that with the turn, and if it counts.
    chats: dict[str, list[tuple[str, str, bool]]] = {render(messages, False): []}
    assert isinstance(tokenizer, HubTokenizer)
    for turn in reversed(turns[-1:] if last_only else turns):
        before = render(messages[:turn], True) if turn else ""
        after = render(messages[: turn + 1], False)
        if not after.startswith(before):
            raise UserError(
                "the chat template's prompt is not how it starts the assistant's turn, so that "
                "cannot be found; give prompts and completions instead"
            )
        if carries_loss(messages[turn]) and not any(text.startswith(after) for text in chats):
            chats[after] = []
        holders = [text for text in chats if text.startswith(after)]
        if carries_loss(messages[turn]):
            chats[holders[0]].append((before, after, True))
        else:
            for text in holders:
                chats[text].append((before, after, False))

    found = []
    for text, spans in chats.items():
        tokens = tokenizer.encode(text)
        is_answer, is_muted = np.zeros((2, len(tokens)), bool)
        for before, after, counts in spans:
            span = slice(*(tokenizer.count_within(tokens, x) for x in (before, after)))
            (is_answer if counts else is_muted)[span] = True
        found.append(ChatTokens(tokens, is_answer, is_muted))
    return found


def require_tool_support(tokenizer: Tokenizer, messages: Messages, tools: Tools) -> None:
    """Raises if the chat template drops the chat's tools, tool calls or tool results.

    A template without tool support renders the same text when they are changed.
    """

    def with_other_calls(message: JsonObject) -> JsonObject:
        calls = [x | {"function": x["function"] | {"name": "?"}} for x in message["tool_calls"]]
        return message | {"tool_calls": calls}

    other_calls = [with_other_calls(x) if "tool_calls" in x else x for x in messages]
    other_results = [x | {"content": f"?{x}"} if x["role"] == "tool" else x for x in messages]
    for what, chat, offered in (
        ("tool calls", other_calls, tools),
        ("tool results", other_results, tools),
        ("tools", messages, None),
    ):
        if (chat, offered) == (messages, tools):
            continue
        if _render(tokenizer, chat, False, offered) == _render(tokenizer, messages, False, tools):
            raise UserError(
                f"the chat has {what}, which the chat template leaves out; use a model or a "
                "tokenizer whose template has them"
            )


@functools.lru_cache(4)
def end_of_turn_token(tokenizer: Tokenizer) -> int | None:
    """Returns the end-of-turn token that the template puts after an assistant's turn, or None."""
    said = "The last word"
    chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": said}]
    try:
        _, found, rest = _render(tokenizer, chat, prompt=False).rpartition(said)
    except UserError:  # it has no template that works, which only a chat needs
        return None
    assert isinstance(tokenizer, HubTokenizer)
    after = tokenizer.encode(rest).tolist() if found else []
    return next((x for x in after if tokenizer.added.get(x, "").strip()), None)


def prints_date(tokenizer: Tokenizer) -> bool:
    """Returns whether the chat template's output depends on the current date."""
    return any("strftime_now" in (template_of(tokenizer, x) or "") for x in (False, True))


def _render(
    tokenizer: Tokenizer,
    messages: Messages,
    prompt: bool,
    tools: Tools = None,
    date: str | None = None,
    given: JsonObject | None = None,
) -> str:
    """Applies the chat template. `prompt` is Transformers' `add_generation_prompt`."""
    template, variables = _template(tokenizer, bool(tools))
    now = datetime.datetime.fromisoformat(date) if date else datetime.datetime.now()
    variables = variables | {"strftime_now": now.strftime} | ({"tools": tools} if tools else {})
    variables |= given or {}
    try:
        return template.render(messages=messages, add_generation_prompt=prompt, **variables)
    except (jinja2.TemplateError, TypeError, OverflowError) as error:
        raise UserError(f"the chat template refused this chat: {error}") from None


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **more: Any
) -> str:
    """Serializes a value for the `tojson` filter, without the HTML escapes of Jinja's own."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


def template_of(tokenizer: Tokenizer, with_tools: bool = False) -> str | None:
    """Returns the source of the tokenizer's chat template, or None if it has none."""
    stored = (
        tokenizer.settings.get("chat_template") if isinstance(tokenizer, HubTokenizer) else None
    )
    if isinstance(stored, list):
        stored = {x["name"]: x["template"] for x in stored}
    if isinstance(stored, dict):
        stored = (with_tools and stored.get("tool_use")) or stored.get("default")
    return tokenizer.files().get(TEMPLATE, stored)


@functools.lru_cache(4)
def _template(tokenizer: Tokenizer, with_tools: bool) -> tuple[jinja2.Template, JsonObject]:
    """Compiles the chat template, and returns it with its variables, such as `eos_token`."""
    if not (source := template_of(tokenizer, with_tools)):
        raise UserError("the tokenizer has no chat template; name a chat model's as the tokenizer")
    assert isinstance(tokenizer, HubTokenizer)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    # Transformers' own tag marks the assistant's turns, which are found here without it.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    variables = named_tokens(tokenizer.settings) | {"tools": None, "documents": None}
    if tokenizer.version == 1:  # a stored model needs the prompts that it was trained on
        special_ids = tokenizer.special_ids.items()
        variables = {f"{role}_token": tokenizer.fast.id_to_token(x) for role, x in special_ids}
    try:
        return sandbox.from_string(source), variables
    except jinja2.TemplateError as error:
        raise UserError(f"the tokenizer's chat template is broken: {error}") from None
