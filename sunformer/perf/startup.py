"""What an entry point sets for its whole process. Importing sunformer does none of it."""

import gc
import logging
import sys

from sunformer.perf.allocator import keep_freed_memory
from sunformer.perf.gpu_share import follow_gpu_share
from sunformer.perf.machine import follow_cpu_quota

# Importing and tracing make millions of objects that live on, and each collection walks them.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def collect_garbage_seldom() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def set_up_process() -> None:
    """Sets up the threads, the allocator, the compilation cache and the log of an entry point."""
    from sunformer.perf.caches import enable_compilation_cache

    follow_cpu_quota()
    follow_gpu_share()
    keep_freed_memory()
    enable_compilation_cache()
    log = logging.getLogger("sunformer")
    log.handlers = [logging.StreamHandler(sys.stderr)]
    log.setLevel(logging.INFO)
    log.propagate = False
    for name in ("absl", "asyncio"):  # Orbax and its other writes log the error that it raises
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable


def _report_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """Reports an unraisable exception, unless it is that of a closed event loop.

    After a failed save or load, TensorStore's other requests outlive Orbax's event loop.
    """
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)
