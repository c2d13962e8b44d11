"""Opens the sources that `data.mixture` names, and mixes their tokens."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from sunformer.config.fields import Config, DataConfig
from sunformer.config.tables import parse_table
from sunformer.data import corpora
from sunformer.data.dataset import Dataset
from sunformer.data.in_memory import Table
from sunformer.data.mixture import Mixture
from sunformer.data.running_text import mixed_dataset
from sunformer.data.sources import Source, open_source
from sunformer.data.splits import Tables, open_splits
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.tasks.choice import choose_task

log = logging.getLogger("sunformer")
_FIELD = "data.mixture"


class Entry(NamedTuple):
    """One path of a mixture."""

    name: str  # in the log and the metrics
    weight: float
    sources: list[Source]  # for training, and any for validation


def open_mixture(
    config: Config, a: Architecture, tables: Tables | None = None
) -> tuple[str, list[Entry]]:
    """Returns the task's name and the mixture's entries. Every path must exist."""
    weights = parse_table(_FIELD, config.data.mixture)
    if not sum(weights.values()):
        raise UserError(f"{_FIELD} needs a weight above 0")
    paths = list(map(corpora.absolute, weights))
    if len(set(paths)) < len(paths):
        raise UserError(f"{_FIELD} names {max(paths, key=paths.count)} twice; give it once")
    opened = [
        open_splits(
            dataclasses.replace(config.data, path=path), _open_source, _FIELD, tables=tables
        )
        for path in weights
    ]
    entries = []
    for name, weight, sources in zip(_short_names(paths), weights.values(), opened, strict=True):
        task, first = choose_task(config.task, a, sources[0])
        if not task.reads_running_text:
            raise UserError(
                f"{_FIELD} is for a decoder on text, and {first.name} calls for the task "
                f"{task.name}; put the files in one folder, and set data.path"
            )
        entries.append(Entry(name, weight, [first, *sources[1:]]))
    return task.name, entries


def _open_source(config: DataConfig, field: str, table: Table | None) -> Source:
    """Opens a path. The settings that name columns are only for those paths that have any."""
    if table or not (config.text_column or config.target_column):
        return open_source(config, field, table)
    source = open_source(dataclasses.replace(config, text_column=None, target_column=None), field)
    return source if source.is_stream else open_source(config, field)


def _short_names(paths: list[str]) -> list[str]:
    """Returns absolute paths without the folders that they share, and `corpus:NAME` as it is."""
    folders = [Path(x).parent for x in paths if not x.startswith(corpora.PREFIX)]
    top = os.path.commonpath(folders) if folders else "/"
    return [x.removeprefix(f"{top}/") for x in paths]


def mix(
    entries: Sequence[Entry], config: DataConfig, read: Callable[[list[Source]], Dataset]
) -> Dataset:
    """Reads and mixes the entries. With `data.validation_path`, that alone is validated on."""
    shards_first = sorted(entries, key=lambda x: not x.sources[0].is_shards)  # quick to refuse
    datasets = {entry.name: read(entry.sources) for entry in shards_first}
    mixed = mixed_dataset({x.name: datasets[x.name] for x in entries}, [x.weight for x in entries])
    if config.validation_path is None:
        return mixed
    return dataclasses.replace(mixed, validation=datasets[entries[0].name].validation)


def log_epochs(mixture: Mixture, steps: int) -> None:
    """Logs how many times over a run draws each source."""
    sources = zip(mixture.names, mixture.weights, mixture.parts, strict=True)
    epochs = (f"{weight * steps / x.steps_per_epoch:.2g} of {k}" for k, weight, x in sources)
    log.info("Epochs: %s", ", ".join(epochs))
