"""usage: sunformer launch --processes=N [--slurm] [--max_restarts=5] [--strikes=2]
                        [--stall_seconds=6] [--patience=1800] [--slow_seconds=60] -- train [flags]

Runs N processes as one program, and watches them. If one dies or hangs, the job is ended and
resumed from its last checkpoint. They run on this machine and listen on loopback only, or with
--slurm, through srun on the hosts of the allocation that this command is in.

  --max_restarts   after this many, the next death or hang ends the job
  --strikes        a slot or host with this many faults is left out
  --stall_seconds  without progress, or 4 steps' time if that is longer, is a hang
  --patience       seconds that one compilation, evaluated batch or save may take
  --slow_seconds   a slowdown may cost this long before a restart is tried
"""

import dataclasses
import math
import sys
from collections.abc import Sequence

from absl import flags

from sunformer.cli.main import parse
from sunformer.cli.train_flags import parse_training
from sunformer.cluster.launcher import Local
from sunformer.cluster.slurm import Slurm
from sunformer.cluster.supervisor import Rules, Supervisor, run_once
from sunformer.config.fields import MeshConfig
from sunformer.errors import UserError
from sunformer.parallel.processes import has_peers

PROGRAM = (sys.executable, "-P", "-m", "sunformer")


def run(arguments: Sequence[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    command, values = arguments[split + 1 :], flags.FlagValues()
    if list(command[:1]) not in (["train"], ["tune"]):
        raise UserError("launch needs a command to run: launch --processes=2 -- train [flags]")
    flags.DEFINE_integer("processes", None, "", 1, flag_values=values, required=True)
    flags.DEFINE_bool("slurm", False, "", flag_values=values)
    flags.DEFINE_integer("max_restarts", Rules.max_restarts, "", 0, flag_values=values)
    flags.DEFINE_integer("strikes", Rules.strikes, "", 1, flag_values=values)
    flags.DEFINE_float("stall_seconds", Rules.stall_seconds, "", 2, flag_values=values)
    flags.DEFINE_float("patience", Rules.patience, "", 0, flag_values=values)
    flags.DEFINE_float("slow_seconds", Rules.slow_seconds, "", 0, flag_values=values)
    parse(values, arguments[:split])
    if values.slurm and has_peers():
        raise UserError("launch --slurm calls srun itself; run it once, and not under srun")
    if command[0] == "tune":
        if values.slurm:
            raise UserError("tune needs no launcher under Slurm; use srun sunformer tune")
        sys.exit(run_once(Local(values.processes), [*PROGRAM, *command]))

    launcher = (Slurm if values.slurm else Local)(values.processes)
    training = parse_training(command[1:])
    command = [*PROGRAM, *command, f"--workdir={training.workdir}"]

    def command_for(count: int) -> list[str] | None:
        changes = mesh_flags(training.config.mesh, values.processes, count)
        order = order_flags(training.options.order, values.processes, count)
        return None if changes is None else [*command, *changes, *order]

    rules = Rules(
        **{field.name: getattr(values, field.name) for field in dataclasses.fields(Rules)}
    )
    sys.exit(Supervisor(launcher, command_for, training.workdir, rules).run())


def order_flags(order: Sequence[int] | None, before: int, count: int) -> list[str]:
    """Returns --order for a restart on `count` ranks. They are renumbered, so the highest go."""
    if order is None or count == before:
        return []
    return ["--order=" + ",".join(str(rank) for rank in order if rank < count)]


def mesh_flags(mesh: MeshConfig, before: int, count: int) -> list[str] | None:
    """Returns the flags that shrink a mesh from `before` processes to `count`, or None.

    Each process keeps its devices. None means that no mesh fits.
    """
    if count == before:
        return []
    data, rest = divmod(count * max(mesh.devices // before, 1), mesh.per_replica)
    if rest:
        return None
    changes = {"data": mesh.data and data, "chips": math.gcd(mesh.chips, data)}
    return [f"--config.mesh.{name}={x}" for name, x in changes.items() if x != getattr(mesh, name)]
