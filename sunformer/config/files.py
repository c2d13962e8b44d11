"""Configs as TOML or JSON files, and the presets that are installed with the package."""

import dataclasses
import difflib
import json
import tomllib
import typing
from pathlib import Path
from typing import Any, Literal

import sunformer
from sunformer.config.fields import BLOCK_OPTIONS, POLICY_PRESETS, SHAPE, Config, refuse_two_lengths
from sunformer.config.migrations import FORMAT_VERSION, migrate_config
from sunformer.config.tables import TABLE_FIELDS, table_text
from sunformer.errors import UserError
from sunformer.files import decode_file
from sunformer.scalars import plain


def flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of nested dicts by dotted name, in order of name. A table is one value."""
    flat: dict[str, Any] = {}
    for name in sorted(nested):
        if isinstance(nested[name], dict) and prefix + name not in TABLE_FIELDS:
            flat |= flatten(nested[name], f"{prefix}{name}.")
        else:
            flat[prefix + name] = nested[name]
    return flat


# Each field's type by its dotted name, such as "model.width".
FIELDS = flatten(
    {
        name: typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else kind
        for name, kind in typing.get_type_hints(Config).items()
        if name != "given"
    }
)


def presets() -> dict[str, Path]:
    package = Path(sunformer.__file__).parent
    installed = sorted((package / "configs").glob("*.toml"))
    return {path.stem: path for path in installed or sorted(package.parent.glob("configs/*.toml"))}


def load_config(name: str, overrides: dict[str, Any] | None = None) -> Config:
    """Loads a preset or a file, and applies `overrides` by dotted name."""
    path = presets().get(name) or Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name!r} is neither a file nor a preset ({', '.join(presets())})")
    if path.suffix.lower() not in (".toml", ".json"):
        raise UserError(f"{path} must be a .toml or a .json file")
    text = decode_file(path)
    try:
        stored = tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
        if not isinstance(stored, dict) or not stored:
            raise UserError("it must hold groups of settings, such as model and train")
        config = from_json(stored)
        if name not in presets() and "chosen" not in stored:  # the user wrote it, and not a run
            written = flatten(stored)
            refuse_two_lengths(written)
            config = dataclasses.replace(config, given=frozenset(written.keys() & FIELDS))
    except (ValueError, OverflowError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None
    policy = config.precision.policy
    if policy not in ("auto", *POLICY_PRESETS) and (beside := path.parent / policy).is_file():
        config = updated(config, {"precision.policy": str(beside)})
    if name in presets() and (overrides or {}).get("model.pretrained"):  # which has its own shape
        shape = {field: getattr(Config().model, field) for field in (*SHAPE, *BLOCK_OPTIONS)}
        config = dataclasses.replace(config, model=dataclasses.replace(config.model, **shape))
    return updated(config, overrides or {})


def to_json(config: Config, chosen: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns config.json's contents. `chosen` has the values that the run filled in itself."""
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(config), "chosen": chosen or {}}


def from_json(stored: dict[str, Any]) -> Config:
    """Reads a stored config of any version.

    A value that the run chose itself, and that nobody has edited, goes back to its default.
    """
    stored = migrate_config(stored)
    chosen = stored.get("chosen", {})
    if not isinstance(chosen, dict):
        raise UserError(f"chosen must map fields to values, got {chosen!r}")
    groups = {k: x for k, x in stored.items() if k not in ("format_version", "chosen", "before")}
    asked = {k: x for k, x in flatten(groups).items() if k not in chosen or chosen[k] != x}
    return dataclasses.replace(updated(Config(), asked), given=frozenset())


def stored_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns what a run's config.json of any version says, by dotted name, with its `before`.

    A field that is newer than the run has its default.
    """
    stored = migrate_config(stored)
    groups = {k: x for k, x in stored.items() if k not in ("format_version", "chosen")}
    return flatten(dataclasses.asdict(Config())) | flatten(groups)


def updated(config: Config, values: dict[str, Any]) -> Config:
    """Returns a copy with fields set by dotted name. They are checked, and count as given."""
    config = dataclasses.replace(config, given=config.given.union(values))
    if "train.steps" in values:  # steps given later replace epochs given earlier
        values = {"train.epochs": None} | values
    for field, value in values.items():
        check_name(field)
        group, _, name = field.partition(".")
        value = _typed(field, plain(value))
        if name:
            value = dataclasses.replace(getattr(config, group), **{name: value})
        config = dataclasses.replace(config, **{group: value})
    return config


def check_name(field: str) -> None:
    if field in FIELDS:
        return
    same_name = [known for known in FIELDS if known.endswith("." + field.rpartition(".")[2])]
    close = same_name or difflib.get_close_matches(field, FIELDS, n=1)
    hint = f"did you mean {close[0]}?" if close else "`sunformer train --help` lists the fields"
    raise UserError(f"the config has no field {field}; {hint}")


def plain_type(field: str) -> type:
    """Returns the field's type without its choices or its None: int, float, bool or str."""
    kind = FIELDS[field]
    return str if typing.get_origin(kind) is Literal else (*typing.get_args(kind), kind)[0]


def _typed(field: str, value: Any) -> Any:
    kind = FIELDS[field]
    if field in TABLE_FIELDS and isinstance(value, dict):
        return table_text(value)
    if typing.get_origin(kind) is Literal:
        if value not in (choices := typing.get_args(kind)):
            raise UserError(f"{field} must be one of {', '.join(choices)}; got {value!r}")
        return value
    allowed = typing.get_args(kind) or (kind,)
    if float in allowed and type(value) is int:
        return float(value)
    if type(value) not in allowed:
        raise UserError(f"{field} must be of type {allowed[0].__name__}, got {value!r}")
    return value
