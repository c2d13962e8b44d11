"""Reads values from another tool's JSON settings, and refuses those that are not supported."""

from collections.abc import Iterable
from typing import Any

from sunformer.errors import UserError
from sunformer.files import JsonObject


def without(stored: JsonObject, *keys: str) -> JsonObject:
    return {key: value for key, value in stored.items() if key not in keys}


def require(key: str, value: Any, supported: Iterable[Any]) -> None:
    if value not in (supported := list(supported)):
        choices = ", ".join(map(repr, supported))
        raise UserError(f"{key}={value!r:.80} is not supported; the choices are {choices}")


def checked(stored: JsonObject, key: str, default: Any, least: int = 1) -> Any:
    """Returns the key's value, and refuses a type other than `default`'s. None means a size."""
    value = default if stored.get(key) is None else stored[key]
    kind = int if default is None else type(default)
    if kind is float and type(value) is int:
        value = float(value)
    if value is not None and (type(value) is not kind or (kind is int and value < least)):
        raise UserError(f"{key}={value!r:.80} must be a valid {kind.__name__}")
    return value
