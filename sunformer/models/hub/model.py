"""Reads a model's architecture and weights from a repository."""

import contextlib
import dataclasses
import functools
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
from sunformer.models.hub.weights import LazyWeights, hub_names, plain_name, read_weights
from sunformer.parallel.regions import Box

_ROWS_COMPARED = 1024  # at a time
log = logging.getLogger("sunformer")


class TensorFiles(Mapping[str, np.ndarray]):
    """A lazy mapping of safetensors files, by plain name. A read fails if a file has changed."""

    def __init__(self, a: Architecture, paths: list[Path], prefix: str = "") -> None:
        self._tensors: dict[str, StoredTensor] = {}
        self._versions = {path.absolute(): _version(path) for path in paths}
        for path in self._versions:
            with self.opened(path) as file:
                for name in file.offset_keys():
                    tensor = StoredTensor(self, path, name, tuple(file.get_slice(name).get_shape()))
                    self._tensors[plain_name(a, name.removeprefix(prefix))] = tensor
        for copy, name in FAMILIES[a.family].copies.items():
            if copy in self._tensors:
                self._tensors[name] = self._tensors.pop(copy)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tensors[name][()]

    def unread(self) -> Mapping[str, "StoredTensor"]:
        """Returns the tensors by plain name, to be read by slice."""
        return self._tensors

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @contextlib.contextmanager
    def opened(self, path: Path) -> Iterator[safe_open]:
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


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    files: TensorFiles
    path: Path
    name: str  # as the file has it
    shape: tuple[int, ...]

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return self[(slice(0, 1),) * len(self.shape) if all(self.shape) else ()].dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        """Reads a slice, or all with `()`."""
        with self.files.opened(self.path) as file:
            return file.get_slice(self.name)[box] if box else file.get_tensor(self.name)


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

    def weights(self, a: Architecture) -> LazyWeights:
        """Opens the stored weights of `a`, which may have another head than the stored one."""
        self.tensors.require_unchanged()
        with self._error_prefix(""):
            return read_weights(a, self.tensors.unread(), self.architecture)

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
        if one not in self.tensors or other not in self.tensors:
            return False
        x, y = (self.tensors.unread()[name] for name in (one, other))
        if x.shape != y.shape or not x.shape:
            return True
        starts = range(0, x.shape[0], _ROWS_COMPARED)
        boxes = ((slice(n, min(n + _ROWS_COMPARED, x.shape[0])),) for n in starts)
        return not all(np.array_equal(x[box], y[box]) for box in boxes)
