"""The files of a folder, or of a name on the Hugging Face hub. Nothing in them is ever run."""

import contextlib
import json
import re
from pathlib import Path

from sunformer.errors import UserError
from sunformer.files import cache_folder, decode_file, write_atomically
from sunformer.models.families.family import Stored
from sunformer.perf.keys import digest

WEIGHTS, USAGE_FILE = "model.safetensors", "sunformer.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SMALL_FILES = ["*.json", "vocab.txt", "chat_template.jinja"]


def _note_of(folder: Path) -> Path:
    return cache_folder() / "fetched" / digest(str(folder))


def _noted(folder: Path) -> Path:
    names = (path.name for pattern in _SMALL_FILES for path in folder.glob(pattern))
    with contextlib.suppress(OSError):  # then the hub is asked again next time
        _note_of(folder).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_note_of(folder), "\n".join(names))
    return folder


class Repository:
    """A folder, or a name on the hub, whose weights are fetched only when they are needed."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._folder = name, Path(name).expanduser()
        self._is_local = bool(name) and self._folder.is_dir()
        if not self._is_local and (
            self._folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
        ):
            raise UserError(f"{name!r} is not a folder, nor a name on the Hugging Face hub")

        if not self._is_local:
            cached = None if revision else self._already_here()
            self._folder = cached or _noted(self._fetch(_SMALL_FILES, revision))

    @property
    def revision(self) -> str | None:
        """The hub's commit that the files are from. A folder has none."""
        return None if self._is_local else self._folder.name

    @property
    def is_export(self) -> bool:
        return self.find(USAGE_FILE) is not None

    def find(self, file: str) -> Path | None:
        if (
            not self._is_local
            and file.endswith(".safetensors")
            and not any((self._folder / x).exists() for x in (file, f"{file}.index.json"))
        ):
            self._folder = self._fetch([file], commit=self._folder.name)
        return path if (path := self._folder / file).is_file() else None

    def _already_here(self) -> Path | None:
        """The hub's cache, if it has all that was once fetched. Other tools may fetch less."""
        from huggingface_hub import try_to_load_from_cache

        for file in ("config.json", ADAPTER_CONFIG, "tokenizer.json"):
            if isinstance(found := try_to_load_from_cache(self.name, file), str):
                with contextlib.suppress(OSError):
                    names = _note_of(folder := Path(found).parent).read_text().splitlines()
                    return folder if all((folder / x).exists() for x in names) else None
        return None

    def _commit_of_config(self) -> str | None:
        """None if there is no config.json, as with a tokenizer that is published alone."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, "config.json")).parent.name
        except EntryNotFoundError:
            return None

    def _fetch(self, patterns: list[str], commit: str | None = None) -> Path:
        """A commit's folder in the hub's cache, which serves when there is no network.

        All files come from the commit that gave config.json: the branch may move meanwhile, and
        a mirror may name a commit for it that it does not hold.
        """
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
        from tqdm import tqdm

        class LateBar(tqdm):  # so that a model in the cache shows none
            def __init__(self, *arguments: object, **options: object) -> None:
                options.pop("name", None)
                super().__init__(*arguments, **options | {"delay": 2, "leave": False})

            def display(
                self, *arguments: object, **options: object
            ) -> object:  # a new title ignores delay
                return self.format_dict["elapsed"] > 2 and super().display(*arguments, **options)

        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=commit or self._commit_of_config(),
                    allow_patterns=patterns,
                    ignore_patterns="*/*",
                    tqdm_class=LateBar,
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

    def read_json(self, file: str) -> Stored:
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
