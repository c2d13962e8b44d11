"""The flags of `sunformer train`, which the launcher reads too."""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags

from sunformer.cli.config_flags import split_overrides
from sunformer.cli.main import parse
from sunformer.config import files as config_files
from sunformer.config.fields import Config, Options, check
from sunformer.store.workdir import is_run, refuse_url, write_json

log = logging.getLogger("sunformer")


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
    refuse_url(workdir)
    own = workdir / "config.json"
    if not own.exists() and (workdir / "checkpoints").is_dir():
        _restore_settings(own)
    resumable = own.is_file() and is_run(workdir)
    preset = "finetune" if overrides.get("model.pretrained") else "default"
    config = config_files.load_config(name.value or (str(own) if resumable else preset), overrides)
    check(config)
    options = {option: values[option].value for option in Options._fields}
    return Training(config, workdir, bool(folder.value), options)


def _restore_settings(path: Path) -> None:
    from sunformer.store.checkpoints import newest_info  # a launcher needs Orbax for nothing else

    if info := newest_info(path.parent):
        write_json(path, info["config"])
        if not (policy := path.with_name("policy.json")).exists() and (
            info["config"]["precision"]["policy"] == policy.name
        ):
            write_json(policy, info["policy"])
        log.warning("%s was missing, and is restored from the newest checkpoint", path)


def _new_workdir() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
