"""Shows the log of a job that is called from Python, as its command would."""

import contextlib
import logging
import sys
from collections.abc import Iterator

log = logging.getLogger("sunformer")


@contextlib.contextmanager
def log_shown() -> Iterator[None]:
    """Shows the log's information meanwhile, unless the program has chosen a level for it.

    It goes to the program's handlers, or to standard error if there are none.
    """
    with contextlib.ExitStack() as undo:
        if log.level == logging.NOTSET and logging.root.level == logging.WARNING:
            log.setLevel(logging.INFO)
            undo.callback(log.setLevel, logging.NOTSET)
        if not log.hasHandlers():
            handler = logging.StreamHandler(sys.stderr)
            log.addHandler(handler)
            undo.callback(log.removeHandler, handler)
            undo.callback(setattr, log, "propagate", log.propagate)
            log.propagate = False  # absl gives the root a handler when a library first logs
        yield
