"""Masked language modelling, as BERT was trained."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from sunformer.data.encoding import Encoder, Example, TextTokens
from sunformer.data.packing import Collator, Row
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.tokenizers import Tokenizer
from sunformer.models.architecture import Architecture
from sunformer.tasks.language import LanguageTask

MASKED_SHARE = 0.15


class MaskedLM(LanguageTask):
    """Predicts a share of each text's tokens, which are chosen and hidden anew at each step."""

    name = "masked_token"

    def tokens(self, records: list[Record], encoder: Encoder, notes: Notes) -> list[TextTokens]:
        return encoder.tokens(records, notes, shows_label=True)

    def encode(
        self, record: Record, tokens: TextTokens, encoder: Encoder, notes: Notes, with_labels: bool
    ) -> Iterator[Example]:
        first = len(encoder.prefix)
        if len(tokens.text) > encoder.room:
            encoder.note_split(notes)
        for start in range(0, len(tokens.text), encoder.room):
            part = tokens.text[start : start + encoder.room]
            wrapped = encoder.wrap(part, notes)
            positions = np.arange(len(wrapped))
            yield Example(wrapped, (first <= positions) & (positions < first + len(part)))

    def collator(self, a: Architecture, tokenizer: Tokenizer) -> Collator:
        return MaskingCollator(a.causal, tokenizer.mark("mask"), tokenizer.size)


@dataclasses.dataclass(frozen=True)
class MaskingCollator(Collator):
    mask_token: int
    vocab_size: int

    def gathered(self, length: int, most_labels: int) -> int:
        return math.ceil(MASKED_SHARE * length)

    def predictions(self, lengths: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        return MASKED_SHARE * lengths

    def fill(self, row: Row, examples: Sequence[Example], targets: np.ndarray) -> None:
        tokens = np.concatenate([x.tokens for x in examples])
        candidates = np.flatnonzero(np.concatenate([x.scored for x in examples]))
        row.inputs[: len(tokens)] = tokens

        rng = np.random.default_rng(row.keys)
        count = max(round(MASKED_SHARE * len(candidates)), 1)
        hidden = rng.choice(candidates, count, replace=False)
        row.packing.gather_positions[:count] = hidden
        row.targets[:count] = tokens[hidden]
        row.weights[:count] = 1
        # BERT's recipe: 8 in 10 are masked, 1 becomes a random token, and 1 stays.
        fate = rng.random(count)
        random_tokens = rng.integers(self.vocab_size, size=count)
        row.inputs[hidden] = np.select(
            [fate < 0.8, fate < 0.9], [self.mask_token, random_tokens], row.inputs[hidden]
        )
