"""The flags of `sunformer train`, which the launcher reads too."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags

from sunformer.cli.config_flags import split_overrides
from sunformer.cli.main import parse
from sunformer.config.fields import Config, Options
from sunformer.store.settings import config_for, workdir_for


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
    for option, default in Options._field_defaults.items():
        flags.DEFINE_bool(option, default, "", flag_values=values)
    parse(values, rest)

    config = config_for(name.value, workdir := workdir_for(folder.value), overrides)
    options = Options._make(values[option].value for option in Options._fields)
    return Training(config, workdir, bool(folder.value), options)
