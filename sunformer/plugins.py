"""A user's own objects, which a config names as `module:name`."""

import importlib
import os
import sys
from typing import Any

from sunformer.errors import UserError


def load_plugin(field: str, reference: str, *methods: str) -> Any:
    """With `methods`, the object must have them, and a class gives an instance of itself."""
    module, _, name = reference.partition(":")
    if not module or not name:
        raise UserError(f"{field} must look like module:name, got {reference!r}")
    if os.curdir not in sys.path:  # the installed command does not look there, as `python -m` does
        sys.path.append(os.curdir)
    try:
        found = getattr(importlib.import_module(module), name)
        plugin = found() if methods and isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError) as error:
        raise UserError(f"{field}={reference!r} cannot be loaded: {error}") from None
    if not all(hasattr(plugin, method) for method in methods):
        raise UserError(f"{field}={reference!r} needs the methods {' and '.join(methods)}")
    return plugin
