"""Reads a model's tokenizer, or its image preprocessor, from a repository."""

from collections.abc import Iterable

from sunformer.checkpoints.tokenizer_classes import read_files
from sunformer.data import bpe
from sunformer.data.preprocessors import SETTINGS, Preprocessor
from sunformer.data.tokenizers import ByteTokenizer, CharTokenizer, HubTokenizer, Tokenizer
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.hub.repository import Repository


def read_tokenizer(
    repository: Repository, for_model: bool = True, rows: int | None = None
) -> HubTokenizer | None:
    """Reads a repository's tokenizer. None if it has none that needs no code of its own.

    `rows` is the size of the embedding that it must fit.
    """
    if (files := read_files(repository, for_model, rows)) is None:
        return None
    try:
        return HubTokenizer(files)
    except UserError as error:
        raise UserError(f"{repository.name}: {error}") from None


def named_tokenizer(name: str, texts: Iterable[str], marked: bool) -> Tokenizer:
    """Returns the tokenizer that `name` stands for: byte, char, bpe:SIZE, a hub name or a folder.

    Only char and bpe read the texts. `marked` gives the first three special tokens for records.
    """
    if name == "byte":
        return ByteTokenizer(marked)
    if name == "char":
        alphabet: set[str] = set()
        for text in texts:
            alphabet.update(text)
        return CharTokenizer("".join(sorted(alphabet)), marked)
    if name.startswith(bpe.PREFIX) or name == "bpe":
        return bpe.train_bpe(name, texts, marked)
    try:
        if tokenizer := read_tokenizer(Repository(name), for_model=False):
            return tokenizer
        raise UserError(f"{name} has no tokenizer.json")
    except UserError as error:
        raise UserError(
            f"the tokenizer must be byte, char, bpe:SIZE, a hub name or a folder: {error}"
        ) from None


def read_preprocessor(a: Architecture, repository: Repository | None = None) -> Preprocessor:
    """Reads the image settings. Without any, an image is resized, and goes from -1 to 1."""
    settings = repository.read_json(SETTINGS) if repository else {}
    try:
        return Preprocessor(settings, a.image_size, a.patch_size, a.channels)
    except UserError as error:
        raise UserError(f"{repository and repository.name}: {SETTINGS}: {error}") from None
