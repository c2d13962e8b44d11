"""Opens the model and the data that the arguments of a job on a stored model name."""

import dataclasses
from typing import Literal, TypedDict, Unpack, cast, get_args

from sunformer.checkpoints.model_source import Usage
from sunformer.config.fields import DataConfig, FileFormat
from sunformer.data.records import has_class_names
from sunformer.data.sources import Source, open_images, open_source
from sunformer.data.templates import check_template
from sunformer.errors import UserError, argument
from sunformer.files import PathName, path_text
from sunformer.inference.generation import Search
from sunformer.inference.model import Model, load_model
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


def split_options(options: Options) -> tuple[Reading, Search]:
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}; the options are {known}")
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


def open_data(
    model: Model, path: PathName, reading: Reading, name: Literal["data", "text"] = "data"
) -> Source:
    """Opens the data at `path` as the model reads it. Messages call the argument `name`."""
    a, usage = model.architecture, model.source.usage
    if a.reads_images and not a.labels:
        raise UserError(f"{model.source.name} has no head; fine-tune it to train one")
    config = data_config(path_text(path, name), usage, **reading)
    source = (open_images if a.reads_images else open_source)(config, argument(name))
    text = usage.text_column or source.preferred[0]
    source = source.preferring(text, usage.target_column, usage.label_column)
    has_names = not are_numbered(a.labels) or has_class_names(source, a.labels)
    return dataclasses.replace(source, names_classes=has_names and model.task.reads_class_names)
