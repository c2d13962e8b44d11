"""A chat's messages and tools, from the ways that they are saved to the one that templates take."""

import json
from typing import TypeGuard

from sunformer.errors import UserError
from sunformer.files import JsonObject

Messages = list[JsonObject]


def read_messages(cell: object, *, as_written: bool = False) -> Messages:
    """Each has a `role` and a text as its `content`, which is empty if it only calls tools."""
    messages = _parsed(cell)
    if not _are_objects(messages) or not all(isinstance(x.get("role"), str) for x in messages):
        raise UserError('a chat must be a list of {"role": "...", "content": "..."}')
    return [
        x if as_written and isinstance(x.get("content"), str) else _message(x) for x in messages
    ]


def read_tools(cell: object) -> list[JsonObject] | None:
    tools = _parsed(cell or [])
    if not _are_objects(tools):
        raise UserError("tools must be a list of objects, each of which describes a function")
    return tools or None


def _message(given: JsonObject) -> JsonObject:
    # A table gives every message every field, and fills in null.
    message = {key: x for key, x in given.items() if x is not None}
    content, calls = message.get("content"), _parsed(message.pop("tool_calls", []))
    if not _are_objects(calls):
        raise UserError(
            'tool_calls must be a list of {"function": {"name": ..., "arguments": ...}}'
        )
    if calls:
        content, message["tool_calls"] = content or "", list(map(_call, calls))
    if _are_objects(content) and content and all(x.get("type") == "text" for x in content):
        content = "".join(str(x.get("text", "")) for x in content)
    if message["role"] == "tool" and content is not None and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str):
        raise UserError('a chat must be a list of {"role": "...", "content": "..."}')
    return message | {"content": content}


def _call(call: JsonObject) -> JsonObject:
    """OpenAI's logs hold the arguments as a string of JSON, which a template would quote again."""
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("a tool call needs its function's name")
    if not isinstance(arguments := _parsed(function.get("arguments") or {}), dict):
        raise UserError(f"the arguments of the call to {function['name']!r} are no JSON object")
    outer = call if "function" in call else {"id": call["id"]} if "id" in call else {}
    return {"type": "function"} | outer | {"function": function | {"arguments": arguments}}


def _parsed(cell: object) -> object:
    """What a string spells in JSON, or else the cell as it is."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (json.JSONDecodeError, RecursionError):
        return cell


def _are_objects(value: object) -> TypeGuard[list[JsonObject]]:
    return isinstance(value, list) and all(isinstance(x, dict) for x in value)
