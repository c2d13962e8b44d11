"""The error that the command line reports without a traceback, and its exit statuses."""

TRACEBACK_STATUS = 1
USER_ERROR_STATUS = 2
LOST_CONTACT_STATUS = 75  # another process failed first


class UserError(ValueError):
    """A mistake in a config, a path or a file. The message names the cause and the fix."""
