"""The process that makes calls: `python -m sunformer.sweeps.worker [CALL_FILE]`.

With no file, it reads a call's path from each line of its input, and prints a line after each call.
When that input closes, as it does if the caller is killed, a run in progress saves and stops.
"""

import gc
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from pathlib import Path

from sunformer.errors import UserError
from sunformer.parallel.mesh import simulate_devices
from sunformer.perf.allocator import release_freed_memory
from sunformer.perf.startup import collect_garbage_seldom, set_up_process
from sunformer.sweeps.calls import Failed, Returned, StoredCall, read_call, write_outcome


def main() -> None:
    collect_garbage_seldom()
    set_up_process()
    if sys.argv[1:]:
        _make_call(Path(sys.argv[1]))
        return
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    paths = queue.SimpleQueue[Path]()
    threading.Thread(target=_read_paths, args=[paths], daemon=True).start()
    while True:
        _make_call(paths.get())
        replies.write(b"\n")
        gc.collect()
        release_freed_memory()


def _read_paths(paths: queue.SimpleQueue[Path]) -> None:
    # Not through sys.stdin, whose lock the interpreter needs as it exits.
    for line in os.fdopen(os.dup(0), "rb", buffering=0):
        paths.put(Path(os.fsdecode(line.removesuffix(b"\n"))))
    os.kill(os.getpid(), signal.SIGTERM)


def _make_call(path: Path) -> None:
    """Makes the call in a file, and writes its outcome. One that a signal stops has none."""
    call = read_call(path)
    try:
        _enter(call)
        outcome: Returned | Failed = Returned(pickle.loads(call.function)())
    except KeyboardInterrupt:  # which a run raises once it has saved
        sys.exit(128 + signal.SIGTERM)
    except (UserError, OSError) as error:
        outcome = Failed(str(error))
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        outcome = Failed(f"{type(error).__name__}: {first_line}", traceback.format_exc())
    if isinstance(outcome, Failed):
        print(outcome.traceback or f"sunformer: {outcome.message}", file=sys.stderr)
    sys.stdout.flush()
    write_outcome(path, outcome)


def _enter(call: StoredCall) -> None:
    """Takes on the call's log, working folder, module path and simulated devices."""
    with call.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(call.working_folder)
    sys.path[:] = dict.fromkeys([*call.module_path, *sys.path])
    simulate_devices(call.devices)


if __name__ == "__main__":
    main()
