"""usage: sunformer launch --processes=N -- train [flags]

Runs N processes on this machine as one program. They listen on loopback only. If one dies, the
rest are ended. Under Slurm or MPI, start `sunformer train` with srun or mpirun instead.
"""

import sys
from collections.abc import Sequence

from absl import flags

from sunformer.cli.main import parse
from sunformer.cluster.launcher import launch
from sunformer.errors import UserError


def run(arguments: Sequence[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    command, values = arguments[split + 1 :], flags.FlagValues()
    if list(command[:1]) not in (["train"], ["tune"]):
        raise UserError("launch needs a command to run: launch --processes=2 -- train [flags]")
    count = flags.DEFINE_integer("processes", None, "", 1, flag_values=values, required=True)
    parse(values, arguments[:split])
    sys.exit(launch([sys.executable, "-P", "-m", "sunformer", *command], count.value))
