"""Opens the model and the data that the arguments of a job on a stored model name."""

import dataclasses
import os
from collections.abc import Collection, Iterable
from typing import TypedDict, Unpack, cast, get_args

from sunformer.checkpoints.model_source import Usage
from sunformer.config.fields import DataConfig, FileFormat
from sunformer.data.in_memory import Records, as_table
from sunformer.data.records import has_class_names
from sunformer.data.sources import Source, open_images, open_source, table_label
from sunformer.data.templates import check_template
from sunformer.errors import UserError, argument
from sunformer.files import PathName, path_text
from sunformer.inference.generation import Search
from sunformer.inference.model import Model, load_model
from sunformer.models.architecture import Architecture
from sunformer.precision.policy import Policy
from sunformer.tasks.classes import are_numbered

NEW_TOKENS = 128


class Reading(TypedDict, total=False):
    """How data is read: see `DataConfig`. What is left out, or None, is as in the training."""

    text_column: str | None
    pair_column: str | None
    label_column: str | None
    target_column: str | None
    target_path: PathName | None
    ignore_columns: str | None
    label_names: str | None
    template: str | None
    format: FileFormat | None


class Options(Reading, Search, total=False):
    """What `evaluate` and `predict` both take."""


def refuse_unknown(options: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(
            f"unexpected keyword argument {unknown[0]!r}; the options are {', '.join(known)}"
        )


def split_options(options: Options) -> tuple[Reading, Search]:
    refuse_unknown(options, Options.__annotations__)
    reading = {k: x for k, x in options.items() if k in Reading.__optional_keys__}
    search = {k: x for k, x in options.items() if k not in reading}
    return cast(Reading, reading), cast(Search, {"max_new_tokens": NEW_TOKENS} | search)


def loaded(model: Model | PathName, policy: Policy | str | None) -> Model:
    if not isinstance(model, Model):
        return load_model(model, policy="float32" if policy is None else policy)
    if policy is not None:
        raise UserError(f"policy={policy!r} cannot change a loaded model; give it to load_model")
    return model


def data_config(path: str, usage: Usage, **reading: Unpack[Reading]) -> DataConfig:
    template, format = reading.get("template"), reading.get("format")
    if template is not None:
        check_template(template, argument("template"))
    formats = get_args(FileFormat)
    if format not in (None, *formats):
        raise UserError(f"format must be one of {', '.join(formats)}; got {format!r}")
    targets = reading.get("target_path")
    return DataConfig(
        path,
        format=format or ("text" if usage.format == "text" else "auto"),
        text_column=reading.get("text_column"),
        label_column=reading.get("label_column"),
        target_column=reading.get("target_column"),
        target_path=None if targets is None else path_text(targets, "target_path"),
        template=template or usage.template,
        pair_column=reading.get("pair_column") or usage.pair_column,
        ignore_columns=reading.get("ignore_columns") or usage.ignore_columns,
        label_names=reading.get("label_names") or usage.label_names,
    )


def open_for(
    a: Architecture, usage: Usage, data: PathName | Records, reading: Reading, name: str = "data"
) -> Source:
    """Opens a path or records in memory, as texts or as images. Messages call them `name`."""
    opener = open_images if a.reads_images else open_source
    if isinstance(data, str | os.PathLike):
        return opener(data_config(os.fspath(data), usage, **reading), argument(name))
    table = as_table(data, name)
    config = data_config(table_label(table), usage, **reading)
    return opener(dataclasses.replace(config, format=reading.get("format") or "auto"), name, table)


def open_data(
    model: Model, data: PathName | Records, reading: Reading, name: str = "data"
) -> Source:
    """Opens a path or records in memory as the model reads them. Messages call them `name`."""
    a, usage = model.architecture, model.source.usage
    if a.reads_images and not a.labels:
        raise UserError(f"{model.source.name} has no head; fine-tune it to train one")
    if a.embeds:  # which is tested on pairs of any names
        usage = dataclasses.replace(
            usage, target_column=usage.pair_column or usage.target_column, pair_column=None
        )
    source = open_for(a, usage, data, reading, name)
    text = usage.text_column or source.preferred[0]
    source = source.preferring(text, usage.target_column, usage.label_column)
    has_names = not are_numbered(a.labels) or has_class_names(source, a.labels)
    return dataclasses.replace(source, names_classes=has_names and model.task.reads_class_names)
