"""How a resumed run reads its data: as it began, but for what later releases have corrected."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from sunformer.checkpoints.manager import Checkpoint
from sunformer.checkpoints.restoring import saved_config
from sunformer.config.fields import Config
from sunformer.config.files import updated
from sunformer.data.dataset import DATA_VERSION, Dataset
from sunformer.data.pairs import truncates_left
from sunformer.data.readers import Notes
from sunformer.data.records import has_class_names, read_records
from sunformer.data.sources import Source
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.jobs.defaults import examples_per_row
from sunformer.models.architecture import HEAD_FIELDS, Architecture
from sunformer.tasks.classes import are_numbered

log = logging.getLogger("sunformer")

_EXAMPLE_FIELDS = (
    *("text_column", "pair_column", "label_column", "target_column", "template"),
    *("completion_only", "validation_fraction", "seed"),
)


def rules_of(saved: Checkpoint | None, config: Config) -> JsonObject:
    """Returns what `Dataset.rules` gave when the run began, or what a new run starts with."""
    if saved is None:
        per_row = examples_per_row(config)
        in_epochs = config.train.epochs is not None
        return {"version": DATA_VERSION, "in_epochs": in_epochs, "per_row": per_row}
    rules = {"version": 1, "in_epochs": False, "per_row": 1} | saved.info.get("data_rules", {})
    if rules["version"] > DATA_VERSION:
        raise UserError(f"the run's data version {rules['version']} needs a newer sunformer")
    return rules


def as_it_began(config: Config, saved: Checkpoint) -> Config:
    """Fills in the task, columns and format that the run found, where they are left open."""
    before = saved_config(saved)
    found: JsonObject = {}
    if config.task == "auto":
        found["task"] = before.task
    if config.data.label_column is None and before.data.label_column:
        found["data.label_column"] = before.data.label_column
    if before.data.pair_column and not (config.data.pair_column or config.data.target_column):
        found["data.pair_column"] = before.data.pair_column
        found["data.text_column"] = config.data.text_column or before.data.text_column
    if config.data.label_names is None and before.data.label_names:
        found["data.label_names"] = before.data.label_names
    if config.train.dpo_reference is None and before.train.dpo_reference:
        found["train.dpo_reference"] = before.train.dpo_reference
    if config.data.format == "auto" and before.data.format == "text":
        found["data.format"] = "text"
    return updated(config, found)


def with_saved_level(config: Config, saved: Checkpoint) -> Config:
    """Gives a resumed run the boost level that it had, unless the user sets one."""
    if "boost" in config.given or config.boost != Config.boost:
        return config
    return dataclasses.replace(config, boost=saved_config(saved).boost)


def saved_rates(saved: Checkpoint, config: Config) -> JsonObject:
    """Returns the learning rates that the run had, unless `config` sets another."""
    if config.optimizer.learning_rate is not None:
        return {}
    stored = saved.info["config"]["optimizer"]
    names = "learning_rate", "head_learning_rate"
    return {f"optimizer.{name}": stored[name] for name in names if stored.get(name)}


def _saved_head(saved: Checkpoint | None) -> JsonObject:
    stored = saved.info.get("architecture") if saved else None
    if not stored:
        return {}
    return {name: getattr(Architecture.from_json(stored), name) for name in HEAD_FIELDS}


def with_saved_head(a: Architecture, saved: Checkpoint | None) -> Architecture:
    """Gives a model the head that its run has been learning."""
    return dataclasses.replace(a, **_saved_head(saved))


def has_numbered_classes(saved: Checkpoint | None, source: Source) -> bool:
    labels = _saved_head(saved).get("labels", ())
    return are_numbered(labels) and not has_class_names(source, labels)


def is_corrected(
    saved: Checkpoint | None,
    config: Config,
    a: Architecture,
    dataset: Dataset,
    sources: Sequence[Source],
) -> bool:
    """Returns whether the run's files now give other examples, as an old release misread them.

    The log then says so. The next checkpoint has the corrected data's fingerprint.
    """
    if saved is None or saved.info["data_sha256"] == dataset.fingerprint:
        return False
    version, before = rules_of(saved, config)["version"], saved_config(saved)
    is_same_data = (
        before.task in ("auto", config.task)
        and _file_names(before) == _file_names(config)
        and all(getattr(before.data, x) == getattr(config.data, x) for x in _EXAMPLE_FIELDS)
    )
    if not (is_same_data and _may_have_been_misread(version, dataset, sources)):
        return False
    files = [path for source in sources for path in (*source.files, *source.targets)]
    newest = max(files, key=lambda path: path.stat().st_mtime)
    if version == 3 and newest.stat().st_mtime > saved.written_at:
        raise UserError(
            f"the run had a different data set, and {newest} is newer than its checkpoint; use a "
            "new workdir, or if the files were only copied, give them their earlier dates"
        )
    if _saved_head(saved).get("labels", ()) != a.labels:
        raise UserError(
            f"the run learned other classes than {sources[0].name} has, since an earlier release "
            "misread it or since it has changed; train again in a new workdir"
        )
    if saved.step < config.train.steps or config.train.epochs:
        log.warning(
            "This release reads %s more correctly than the one that began the run, and goes on "
            "with the corrected data. Validation may not be comparable across this step",
            sources[0].name,
        )
    return True


def _file_names(config: Config) -> list[str]:
    """Returns the base names of the data's paths, which stay the same when it is moved."""
    data = config.data
    return [Path(x or "").name for x in (data.path, data.validation_path, data.target_path)]


def _may_have_been_misread(version: int, dataset: Dataset, sources: Sequence[Source]) -> bool:
    """Returns whether that data version may have misread these files, or else they changed."""
    if version != 3:
        return version < 3
    for source in sources:
        formats = set(source.files.values())
        is_folder = Path(source.config.path).expanduser().is_dir()
        if formats & {"conll", "parquet"} or is_folder or len(source.files) > 1:
            return True
        if not source.is_plain:
            first = next(read_records(source, Notes()))
            if isinstance(first.text, list) or first.labels is not None:
                return True
    return truncates_left(dataset.tokenizer)
