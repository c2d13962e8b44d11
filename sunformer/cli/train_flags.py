"""The flags of `sunformer train`, which the launcher reads too."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags

from sunformer.cli.config_flags import split_overrides
from sunformer.cli.main import parse
from sunformer.config.fields import Config, Options
from sunformer.errors import UserError
from sunformer.jobs.settings import config_for, workdir_for


class Training(NamedTuple):
    config: Config
    workdir: Path
    is_named: bool  # otherwise the workdir's name is this process's own idea
    options: Options


def parse_training(arguments: Sequence[str]) -> Training:
    overrides, rest = split_overrides(arguments)
    values = flags.FlagValues()
    name = flags.DEFINE_string("config", None, "a file or a preset", flag_values=values)
    folder = flags.DEFINE_string("workdir", None, "the run's folder", flag_values=values)
    order = flags.DEFINE_string("order", None, "of the ranks", flag_values=values)
    switches = {
        name: flags.DEFINE_bool(name, default, "", flag_values=values)
        for name, default in Options._field_defaults.items()
        if name != "order"
    }
    parse(values, rest)

    workdir = workdir_for(folder.value)
    config = config_for(name.value, workdir, overrides)
    ranks = None if order.value is None else whole_numbers("order", order.value)
    options = Options._make([*(x.value for x in switches.values()), ranks])
    return Training(config, workdir, bool(folder.value), options)


def whole_numbers(flag: str, text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,9}(, *[0-9]{1,9})*", text):
        raise UserError(f"--{flag} must be whole numbers with commas between them, got {text!r}")
    return [int(x) for x in text.split(",")]
