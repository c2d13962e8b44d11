"""The files of a folder, or of a name on the Hugging Face hub. Nothing in them is ever run."""

import contextlib
import difflib
import fnmatch
import json
import logging
import re
from pathlib import Path

from sunformer.errors import UserError
from sunformer.files import cache_folder, decode_file, write_atomically
from sunformer.models.families.family import HubConfig
from sunformer.perf.cache_keys import digest

WEIGHTS, USAGE_FILE = "model.safetensors", "sunformer.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SMALL_FILES = ["*.json", "vocab.txt", "chat_template.jinja"]
# Without these a model still loads, but with other special tokens or no chat template.
_OPTIONAL_FILES = ("tokenizer_config.json", "generation_config.json", "chat_template.jinja")
log = logging.getLogger("sunformer")


def _listing_of(folder: Path) -> Path:
    """Returns the cache file that lists a commit's small files, once the hub has named them."""
    return cache_folder("listed") / digest(str(folder))


def _no_folder(name: str) -> str:
    """Says that a folder is missing, and which of its neighbours may have been meant."""
    path = Path(name).expanduser()
    neighbours = []
    with contextlib.suppress(OSError):
        neighbours = [x.name for x in path.parent.iterdir() if x.is_dir()]
    close = difflib.get_close_matches(path.name, neighbours, n=1)
    hint = f" (did you mean {Path(name).with_name(close[0])}?)" if close else ""
    return f"{name!r} is not a folder{hint}"


class Repository:
    """A folder, or a name on the hub, whose weights are fetched only when they are needed."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._folder = name, Path(name).expanduser()
        self._is_local = bool(name) and self._folder.is_dir()
        if not self._is_local and (
            self._folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
        ):
            raise UserError(f"{_no_folder(name)}, nor a name on the Hugging Face hub")

        if not self._is_local:
            self._folder = self._cached_snapshot(revision) or self._fetch_small_files(revision)

    @property
    def revision(self) -> str | None:
        """Returns the hub's commit that the files are from, or None for a folder."""
        return None if self._is_local else self._folder.name

    @property
    def is_export(self) -> bool:
        return self.find(USAGE_FILE) is not None

    def find(self, file: str) -> Path | None:
        """Returns a file's local path, or None if it is missing.

        Weights, and files in folders, are downloaded on demand.
        """
        if (
            not self._is_local
            and file.endswith(".safetensors")
            and not any((self._folder / x).exists() for x in (file, f"{file}.index.json"))
        ):
            self._folder = self._fetch([file], commit=self._folder.name)
        path = self._folder / file
        if not self._is_local and "/" in file and not path.exists():
            self._fetch([file], commit=self._folder.name)
        return path if path.is_file() else None

    def _cached_snapshot(self, revision: str | None) -> Path | None:
        """Returns the snapshot in the hub's cache, if it has all the listed small files."""
        from huggingface_hub import try_to_load_from_cache

        for file in ("config.json", ADAPTER_CONFIG, "tokenizer.json"):
            cached = try_to_load_from_cache(self.name, file, revision=revision)
            if isinstance(cached, str):
                folder = Path(cached).parent
                with contextlib.suppress(OSError):
                    names = _listing_of(folder).read_text().splitlines()
                    return folder if all((folder / x).exists() for x in names) else None
        return None

    def _fetch_small_files(self, revision: str | None) -> Path:
        """Fetches all but the weights. Only the hub's own listing shows that they are complete.

        With no network, `snapshot_download` may give whatever part of them the cache has.
        """
        from huggingface_hub import list_repo_files, try_to_load_from_cache

        folder = self._fetch(_SMALL_FILES, revision)
        try:
            listed = list_repo_files(self.name, revision=folder.name)
        except Exception:  # its HTTP library's own kinds come through too
            unknown = [
                file
                for file in _OPTIONAL_FILES
                if try_to_load_from_cache(self.name, file, revision=folder.name) is None
            ]
            if unknown:
                log.warning(
                    "The hub cannot be reached to ask if %s has %s; using what is in its cache",
                    *(self.name, " or ".join(unknown)),
                )
            return folder

        on_top = [file for file in listed if "/" not in file]
        names = [file for pattern in _SMALL_FILES for file in fnmatch.filter(on_top, pattern)]
        missing = [file for file in names if not (folder / file).exists()]
        if missing:
            raise UserError(f"the Hugging Face hub did not give {self.name}'s {missing[0]}; retry")
        with contextlib.suppress(OSError):  # then the hub is asked again next time
            write_atomically(_listing_of(folder), "\n".join(names))
        return folder

    def _commit_of_config(self) -> str | None:
        """Returns the commit that config.json comes from. A lone tokenizer has none."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, "config.json")).parent.name
        except EntryNotFoundError:
            return None

    def _fetch(self, patterns: list[str], commit: str | None = None) -> Path:
        """Downloads the matching files, and returns their folder in the hub's cache.

        All files come from the commit that gave config.json: the branch may move meanwhile, and
        a mirror may name a commit for it that it does not hold.
        """
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import GatedRepoError
        from tqdm import tqdm

        class LateBar(tqdm):  # so that a model in the cache shows none
            def __init__(self, *arguments: object, **options: object) -> None:
                options.pop("name", None)
                super().__init__(*arguments, **options | {"delay": 2, "leave": False})

            # A new title ignores `delay`.
            def display(self, *arguments: object, **options: object) -> object:
                return self.format_dict["elapsed"] > 2 and super().display(*arguments, **options)

        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=commit or self._commit_of_config(),
                    allow_patterns=patterns,
                    ignore_patterns=None if "/" in patterns[0] else "*/*",
                    tqdm_class=LateBar,
                )
            )
        except GatedRepoError:
            raise UserError(
                f"{self.name!r} is a gated model: ask for access on its page on the Hugging Face "
                "hub, then run `hf auth login` or set HF_TOKEN"
            ) from None
        except Exception as error:  # its HTTP library's own kinds come through too
            raise self._download_error(error, commit) from None

    def _download_error(self, error: Exception, commit: str | None) -> UserError:
        """Explains a failed download."""
        from huggingface_hub.errors import RepositoryNotFoundError

        cause = " ".join(str(error).split()) or type(error).__name__
        if commit:
            return UserError(f"the Hugging Face hub did not give {self.name} at {commit}: {cause}")
        if "/" in self.name and Path(self.name).parent.is_dir():  # as with runs/mnie
            return UserError(f"{_no_folder(self.name)}, and the hub gave no model of that name")
        if isinstance(error, RepositoryNotFoundError):
            return UserError(
                f"{_no_folder(self.name)}, and the Hugging Face hub has no such model; check "
                "the name, or if it is private, run `hf auth login` or set HF_TOKEN"
            )
        return UserError(
            f"{_no_folder(self.name)}, and the Hugging Face hub did not give it: {cause}"
        )

    def read_json(self, file: str) -> HubConfig:
        """Reads a file's JSON object, which is empty if there is no such file."""
        if (path := self.find(file)) is None:
            return {}
        stored = _parsed(path)
        if not isinstance(stored, dict):
            raise UserError(f"{path} must hold a JSON object")
        return stored

    def read_json_list(self, file: str) -> list[HubConfig]:
        """Reads a file's JSON array of objects, which is empty if there is no such file."""
        if (path := self.find(file)) is None:
            return []
        stored = _parsed(path)
        if not (isinstance(stored, list) and all(isinstance(x, dict) for x in stored)):
            raise UserError(f"{path} must hold a JSON array of objects")
        return stored


def _parsed(path: Path) -> object:
    text = decode_file(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
