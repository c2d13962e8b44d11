"""Causal language modelling, on running text, on prompts with completions, or on chats."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from sunformer.data.cache import Tokenized, tokenize_text
from sunformer.data.chat import chat_tokens, require_tool_support
from sunformer.data.encoding import Encoder, Example, TextTokens, runs
from sunformer.data.packing import Collator, Row
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.sources import Source
from sunformer.data.tokenizers import Tokenizer
from sunformer.models.architecture import Architecture
from sunformer.tasks.language import LanguageTask


class CausalLM(LanguageTask):
    """Predicts each next token. Of a prompt or a chat, only the answers carry the loss."""

    name = "next_token"
    reads_running_text = True
    reads_targets = True
    reads_chats = True

    def tokenize(self, source: Source, encoder: Encoder, *, with_labels: bool = True) -> Tokenized:
        if source.is_plain:
            return tokenize_text(source, encoder.tokenizer)
        return super().tokenize(source, encoder, with_labels=with_labels)

    def tokens(self, records: list[Record], encoder: Encoder, notes: Notes) -> list[TextTokens]:
        return encoder.tokens(records, notes, shows_label=True, continues=True)

    def encode(
        self, record: Record, tokens: TextTokens, encoder: Encoder, notes: Notes, with_labels: bool
    ) -> Iterator[Example]:
        if isinstance(record.text, list):
            yield from _chat_examples(record, record.text, encoder, notes)
            return
        text, completion = tokens
        end = encoder.missing_end(completion if len(completion) else text)
        whole = encoder.join(encoder.prefix, text, completion, end)
        prompt_length = len(encoder.prefix) + len(text) if len(completion) else 0
        is_answer = np.arange(len(whole)) >= prompt_length
        scored = is_answer if encoder.completion_only else np.ones(len(whole), bool)
        yield from _fitted(whole, is_answer, scored, encoder, notes)

    def describe(self, example: Example, tokenizer: Tokenizer) -> str:
        scored = np.append(False, example.scored[1:])  # nothing predicts the first token
        return super().describe(example._replace(scored=scored), tokenizer)

    def collator(self, a: Architecture, tokenizer: Tokenizer) -> Collator:
        return _ShiftingCollator(causal=True)


@dataclasses.dataclass(frozen=True)
class _ShiftingCollator(Collator):
    lookahead: ClassVar[int] = 1

    def fill(self, row: Row, examples: Sequence[Example], targets: np.ndarray) -> None:
        length = sum(len(x.tokens) - 1 for x in examples)
        row.inputs[:length] = np.concatenate([x.tokens[:-1] for x in examples])
        row.targets[:length] = np.concatenate([x.tokens[1:] for x in examples])
        row.weights[:length] = np.concatenate([x.scored[1:] for x in examples])


def _chat_examples(
    record: Record, messages: list[dict], encoder: Encoder, notes: Notes
) -> Iterator[Example]:
    """Encodes a chat. With a completion, the assistant's earlier turns are part of the prompt."""
    has_completion = record.target is not None
    if has_completion:
        messages = [*messages, {"role": "assistant", "content": record.target}]
    tokenizer = encoder.tokenizer
    require_tool_support(tokenizer, messages, record.tools)
    chats = chat_tokens(tokenizer, messages, record.tools, encoder.date, last_only=has_completion)
    for chat in chats:
        scored = chat.is_answer if encoder.completion_only else ~chat.is_muted
        yield from _fitted(chat.tokens, chat.is_answer, scored, encoder, notes)


def _fitted(
    tokens: np.ndarray, is_answer: np.ndarray, scored: np.ndarray, encoder: Encoder, notes: Notes
) -> list[Example]:
    """Splits a sequence into examples that fit the length."""
    if len(tokens) <= encoder.seq_len + 1:
        return _windows(tokens, scored, encoder.seq_len)
    if is_answer.all():
        encoder.note_split(notes)
        return _windows(tokens, scored, encoder.seq_len)
    parts = _answers_with_context(tokens, is_answer, scored, encoder, notes)
    if len(parts) > 1:
        encoder.note_split(notes)
    return parts


def _windows(tokens: np.ndarray, scored: np.ndarray, seq_len: int) -> list[Example]:
    """Cuts a sequence into windows that overlap by one token, and keeps those with a target."""
    parts = (slice(start, start + seq_len + 1) for start in range(0, len(tokens) - 1, seq_len))
    return [Example(tokens[part], scored[part]) for part in parts if scored[part][1:].any()]


def _answers_with_context(
    tokens: np.ndarray, is_answer: np.ndarray, scored: np.ndarray, encoder: Encoder, notes: Notes
) -> list[Example]:
    """Splits an over-long sequence so that each answer keeps the end of what came before it."""
    seq_len = encoder.seq_len
    size = seq_len + 1
    answers = runs(is_answer)
    prefix = encoder.prefix
    if not np.array_equal(tokens[: len(prefix)], prefix):
        prefix = prefix[:0]

    parts: list[Example] = []
    done = 1  # the tokens before this one are in a part
    was_cut = False
    for first, last in answers:
        if last <= done:
            continue
        # A long answer leaves its prompt half of a part, and goes on in the next ones.
        room = size - (last - first)
        start = max(first - (room if room >= size / 4 else size // 2), 0)
        stop = max([last, *(end for _, end in answers if end <= start + size)])
        part = tokens[start:stop].copy()
        weights = scored[start:stop].copy()
        lead = len(prefix) if start and first - start > len(prefix) else 0
        part[:lead] = prefix[:lead]
        was_cut = was_cut or start > 0
        skipped = slice(done - 1, max(done, start + lead + 1) if start else done)
        weights[: skipped.stop - start] = False
        parts += _windows(tokens[skipped], scored[skipped], seq_len)
        parts += _windows(part, weights, seq_len)
        done = stop
    if was_cut:
        notes[f"prompts lost their start, to fit {seq_len} tokens with a completion"] += 1
    return parts + _windows(tokens[done - 1 :], scored[done - 1 :], seq_len)
