"""usage: sunformer sweep [--config=FILE_OR_PRESET] [--config.GROUP.FIELD=VALUE] [--workdir=DIR]
                       [--vary=FIELD=A,B ...] [--seeds=1] [--trials=N] [--prune] [--round_size=4]
                       [--executor=local|ray|slurm] [--quota=N] [--cpus=N] [--gpus=N]
                       [--priority=0] [--address=HOST:PORT] [--partition=NAME]

Trains a run for each choice of the varied fields and each seed, in a folder of DIR, and writes
DIR/report.html. Run again, it does only what is left. On this machine, --workdir is enough.

  --vary        a field and its values; with --trials, also a range such as 1e-4..1e-2
  --seeds       runs of each choice, from train.seed upwards
  --trials      searches so many choices, in place of the whole grid
  --prune       stops a run whose validations are worse than the median of earlier rounds'
  --round_size  choices that run together, in a search or with --prune
  --executor    this machine, Ray or Slurm. A cluster's hosts must share DIR
  --quota       the most runs at once; by default, as many as fit
  --cpus        cores of each run
  --gpus        GPUs of each run, or a share of one such as 0.5
  --priority    below 0, other work goes first
  --address     of a Ray cluster; without one, Ray starts here on loopback
  --partition   of Slurm

<config>
"""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from absl import flags

from sunformer.cli.config_flags import split_overrides
from sunformer.cli.main import parse
from sunformer.cli.results import print_result
from sunformer.cluster.signals import handled_by
from sunformer.errors import UserError
from sunformer.jobs.sweep import sweep


class _Stopped(KeyboardInterrupt):
    """Carries a signal's number."""


def run(arguments: Sequence[str]) -> None:
    overrides, rest = split_overrides(arguments)
    values = flags.FlagValues()
    for name in ("config", "workdir", "address", "partition"):
        flags.DEFINE_string(name, None, "", flag_values=values)
    for name in ("seeds", "trials", "round_size", "quota", "cpus"):
        flags.DEFINE_integer(name, None, "", flag_values=values)
    flags.DEFINE_multi_string("vary", None, "", flag_values=values)
    flags.DEFINE_bool("prune", None, "", flag_values=values)
    flags.DEFINE_string("executor", None, "", flag_values=values)
    flags.DEFINE_float("gpus", None, "", flag_values=values)
    flags.DEFINE_integer("priority", 0, "", flag_values=values)
    parse(values, rest)
    options = values.flag_values_dict()
    options["vary"] = values.vary and _by_field(values.vary)

    try:
        with handled_by(_stop):
            result = sweep(overrides=overrides, **options)
    except _Stopped as stop:
        print("sunformer: stopped; repeat the command with its --workdir to go on", file=sys.stderr)
        sys.exit(128 + stop.args[0])
    print_result(result)


def _stop(number: int) -> NoReturn:
    """Stops the sweep, which waits while its runs save. Only a second Ctrl-C cuts that short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stopped(number)


def _by_field(varied: Sequence[str]) -> dict[str, str]:
    values = {}
    for text in varied:
        field, equals, listed = text.partition("=")
        field = field.strip().removeprefix("config.")
        if not equals:
            raise UserError(f"--vary must look like FIELD=A,B, got {text!r}")
        if field in values:
            raise UserError(f"--vary names {field} twice; give its values once, as {field}=A,B")
        values[field] = listed
    return values
