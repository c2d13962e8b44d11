"""The --config.GROUP.FIELD flags."""

import dataclasses
import operator
import re
from collections.abc import Sequence

from absl import flags
from ml_collections import config_dict, config_flags

from sunformer.cli.main import parse
from sunformer.config import files as config_files
from sunformer.config.fields import refuse_two_lengths
from sunformer.files import JsonObject

_OVERRIDE = re.compile(r"--(?:no)?config\.([^=]*)")


def split_overrides(arguments: Sequence[str]) -> tuple[JsonObject, list[str]]:
    """Returns the values of the --config.* flags by dotted name, and the other arguments."""
    ours: list[str] = []
    rest: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_value = _OVERRIDE.fullmatch(previous) and not argument.startswith("--")
        (ours if is_value or _OVERRIDE.match(argument) else rest).append(argument)
    fields = [match[1] for match in map(_OVERRIDE.match, ours) if match]
    blank: JsonObject = {}
    for field in fields:
        config_files.check_name(field)
        group, _, name = field.rpartition(".")
        section = blank.setdefault(group, {}) if group else blank
        section[name] = config_dict.placeholder(config_files.plain_type(field))
    # "None" clears an optional field. A placeholder that no flag sets is None already.
    ours = [argument for argument in ours if argument.partition("=")[2] != "None"]

    values = flags.FlagValues()
    holder = config_flags.DEFINE_config_dict(
        "config", config_dict.ConfigDict(blank), flag_values=values, sys_argv=["sunformer", *ours]
    )
    parse(values, ours)
    overrides = {field: operator.attrgetter(field)(holder.value) for field in fields}
    refuse_two_lengths(overrides)
    return overrides, rest


def describe_config() -> str:
    """Lists the presets, and each field with its default, and fine-tuning's if that differs."""
    default, finetune = (
        config_files.flatten(dataclasses.asdict(config_files.load_config(name)))
        for name in ("default", "finetune")
    )
    finetune["optimizer.learning_rate"] = "by the kind of job"
    finetune["model.seq_len"] = "what the records need"
    finetune["train.batch_size"] = f"{finetune['train.batch_size']}, or less for few records"
    finetune["train.eval_every"] = "by the length of the run"

    def line(name: str) -> str:
        is_same = default[name] == finetune[name] or finetune[name] == ""
        return f"  --config.{name}={default[name]}" + f"  (finetune: {finetune[name]})" * (
            not is_same
        )

    fields = "\n".join(map(line, config_files.FIELDS))
    return f"Presets: {', '.join(config_files.presets())}\n\n{fields}"
