"""usage: sunformer train [--config=FILE_OR_PRESET] [--config.GROUP.FIELD=VALUE] [--workdir=DIR]

Trains a model, or resumes the run in DIR. Without --config, a resumed run keeps its own settings.
DIR defaults to a new folder under runs/.
"""

import dataclasses
import logging
import operator
import os
import re
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import config_dict, config_flags

from sunformer.analysis.plots import plot_run
from sunformer.cli.main import parse
from sunformer.parallel import processes
from sunformer.train import config_files
from sunformer.train.config import Config, check
from sunformer.train.run import train
from sunformer.train.signals import Interrupted
from sunformer.train.workdir import to_json_text

_OVERRIDE = re.compile(r"--(?:no)?config\.([^=]*)")


def run(arguments: Sequence[str]) -> None:
    overrides, rest = _split_overrides(arguments)
    values = flags.FlagValues()
    name = flags.DEFINE_string("config", None, "a file or a preset", flag_values=values)
    folder = flags.DEFINE_string("workdir", None, "the run's folder", flag_values=values)
    parse(values, rest)

    workdir = Path(folder.value).expanduser() if folder.value else _new_workdir()
    own = workdir / "config.json"
    resumable = own.is_file() and (workdir / "checkpoints").is_dir()
    config = config_files.load_config(
        name.value or (str(own) if resumable else "default"), overrides
    )
    check(config)
    processes.start(config.mesh.data)
    if not folder.value:
        workdir = Path(processes.from_first(str(workdir)))
    if not processes.is_first():
        logging.getLogger("sunformer").setLevel(logging.ERROR)
    try:
        summary = train(config, workdir)
    except Interrupted as stop:
        resume = shlex.join(["sunformer", "train", f"--workdir={workdir}"])
        if processes.is_first():
            print(f"sunformer: {stop}; continue with: {resume}", file=sys.stderr)
        sys.exit(128 + stop.signal_number)
    if summary:
        plot_run(workdir)
        print(to_json_text(summary))


def _new_workdir() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


def _split_overrides(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The values of the --config.GROUP.FIELD flags by dotted name, and the other arguments."""
    ours, rest = [], []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_value = _OVERRIDE.fullmatch(previous) and not argument.startswith("--")
        (ours if is_value or _OVERRIDE.match(argument) else rest).append(argument)
    fields = [match[1] for match in map(_OVERRIDE.match, ours) if match]
    blank = config_dict.ConfigDict({group: {} for group in vars(Config())})
    for field in fields:
        config_files.check_name(field)
        group, name = field.split(".")
        blank[group][name] = config_dict.placeholder(config_files.plain_type(field))
    # "None" clears an optional field. A placeholder that no flag sets is None already.
    ours = [argument for argument in ours if argument.partition("=")[2] != "None"]

    values = flags.FlagValues()
    holder = config_flags.DEFINE_config_dict(
        "config", blank, flag_values=values, sys_argv=["sunformer", *ours]
    )
    parse(values, ours)
    return {field: operator.attrgetter(field)(holder.value) for field in fields}, rest


def describe() -> str:
    defaults = config_files.flatten(dataclasses.asdict(config_files.load_config("default")))
    fields = "\n".join(f"  --config.{name}={defaults[name]}" for name in config_files.FIELDS)
    return f"{__doc__}\nPresets: {', '.join(config_files.presets())}\n\n{fields}"
