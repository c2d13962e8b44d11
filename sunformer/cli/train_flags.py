"""The flags of `sunformer train`, which the launcher reads too."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags

from sunformer.cli.config_flags import split_overrides
from sunformer.cli.main import parse
from sunformer.train import config_files
from sunformer.train.config import Config, Options, check
from sunformer.train.workdir import is_run


class Training(NamedTuple):
    config: Config
    workdir: Path
    is_named: bool  # otherwise the workdir's name is this process's own idea
    options: dict[str, bool | None]


def parse_training(arguments: Sequence[str]) -> Training:
    overrides, rest = split_overrides(arguments)
    values = flags.FlagValues()
    name = flags.DEFINE_string("config", None, "a file or a preset", flag_values=values)
    folder = flags.DEFINE_string("workdir", None, "the run's folder", flag_values=values)
    for option, default in Options._field_defaults.items():
        flags.DEFINE_bool(option, default, "", flag_values=values)
    parse(values, rest)

    workdir = Path(folder.value).expanduser() if folder.value else _new_workdir()
    own = workdir / "config.json"
    resumable = own.is_file() and is_run(workdir)
    preset = "finetune" if overrides.get("model.pretrained") else "default"
    config = config_files.load_config(name.value or (str(own) if resumable else preset), overrides)
    check(config)
    options = {option: values[option].value for option in Options._fields}
    return Training(config, workdir, bool(folder.value), options)


def _new_workdir() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
