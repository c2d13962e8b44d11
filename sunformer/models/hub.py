"""Reads a model in Hugging Face's format, from a folder or the hub. Nothing in it is ever run."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from sunformer.errors import UserError
from sunformer.files import decode_file
from sunformer.models.architecture import Architecture
from sunformer.models.families import FAMILIES
from sunformer.models.hub_config import read_architecture, unknown_keys
from sunformer.models.hub_weights import Weights, plain_name, read_weights, their_names

log = logging.getLogger("sunformer")

WEIGHTS, USAGE_FILE = "model.safetensors", "sunformer.json"
_SMALL_FILES = ["*.json", "vocab.txt", "chat_template.jinja"]


class Repository:
    """A folder, or a name on the hub, whose weights are fetched only when they are needed."""

    def __init__(self, name: str) -> None:
        self.name, self._folder = name, Path(name).expanduser()
        self._is_local = bool(name) and self._folder.is_dir()
        if not self._is_local and (
            self._folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
        ):
            raise UserError(f"{name!r} is not a folder, nor a name on the Hugging Face hub")

        if not self._is_local:
            self._folder = self._fetch(_SMALL_FILES)

    @property
    def is_export(self) -> bool:
        return self.find(USAGE_FILE) is not None

    def find(self, file: str) -> Path | None:
        if (
            not self._is_local
            and file.endswith(".safetensors")
            and not (self._folder / file).exists()
        ):
            self._folder = self._fetch([file])
        return path if (path := self._folder / file).is_file() else None

    def _fetch(self, patterns: list[str]) -> Path:
        """The folder in the hub's cache, which serves when there is no network."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
        from tqdm import tqdm

        class LateBar(tqdm):  # so that a model in the cache shows none
            def __init__(self, *arguments: Any, **options: Any) -> None:
                options.pop("name", None)
                super().__init__(*arguments, **options | {"delay": 2, "leave": False})

            def display(self, *arguments: Any, **options: Any) -> Any:  # a new title ignores delay
                return self.format_dict["elapsed"] > 2 and super().display(*arguments, **options)

        try:
            return Path(
                snapshot_download(
                    self.name, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=LateBar
                )
            )
        except GatedRepoError:
            raise UserError(
                f"{self.name!r} is a gated model: ask for access on its page on the Hugging Face "
                "hub, then run `hf auth login` or set HF_TOKEN"
            ) from None
        except RepositoryNotFoundError:
            raise UserError(
                f"{self.name!r} is not a folder, and the Hugging Face hub has no such model; check "
                "the name, or if it is private, run `hf auth login` or set HF_TOKEN"
            ) from None
        except Exception as error:  # its HTTP library's own kinds come through too
            cause = " ".join(str(error).split()) or type(error).__name__
            raise UserError(
                f"{self.name!r} is not a folder, and the Hugging Face hub did not give it: {cause}"
            ) from None

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (path := self.find(file)) is None:
            return {}
        text = decode_file(path)
        try:
            stored = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(stored, dict):
            raise UserError(f"{path} must hold a JSON object")
        return stored


class _Tensors(Mapping[str, np.ndarray]):
    """By plain name. Each is read when it is asked for."""

    def __init__(self, a: Architecture, paths: list[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for path in paths:
            with _opened(path) as file:
                self._places |= {plain_name(a, name): (path, name) for name in file.offset_keys()}
        for copy, name in FAMILIES[a.family].copies.items():
            if copy in self._places:
                self._places[name] = self._places.pop(copy)

    def __getitem__(self, name: str) -> np.ndarray:
        path, stored_name = self._places[name]
        with _opened(path) as file:
            return file.get_tensor(stored_name)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, TypeError, AttributeError) as error:  # the last two for odd dtypes
        raise UserError(f"{path} cannot be read as safetensors: {error}") from None


class HubModel:
    def __init__(self, repository: Repository) -> None:
        self._repository, self.config = repository, repository.read_json("config.json")
        if not self.config:
            raise UserError(
                f"{repository.name} has no checkpoints and no config.json; give a run's workdir, "
                "or a model in Hugging Face's format"
            )
        with self._naming("config.json: "):
            a = read_architecture(self.config)
        if unknown := ", ".join(unknown_keys(self.config)):
            log.warning("%s: unknown keys of config.json are ignored: %s", repository.name, unknown)
        self._tensors = _Tensors(a, self._weight_files())
        for name in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
            if self._differ(name, "shared.weight"):
                raise UserError(
                    f"{repository.name}: the weight {name} differs from shared.weight, and only "
                    "one token embedding is supported"
                )
        self.architecture = dataclasses.replace(a, tied=a.tied and not self._has_own_head(a))

    def weights(self, a: Architecture) -> Weights:
        """What there is of `a`, which may have another head than the stored one."""
        with self._naming(""):
            return read_weights(a, self._tensors, self.architecture.labels)

    @contextlib.contextmanager
    def _naming(self, file: str) -> Iterator[None]:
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

    def _has_own_head(self, a: Architecture) -> bool:
        """Some configs say "tied" beside a head that differs. Transformers then keeps it too."""
        (head,), (table,) = (
            their_names(a, f"{layer}/table") for layer in ("head/projection", "token_embedding")
        )
        return not a.labels and self._differ(head, table)

    def _differ(self, one: str, other: str) -> bool:
        both = one in self._tensors and other in self._tensors
        return both and not np.array_equal(self._tensors[one], self._tensors[other])
