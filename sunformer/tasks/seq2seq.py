"""Sequence to sequence: an encoder reads a text, and a decoder writes its target."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from sunformer.data.encoding import Encoder, Example, TextTokens
from sunformer.data.packing import Collator, Row
from sunformer.data.pairs import truncated
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.tokenizers import Tokenizer
from sunformer.models.architecture import Architecture
from sunformer.tasks.language import LanguageTask


class Seq2Seq(LanguageTask):
    """Predicts a text's target. Without one, that is its label as text, or else its second half."""

    name = "seq2seq"
    reads_targets = True

    def reference(self, record: Record) -> str | None:
        return record.label if record.target is None else record.target

    def encode(
        self, record: Record, tokens: TextTokens, encoder: Encoder, notes: Notes, with_labels: bool
    ) -> Iterator[Example]:
        text, target = tokens
        tokenizer = encoder.tokenizer
        if record.target is None and record.label:
            target = tokenizer.encode(record.label)
        elif record.target is None:
            text, target = np.array_split(text, 2)
        end = tokenizer.mark("eos")
        if target[-1:].tolist() == [end]:
            target = target[:-1]
        if len(target) >= encoder.seq_len:
            notes[f"targets were cut to {encoder.seq_len} tokens"] += 1
        source = encoder.wrap(text, notes)
        whole = encoder.join(source, truncated(tokenizer, target, encoder.seq_len - 1), [end])
        if len(source):
            yield Example(whole, np.arange(len(whole)) >= len(source), len(source))

    def collator(self, a: Architecture, tokenizer: Tokenizer) -> Collator:
        return _TeacherForcingCollator(a.causal, a.start_token)


@dataclasses.dataclass(frozen=True)
class _TeacherForcingCollator(Collator):
    start_token: int

    def fill(self, row: Row, examples: Sequence[Example], targets: np.ndarray) -> None:
        sources = [x.tokens[: x.source_length] for x in examples]
        outputs = [x.tokens[x.source_length :] for x in examples]
        source_segments = np.repeat(np.arange(len(sources)) + 1, list(map(len, sources)))
        row.packing.source[: len(source_segments)] = np.concatenate(sources)
        row.packing.source_segments[: len(source_segments)] = source_segments

        length = sum(map(len, outputs))
        row.inputs[:length] = np.concatenate([[self.start_token, *x[:-1]] for x in outputs])
        row.targets[:length] = np.concatenate(outputs)
        row.weights[:length] = 1
