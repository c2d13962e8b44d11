"""`sunformer COMMAND`. Progress goes to standard error, and one JSON object to standard output."""

import importlib
import logging
import signal
import sys
from collections.abc import Sequence

from absl import flags

from sunformer.errors import UserError
from sunformer.perf.allocator import keep_freed_memory

# Each is a module of this package with `run(arguments)`, imported only when it is called.
COMMANDS = {
    "train": "train a model, or resume the run in --workdir",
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


def set_up_process() -> None:
    """The allocator and the log, for every entry point."""
    keep_freed_memory()
    log = logging.getLogger("sunformer")
    log.handlers = [logging.StreamHandler(sys.stderr)]
    log.setLevel(logging.INFO)
    log.propagate = False


def main(argv: Sequence[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in HELP_FLAGS:
        print(usage())
        return
    try:
        if command not in COMMANDS:
            raise UserError(f"there is no command {command!r}; use one of {', '.join(COMMANDS)}")
        set_up_process()
        importlib.import_module(f"sunformer.cli.{command}").run(arguments)
    except (UserError, flags.Error, OSError) as error:
        sys.exit(f"sunformer: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
