"""`sunformer COMMAND`. Progress goes to standard error, and one JSON object to standard output.

Importing JAX takes seconds, so this module leaves it until `start` is ready for Ctrl-C.
"""

import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from absl import flags

from sunformer.cli.help import help_of
from sunformer.errors import (
    ARGUMENT_PREFIX,
    LOST_CONTACT_STATUS,
    TRACEBACK_STATUS,
    USER_ERROR_STATUS,
    UserError,
)
from sunformer.files import harmless
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.perf.startup import collect_garbage_seldom, set_up_process

# Each is a module of this package with `run(arguments)`, imported only when it is called.
COMMANDS = {
    "train": "train a model, or resume the run in --workdir",
    "eval": "measure perplexity, or a task's own metrics",
    "predict": "write a label or an output text for each row",
    "generate": "continue a prompt, or chat",
    "export": "write a model for Transformers, PEFT or llama.cpp, or as StableHLO",
    "data": "show what is read from a path",
    "plan": "predict a step's time and memory on a machine",
    "sweep": "train a grid or a search of settings, many at once, and report the best",
    "launch": "run several processes, and restart them after a fault",
    "routes": "plan the rings of jobs that share links",
    "report": "draw a run, several runs or a sweep, as one HTML page",
    "tune": "time the kernel choices for a config, and keep the fastest",
    "calibrate": "measure each layer's range, and write a precision policy",
    "check": "test each op and a few steps on this machine's device",
}
HELP_FLAGS = {"-h", "--help", "--helpfull"}


def usage() -> str:
    rows = "".join(f"  {name:<10} {job}\n" for name, job in COMMANDS.items())
    return (
        f"usage: sunformer COMMAND [flags]\n\n{rows}\n`sunformer COMMAND --help` lists its flags."
    )


def parse(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Parses a command's flags, and refuses anything else."""
    _, *rest = values(["sunformer", *arguments])
    if rest:
        raise UserError(f"unexpected argument {rest[0]!r}; flags look like --name=value")


def start() -> None:
    """Runs the `sunformer` command. Call `main` to run one inside another program."""
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave_unstarted)
    if COMMANDS.keys() & sys.argv[1:2] and HELP_FLAGS.isdisjoint(sys.argv):
        if sys.argv[1] == "train":  # SIGTERM waits for `train`, which tells the other processes
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        restart_with_huge_pages()
        collect_garbage_seldom()
        importlib.import_module(f"sunformer.cli.{sys.argv[1]}")
    signal.signal(signal.SIGINT, usual)
    main()
    gc.freeze()  # or the interpreter walks them all several times as it exits


def _leave_unstarted(number: int, frame: FrameType | None) -> NoReturn:
    """Exits at once on Ctrl-C, since an import can swallow or replace a KeyboardInterrupt."""
    os.write(2, b"sunformer: interrupted\n")
    os._exit(128 + number)


def main(argv: Sequence[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in HELP_FLAGS:
        print(usage())
        return
    outside = ARGUMENT_PREFIX.set("--")
    try:
        if command not in COMMANDS:
            raise UserError(f"there is no command {command!r}; use one of {', '.join(COMMANDS)}")
        if HELP_FLAGS.intersection(arguments):
            print(help_of(command))
        else:
            set_up_process()
            importlib.import_module(f"sunformer.cli.{command}").run(arguments)
    except (UserError, flags.Error, OSError) as error:
        leave(USER_ERROR_STATUS, harmless(str(error)))
    except KeyboardInterrupt:
        leave(128 + signal.SIGINT, "interrupted")
    except Exception as error:
        from sunformer.parallel.processes import has_peers, is_lost_contact

        if not has_peers():
            if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
                cause = str(error).partition("\n")[0] or "MemoryError"
                leave(USER_ERROR_STATUS, f"out of memory ({cause}); use a smaller model or batch")
            raise
        if is_lost_contact(error):
            leave(LOST_CONTACT_STATUS, f"lost contact with another process ({error})")
        leave(TRACEBACK_STATUS, traceback.format_exc())
    finally:
        ARGUMENT_PREFIX.reset(outside)


def leave(status: int, message: str) -> NoReturn:
    from sunformer.parallel.processes import has_peers

    print(f"sunformer: {message}", file=sys.stderr, flush=True)
    if has_peers():  # at a normal exit, JAX waits minutes for the other processes
        os._exit(status)
    sys.exit(status)
