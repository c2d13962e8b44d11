"""The signals that ask a run to save and exit."""

import contextlib
import signal
from collections.abc import Callable, Iterator

STOPPING = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    """Passes SIGINT and SIGTERM to `handler` inside the block, so that the process lives on."""
    previous = {x: signal.signal(x, lambda number, _: handler(number)) for x in STOPPING}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
