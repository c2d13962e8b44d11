"""The error that the command line reports without a traceback."""

USER_ERROR_STATUS = 2


class UserError(ValueError):
    """A mistake in a config, a path or a file. The message names the cause and the fix."""
