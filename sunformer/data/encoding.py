"""From records to the examples of a task."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

import numpy as np

from sunformer.data.chat import ChatTokens, chat_tokens, require_tool_support
from sunformer.data.pairs import paired, truncated
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.spelling import continued, count_unknown, without_special_tokens
from sunformer.data.streams import in_groups
from sunformer.data.targets import label_of, tags_of
from sunformer.data.tokenizers import HubTokenizer, Tokenizer
from sunformer.data.words import words_of
from sunformer.errors import UserError
from sunformer.models.architecture import LabelTask, Task


class Example(NamedTuple):
    tokens: np.ndarray
    # The tokens that a loss may be taken on. Where a whole text has the label there are none to
    # choose, and it marks the first text of a pair.
    scored: np.ndarray
    source_length: int = 0  # so many of the tokens are an encoder's
    label: str = ""  # a list of them is in JSON


Keyed = tuple[Example, int, int]  # with hashes of its text and target, which link duplicates


def _key(text: object) -> int:
    return zlib.crc32(" ".join(str(text).casefold().split()).encode())


@dataclasses.dataclass(frozen=True)
class Encoder:
    task: Task
    tokenizer: Tokenizer
    seq_len: int
    template: str = "{text}"
    completion_only: bool = True
    needs_labels: bool = True
    date: str | None = None  # what a chat template takes for today, as 2030-12-31

    def examples(self, records: Iterable[Record], notes: Notes) -> Iterator[Keyed]:
        """An over-long record is split where each part can stand alone, and cut otherwise."""
        make = getattr(self, "_labelled" if self._pools else f"_{self.task}")
        for group in in_groups(self._with_text(records, notes), 256):
            for record, (text, target) in zip(group, self._encoded(group, notes), strict=True):
                try:
                    found = list(make(record, text, target, notes))
                except UserError as error:
                    raise UserError(f"{record.where}: {error}") from None
                if not found:
                    notes["records with nothing to predict were passed over"] += 1
                text_key = _key(record.text)
                for example in found:
                    yield example, text_key, _key(record.target) if record.target else text_key

    def whole(self, record: Record, notes: Notes) -> Example:
        """A record's text and its pair, as the input of a head with labels or of an encoder."""
        self.refuse_other_inputs(record)
        ((text, pair),) = self._encoded([record._replace(target=None)], notes)
        example = self._input(record, text, pair, notes)
        start = self._joined([self.tokenizer.special_ids.get("bos", 0)])
        return example if len(example.tokens) else Example(start, _all_true(1))

    def by_word(self, record: Record, notes: Notes) -> list[tuple[Example, list[int]]]:
        """A record in parts that fit, each with the numbers of its words.

        A word's first token is scored. One that the tokenizer drops whole is in no part.
        """
        self.refuse_other_inputs(record)
        pieces = words_of(record).with_spaces()
        words = [x[: self._room] for x in self.tokenizer.encode_all(pieces)]
        count_unknown(self.tokenizer, pieces, words, notes)
        parts, room = list[list[int]](), 0
        for number, word in enumerate(words):
            if not len(word):
                notes["words have no tokens, and so no label"] += 1
                continue
            if len(word) > room:
                parts, room = [*parts, []], self._room
            parts[-1].append(number)
            room -= len(word)
        if parts[1:]:
            notes[f"records were split into parts of {self.seq_len} tokens"] += 1

        def example(numbers: list[int]) -> Example:
            own = self._marks[0], *(words[n] for n in numbers), self._marks[1]
            firsts = np.cumsum(list(map(len, own[:-2])))
            return Example(tokens := self._joined(*own), np.isin(np.arange(len(tokens)), firsts))

        return [(example(numbers), numbers) for numbers in parts]

    @property
    def _pools(self) -> bool:
        return self.task in get_args(LabelTask) and self.task != "token_classification"

    def refuse_other_inputs(self, record: Record) -> None:
        fault = None
        if isinstance(record.text, list) and self.task != "next_token":
            fault = "a chat needs a decoder, and is for the task next_token alone"
        elif record.pair is not None and not self._pools:
            fault = f"the task {self.task} takes no pair_column; join the texts by a template"
        elif record.words is not None and self.task not in get_args(LabelTask):
            fault = "a list of words needs a task with labels, and a chat a role for each message"
        elif self.task == "token_classification" and self.template != "{text}":
            fault = "the task token_classification takes no template"
        if fault:
            raise UserError(f"{record.where}: {fault}")

    def _with_text(self, records: Iterable[Record], notes: Notes) -> Iterator[Record]:
        for record in records:
            self.refuse_other_inputs(record)
            target = record.target
            if target is not None and self.task not in ("next_token", "seq2seq"):
                record, target = record._replace(target=None), None
            if target is None and self.task == "seq2seq":
                target = record.label  # which stands in for it
            others = (x.strip() for x in (target, record.pair) if x is not None)
            if str(record.text or "").strip() and all(others):
                yield record
            else:
                notes["records with an empty text or target were passed over"] += 1

    def _encoded(self, group: list[Record], notes: Notes) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens of each text and of its target or pair, with no special ones around them."""
        if self.task == "token_classification":  # which goes word by word
            return [self._marks] * len(group)
        tokenizer, is_decoder = self.tokenizer, self.task == "next_token"
        with_label = self.task in ("next_token", "masked_token")
        texts = [
            x.filled(self.template, with_label) if isinstance(x.text, str) else "" for x in group
        ]
        targets = [
            x.target if x.target and isinstance(x.text, str) else x.pair or "" for x in group
        ]
        alone = tokenizer.encode_all(texts)
        count_unknown(tokenizer, texts, alone, notes)
        rest = [self._marks[0][:0]] * len(group)
        if any(targets):
            rest = tokenizer.encode_all(targets)
            count_unknown(tokenizer, targets, rest, notes)
        pairs = list(zip(alone, rest, strict=True))
        # Our own tokenizers go by the character, and no text can spell their special tokens.
        if not isinstance(tokenizer, HubTokenizer):
            return pairs
        if is_decoder:
            joined = tokenizer.encode_all(
                [b and a + b for a, b in zip(texts, targets, strict=True)]
            )
            pairs = [
                continued(tokenizer, target, prompt, both) if target else (prompt, both)
                for target, prompt, both in zip(targets, alone, joined, strict=True)
            ]
        return [(without_special_tokens(tokenizer, a, at_end=not is_decoder), b) for a, b in pairs]

    @functools.cached_property
    def _marks(self) -> tuple[np.ndarray, np.ndarray]:
        """The prefix and the suffix."""
        tokenizer = self.tokenizer
        return np.array(tokenizer.prefix, tokenizer.dtype), np.array(
            tokenizer.suffix, tokenizer.dtype
        )

    def _joined(self, *parts: np.ndarray | list[int]) -> np.ndarray:
        return np.concatenate(parts, dtype=self._marks[0].dtype, casting="unsafe")

    @functools.cached_property
    def _room(self) -> int:
        return max(self.seq_len - len(self.tokenizer.prefix) - len(self.tokenizer.suffix), 1)

    def _wrapped(self, tokens: np.ndarray, notes: Notes) -> np.ndarray:
        if len(tokens) > self._room:
            notes[f"texts were cut to {self.seq_len} tokens"] += 1
        return self._joined(
            self._marks[0], truncated(self.tokenizer, tokens, self._room), self._marks[1]
        )

    def _has_its_end(self, tokens: np.ndarray) -> bool:
        return tokens[-1:].tolist() == [self.tokenizer.special_ids.get("eos")]

    def _next_token(
        self, record: Record, text: np.ndarray, target: np.ndarray, notes: Notes
    ) -> Iterator[Example]:
        if isinstance(record.text, list):
            for chat in self._chat(record):
                scored = chat.is_answer if self.completion_only else ~chat.is_muted
                yield from self._fitted(chat.tokens, chat.is_answer, scored, notes)
            return
        end = [self.tokenizer.special_ids["eos"]] if "eos" in self.tokenizer.special_ids else []
        end = [] if self._has_its_end(target if len(target) else text) else end
        tokens = self._joined(self._marks[0], text, target, end)
        prompt = len(self.tokenizer.prefix) + len(text) if len(target) else 0
        answer = np.arange(len(tokens)) >= prompt
        scored = answer if self.completion_only else _all_true(len(tokens))
        yield from self._fitted(tokens, answer, scored, notes)

    def _fitted(
        self, tokens: np.ndarray, answer: np.ndarray, scored: np.ndarray, notes: Notes
    ) -> Iterator[Example]:
        if len(tokens) > self.seq_len + 1:
            if not answer.all():
                yield from self._with_prompts(tokens, answer, scored, notes)
                return
            notes[f"records were split into parts of {self.seq_len} tokens"] += 1
        yield from self._parts(tokens, scored)

    def _chat(self, record: Record) -> list[ChatTokens]:
        """With a completion, the assistant's earlier turns are of the prompt."""
        assert isinstance(record.text, list)
        messages = record.text
        if record.target is not None:
            messages = [*messages, {"role": "assistant", "content": record.target}]
        require_tool_support(self.tokenizer, messages, record.tools)
        last_only = record.target is not None
        return chat_tokens(self.tokenizer, messages, record.tools, self.date, last_only=last_only)

    def _parts(self, tokens: np.ndarray, scored: np.ndarray) -> Iterator[Example]:
        for start in range(0, len(tokens) - 1, self.seq_len):
            part = slice(start, start + self.seq_len + 1)  # its last token is only a target
            if scored[part][1:].any():
                yield Example(tokens[part], scored[part])

    def _with_prompts(
        self, tokens: np.ndarray, answer: np.ndarray, scored: np.ndarray, notes: Notes
    ) -> Iterator[Example]:
        """An over-long record, in parts that keep each answer with the end of what came before."""
        size, prefix, answers = self.seq_len + 1, self._marks[0], runs(answer)
        prefix = prefix if np.array_equal(tokens[: len(prefix)], prefix) else prefix[:0]
        done, was_cut, parts = 1, False, list[Example]()  # tokens up to `done` have their part
        for first, last in answers:
            if last <= done:
                continue
            # A long answer leaves its prompt half of a part, and goes on in the next ones.
            room = size - (last - first)
            start = max(first - (room if room >= size / 4 else size // 2), 0)
            stop = max([last, *(end for _, end in answers if end <= start + size)])
            own, weights = tokens[start:stop].copy(), scored[start:stop].copy()
            lead = len(prefix) if start and first - start > len(prefix) else 0
            own[:lead], was_cut = prefix[:lead], was_cut or start > 0
            skipped = slice(done - 1, max(done, start + lead + 1) if start else done)
            weights[: skipped.stop - start] = False
            parts += [*self._parts(tokens[skipped], scored[skipped]), *self._parts(own, weights)]
            done = stop
        parts += self._parts(tokens[done - 1 :], scored[done - 1 :])
        if was_cut:
            notes[f"prompts lost their start, to fit {self.seq_len} tokens with a completion"] += 1
        if len(parts) > 1:
            notes[f"records were split into parts of {self.seq_len} tokens"] += 1
        yield from parts

    def _masked_token(
        self, _: Record, text: np.ndarray, __: np.ndarray, notes: Notes
    ) -> Iterator[Example]:
        first = len(self.tokenizer.prefix)
        if len(text) > self._room:
            notes[f"records were split into parts of {self.seq_len} tokens"] += 1
        for start in range(0, len(text), self._room):
            part = text[start : start + self._room]
            places = np.arange(len(tokens := self._wrapped(part, notes)))
            yield Example(tokens, (first <= places) & (places < first + len(part)))

    def _input(self, record: Record, text: np.ndarray, pair: np.ndarray, notes: Notes) -> Example:
        if record.pair is None:
            return Example(tokens := self._wrapped(text, notes), _all_true(len(tokens)))
        tokens, of_first_type, was_cut = paired(self.tokenizer, text, pair, self.seq_len)
        if was_cut:
            notes[f"pairs were cut to {self.seq_len} tokens"] += 1
        return Example(tokens, of_first_type)

    def _labelled(
        self, record: Record, text: np.ndarray, pair: np.ndarray, notes: Notes
    ) -> Iterator[Example]:
        label = label_of(record, self.task) if self.needs_labels else record.label or ""
        if len((example := self._input(record, text, pair, notes)).tokens):
            yield example._replace(label=label)

    def _token_classification(
        self, record: Record, _: np.ndarray, __: np.ndarray, notes: Notes
    ) -> Iterator[Example]:
        tags = tags_of(record) if self.needs_labels else None
        for example, words in self.by_word(record, notes):
            yield example._replace(label=json.dumps([tags[n] for n in words]) if tags else "")

    def _seq2seq(
        self, record: Record, text: np.ndarray, target: np.ndarray, notes: Notes
    ) -> Iterator[Example]:
        if record.target is None and record.label:
            target = self.tokenizer.encode(record.label)
        elif record.target is None:  # the text's first half is to be continued
            text, target = np.array_split(text, 2)
        target = target[:-1] if self._has_its_end(target) else target
        if len(target) >= self.seq_len:
            notes[f"targets were cut to {self.seq_len} tokens"] += 1
        source, end = self._wrapped(text, notes), [self.tokenizer.mark("eos")]
        tokens = self._joined(source, truncated(self.tokenizer, target, self.seq_len - 1), end)
        if len(source):
            yield Example(tokens, np.arange(len(tokens)) >= len(source), len(source))


@functools.lru_cache(1024)
def _all_true(size: int) -> np.ndarray:
    return np.frombuffer(b"\1" * size, bool)  # read-only, so examples can share it


def runs(flags: np.ndarray) -> list[list[int]]:
    """The start and the end of each stretch of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
