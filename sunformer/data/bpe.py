"""Trains a byte-level BPE, as GPT-2's is, and writes it as a Hugging Face tokenizer.

SentencePiece finds the merges, on words that are already split and spelled as bytes.
"""

import collections
import io
import logging
import re
from collections.abc import Iterable

from sunformer.data.tokenizer_files import byte_level
from sunformer.data.tokenizers import BYTE_SPELLINGS, SPECIAL_TOKENS, HubTokenizer, bpe_files
from sunformer.errors import UserError

log = logging.getLogger("sunformer")

PREFIX = "bpe:"
SAMPLE_CHARACTERS = 1 << 23  # and another thousand for each token of a larger vocabulary
MOST_TOKENS = 1 << 18
_PIECE_CHARACTERS = 1 << 12  # the text is sampled in pieces of this length
_END_OF_TEXT = {"eos": "<|endoftext|>"}
_LONGEST_WORD, _LONGEST_TOKEN = 256, 64  # bytes
# GPT-2's words, as nearly as Python's classes of characters can say them.
_WORD = re.compile(r"'(?:[sdmt]|ll|ve|re)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")


def train_bpe(name: str, texts: Iterable[str], marked: bool) -> HubTokenizer:
    """Trains the tokenizer `bpe:SIZE`. `marked` gives it the special tokens that records need."""
    special = SPECIAL_TOKENS if marked else _END_OF_TEXT
    least = len(BYTE_SPELLINGS) + len(special) + 1
    digits = name.removeprefix(PREFIX)
    if not (digits.isdecimal() and least <= int(digits) <= MOST_TOKENS):
        raise UserError(f"the tokenizer {name!r} must be bpe:SIZE, from {least} to {MOST_TOKENS}")
    size = int(digits)

    log.info("Training a BPE of %d tokens", size)
    words = collections.Counter[str]()
    for piece in _sample(texts, max(SAMPLE_CHARACTERS, 1000 * size)):
        words.update(_WORD.findall(piece.replace(_END_OF_TEXT["eos"], " ")))
    wanted = size - least + 1
    tokens = [*BYTE_SPELLINGS, *_merged_tokens(words, wanted)]
    if len(tokens) + len(special) < size:
        log.warning("The text gives only %d different tokens", len(tokens) + len(special))

    # A token is merged from any two that spell it, as SentencePiece would.
    known = set(tokens)
    cuts = ((token[:n], token[n:]) for token in tokens for n in range(1, len(token)))
    merges = [[left, right] for left, right in cuts if left in known and right in known]
    return HubTokenizer(bpe_files(tokens, merges, special, byte_level(), byte_level()))


def _sample(texts: Iterable[str], most: int) -> list[str]:
    """Returns evenly spaced pieces of the texts, with at most `most` characters in all."""
    step = _PIECE_CHARACTERS
    pieces = (text[n : n + step] for text in texts for n in range(0, len(text), step))
    kept, characters, stride = list[str](), 0, 1
    for number, piece in enumerate(pieces):
        if number % stride == 0:
            kept.append(piece)
            characters += len(piece)
        if characters > most:
            kept, stride = kept[::2], 2 * stride
            characters = sum(map(len, kept))
    return kept


def _merged_tokens(words: collections.Counter[str], count: int) -> list[str]:
    """Returns up to `count` tokens of several bytes, in the order that BPE merges them."""
    import sentencepiece  # which no other run needs

    spelled = {
        "".join(BYTE_SPELLINGS[byte] for byte in word.encode()[:_LONGEST_WORD]): times
        for word, times in words.items()
    }
    if not any(len(word) > 1 for word in spelled):
        return []
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{word}\t{times}" for word, times in sorted(spelled.items())),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=count + len(set("".join(spelled))) + 1,  # with its bytes and its unknown token
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        split_by_unicode_script=False,
        split_by_number=False,
        max_sentencepiece_length=_LONGEST_TOKEN,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = map(trained.id_to_piece, range(1, trained.get_piece_size()))
    return [piece for piece in pieces if len(piece) > 1][:count]
