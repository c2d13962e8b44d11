"""Chooses a run's tokenizer: a resumed run's, a pretrained model's, or the one that is named."""

from sunformer.checkpoints.manager import Checkpoint
from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.restoring import saved_config
from sunformer.checkpoints.tokenizers import named_tokenizer
from sunformer.config.fields import Config
from sunformer.data import bpe
from sunformer.data.records import all_text
from sunformer.data.shards import alphabet_beside
from sunformer.data.sources import Source
from sunformer.data.tokenizers import (
    CharTokenizer,
    Tokenizer,
    numbers_tokenizer,
    tokenizer_from_json,
)
from sunformer.errors import UserError
from sunformer.jobs.paths import absolute_name

_MOST_OWN_TOKENS = 1024  # a larger vocabulary is not one of bytes or characters


def stored_tokenizer(
    config: Config, saved: Checkpoint | None, sources: list[Source]
) -> Tokenizer | None:
    """Returns a resumed run's tokenizer, unless it is ours and follows from the text."""
    if not saved or absolute_name(config.data.tokenizer) != saved_config(saved).data.tokenizer:
        return None
    is_kept = saved.info["tokenizer"]["kind"] == "hub" or any(x.is_shards for x in sources)
    return tokenizer_from_json(saved.info["tokenizer"]) if is_kept else None


def choose_tokenizer(
    config: Config,
    origin: ModelSource | None,
    splits: list[list[Source]],
    is_stream: bool,
) -> Tokenizer:
    """Returns the tokenizer that the config names, or else a pretrained model's own.

    Each of `splits` has a source for training, and then any for validation.
    """
    name, is_given = config.data.tokenizer, "data.tokenizer" in config.given
    is_trained = name.startswith(bpe.PREFIX)
    if origin and (name in ("byte", "char") or is_trained):
        if origin.tokenizer and is_given and origin.tokenizer.to_json()["kind"] != name:
            raise UserError(f"data.tokenizer={name}, but {origin.name} has its own; leave it unset")
        if origin.tokenizer:
            return origin.tokenizer
        if origin.architecture.vocab_size > _MOST_OWN_TOKENS or not is_given or is_trained:
            raise UserError(
                f"{origin.name} has no tokenizer.json; set data.tokenizer to the one that it was "
                "trained with"
            )
    sources = [source for each in splits for source in each]
    is_made_here = name == "char" or is_trained or (name == "byte" and not is_given)
    if is_made_here and any(source.is_shards for source in sources):
        return _tokenizer_of_shards(config, sources)
    read = [each[0] for each in splits] if is_trained else sources
    texts = (text for x in read for text in all_text([x], is_stream and x.is_plain))
    has_records = not (is_stream and all(source.is_stream for source in sources))
    return named_tokenizer(name, texts, marked=has_records)


def _tokenizer_of_shards(config: Config, sources: list[Source]) -> Tokenizer:
    """Returns nanoGPT's characters, or plain numbers, for shards whose tokenizer is not named."""
    name = config.data.tokenizer
    shards = [source for source in sources if source.is_shards]
    alphabets = {alphabet_beside(next(iter(source.files))) for source in shards}
    is_open = "data.tokenizer" not in config.given
    if len(alphabets) == 1 and (alphabet := alphabets.pop()) and (is_open or name == "char"):
        return CharTokenizer(alphabet)
    if config.model.vocab_size and is_open and len(shards) == len(sources):
        return numbers_tokenizer(config.model.vocab_size)
    raise UserError(
        f"{shards[0].name} is tokens already; set data.tokenizer to the hub name or folder that "
        "wrote them, such as openai-community/gpt2, or leave it unset and set model.vocab_size"
    )
