"""Reads a model's architecture and weights from a repository."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.families import FAMILIES
from sunformer.models.hub.config import read_architecture, unknown_keys
from sunformer.models.hub.repository import WEIGHTS, Repository
from sunformer.models.hub.weights import Weights, hub_names, plain_name, read_weights

log = logging.getLogger("sunformer")


class TensorFiles(Mapping[str, np.ndarray]):
    """A lazy mapping of safetensors files, by plain name. A read fails if a file has changed."""

    def __init__(self, a: Architecture, paths: list[Path], prefix: str = "") -> None:
        self._locations: dict[str, tuple[Path, str]] = {}
        self._versions = {path.absolute(): _version(path) for path in paths}
        for path in self._versions:
            with self._opened(path) as file:
                for name in file.offset_keys():
                    self._locations[plain_name(a, name.removeprefix(prefix))] = path, name
        for copy, name in FAMILIES[a.family].copies.items():
            if copy in self._locations:
                self._locations[name] = self._locations.pop(copy)

    def __getitem__(self, name: str) -> np.ndarray:
        path, stored_name = self._locations[name]
        with self._opened(path) as file:
            return file.get_tensor(stored_name)

    def __contains__(self, name: object) -> bool:
        return name in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[safe_open]:
        self.require_unchanged()
        try:
            with safe_open(path, "numpy") as file:
                yield file
        except (SafetensorError, TypeError, AttributeError) as error:  # the last two: odd dtypes
            raise UserError(f"{path} cannot be read as safetensors: {error}") from None
        self.require_unchanged()

    def require_unchanged(self) -> None:
        for path, version in self._versions.items():
            if _version(path) != version:
                raise UserError(
                    f"{path} was changed or removed after the model was opened, so its weights "
                    "cannot be read again; load the model again"
                )


def _version(path: Path) -> tuple[int, ...] | None:
    """Returns what any write to a file, or its replacement, changes. None if it is gone."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def has_weights(repository: Repository) -> bool:
    return any(repository.find(name) for name in (WEIGHTS, f"{WEIGHTS}.index.json"))


class HubModel:
    """A model in Hugging Face's format: its config.json, architecture and safetensors files."""

    def __init__(self, repository: Repository) -> None:
        self.name = repository.name
        self._repository = repository
        self.config = repository.read_json("config.json")
        if not self.config:
            raise UserError(
                f"{repository.name} has no checkpoints and no config.json; give a run's workdir, "
                "or a model in Hugging Face's format"
            )
        with self._error_prefix("config.json: "):
            a = read_architecture(self.config)
        if unknown := ", ".join(unknown_keys(self.config)):
            log.warning("%s: unknown keys of config.json are ignored: %s", repository.name, unknown)
        self.files = self._weight_files()
        self.tensors = TensorFiles(a, self.files)
        (table,) = hub_names(a, "token_embedding/table")
        for name in FAMILIES[a.family].embedding_copies:
            if self._differ(name, table):
                raise UserError(
                    f"{repository.name}: the weight {name} differs from {table}, and only "
                    "one token embedding is supported"
                )
        # Some configs say "tied" beside a head that differs. Transformers then keeps it too.
        has_head = not a.labels and self._differ(hub_names(a, "head/projection/table")[0], table)
        self.architecture = dataclasses.replace(a, tied=a.tied and not has_head)

    def weights(self, a: Architecture) -> Weights:
        """Reads the stored weights of `a`, which may have another head than the stored one."""
        self.tensors.require_unchanged()
        with self._error_prefix(""):
            return read_weights(a, self.tensors, self.architecture)

    @contextlib.contextmanager
    def _error_prefix(self, file: str) -> Iterator[None]:
        """Prefixes any `UserError` with the names of the repository and the file."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self._repository.name}: {file}{error}") from None

    def _weight_files(self) -> list[Path]:
        name, find = self._repository.name, self._repository.find
        if single := find(WEIGHTS):
            return [single]
        shards = self._repository.read_json(f"{WEIGHTS}.index.json").get("weight_map")
        if not isinstance(shards, dict):
            raise UserError(
                f"{name} has no {WEIGHTS} and no index of shards. Pickled weights are never "
                "loaded, since they can run code; save the model again as safetensors"
            )
        paths = []
        for shard in sorted(set(map(str, shards.values()))):
            if Path(shard).name != shard or (path := find(shard)) is None:
                raise UserError(f"{name} has no {shard!r} beside the index that lists it")
            paths.append(path)
        return paths

    def _differ(self, one: str, other: str) -> bool:
        both = one in self.tensors and other in self.tensors
        return both and not np.array_equal(self.tensors[one], self.tensors[other])
