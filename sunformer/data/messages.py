"""Normalizes OpenAI and ShareGPT chats and tools to the form that chat templates take."""

import json
import re
from typing import TypeGuard

from sunformer.errors import UserError
from sunformer.files import JsonObject

Messages = list[JsonObject]

_NOT_A_CHAT = (
    'a chat must be a list of {"role": ..., "content": ...}, or of {"from": ..., "value": ...}'
)
_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_ROLES = {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")
_LOSS_FLAGS = ("weight", "train", "training", "loss")  # OpenAI's, Axolotl's two, and SWIFT's
_LOSS_KEY = re.compile("weight|loss|mask|train|learn")


def read_messages(cell: object) -> Messages:
    """Reads a chat. Each message gets a `role`, and a text as its `content`."""
    messages = _parse_json(cell)
    if not _are_objects(messages):
        raise UserError(_NOT_A_CHAT)
    return list(map(_normalize_message, messages))


def carries_loss(message: JsonObject) -> bool:
    """Returns whether an assistant's turn is trained on: not if a flag such as `weight` is 0."""
    return all(message.get(flag, 1) for flag in _LOSS_FLAGS)


def read_tools(cell: object) -> list[JsonObject] | None:
    tools = _parse_json(cell or [])
    if not _are_objects(tools):
        raise UserError("tools must be a list of objects, each of which describes a function")
    return tools or None


def _normalize_message(given: JsonObject) -> JsonObject:
    # A table gives every message every field, and fills in null.
    """Normalizes one message's keys, role, content and tool calls."""
    message = {key.strip().lower(): x for key, x in given.items() if x is not None}
    if "role" not in message:
        message = {_KEYS.get(key, key): x for key, x in message.items()}
    if not isinstance(message.get("role"), str):
        raise UserError(_NOT_A_CHAT)
    _check_loss_flags(message)
    role = message["role"].strip().lower()
    if role == "function_call":  # ShareGPT's turn that holds only a call
        role = "assistant"
        message["function_call"] = _parse_json(message.pop("content", None))
    if call := message.pop("function_call", None):
        message["tool_calls"] = call if isinstance(call, list) else [call]
    message["role"] = _ROLES.get(role, role)

    content = message.get("content")
    calls = _parse_json(message.pop("tool_calls", []))
    if not _are_objects(calls):
        raise UserError(
            'tool_calls must be a list of {"function": {"name": ..., "arguments": ...}}'
        )
    if calls:
        content = content or ""
        message["tool_calls"] = list(map(_normalize_tool_call, calls))
    if _are_objects(content) and content and all(x.get("type") == "text" for x in content):
        content = "".join(str(x.get("text", "")) for x in content)
    if message["role"] == "tool" and content is not None and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str):
        raise UserError(_NOT_A_CHAT)
    return message | {"content": content}


def _check_loss_flags(message: JsonObject) -> None:
    for key in filter(_LOSS_KEY.search, message):
        if key not in _LOSS_FLAGS or message[key] not in (0, 1):
            raise UserError(
                f"a message has {key!r}: {message[key]!r:.40}, and only a whole turn can be kept "
                'out of the loss; give it "weight": 0 or 1'
            )


def _normalize_tool_call(call: JsonObject) -> JsonObject:
    """Normalizes a tool call to {"type": "function", "function": {"name", "arguments"}}.

    OpenAI's logs hold the arguments as a string of JSON, which a template would quote again.
    """
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("a tool call needs its function's name")
    arguments = _parse_json(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise UserError(f"the arguments of the call to {function['name']!r} are no JSON object")
    outer = {key: x for key, x in call.items() if "function" in call or key == "id"}
    return {"type": "function"} | outer | {"function": function | {"arguments": arguments}}


def _parse_json(cell: object) -> object:
    """Parses a string as JSON. Any other cell, or invalid JSON, is returned unchanged."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (json.JSONDecodeError, RecursionError):
        return cell


def _are_objects(value: object) -> TypeGuard[list[JsonObject]]:
    return isinstance(value, list) and all(isinstance(x, dict) for x in value)
