"""The error that the command line reports without a traceback, and its exit statuses."""

import contextvars

TRACEBACK_STATUS = 1
USER_ERROR_STATUS = 2
LOST_CONTACT_STATUS = 75  # another process failed first
ARGUMENT_PREFIX = contextvars.ContextVar("argument_prefix", default="")  # "--" in a command


class UserError(ValueError):
    """A mistake in a config, a path or a file. The message names the cause and the fix."""


def argument(name: str) -> str:
    """Returns an argument's name as the user wrote it, which is `--name` on the command line."""
    return ARGUMENT_PREFIX.get() + name
