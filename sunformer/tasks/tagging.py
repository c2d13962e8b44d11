"""Token classification, such as named entity recognition (NER): a class for each word."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import scipy  # which imports its modules on first use

from sunformer.data.encoding import Encoder, Example, TextTokens, highlight_spans
from sunformer.data.images import ImageSplit
from sunformer.data.labels import NO_LABEL
from sunformer.data.packing import Packed, Targets
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.templates import TEXT
from sunformer.data.tokenizers import Tokenizer
from sunformer.data.words import Words, are_entity_tags, entities, words_of
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture
from sunformer.tasks.classes import class_ids, listed_labels, precision_and_recall
from sunformer.tasks.classification import Classification
from sunformer.tasks.labelled import Prediction


class Tagging(Classification):
    """Softmax cross-entropy on each word's first token."""

    name = "token_classification"
    per_token = True
    reads_pairs = False
    checks_missing_labels = False  # NA and - are usual tags

    def check_record(self, record: Record, encoder: Encoder) -> None:
        super().check_record(record, encoder)
        if encoder.template != TEXT:
            raise UserError(f"{record.where}: the task {self.name} takes no template")

    def tokens(self, records: list[Record], encoder: Encoder, notes: Notes) -> list[TextTokens]:
        nothing = encoder.join([])  # since `encode` goes word by word
        return [TextTokens(nothing, nothing)] * len(records)

    def encode(
        self, record: Record, tokens: TextTokens, encoder: Encoder, notes: Notes, with_labels: bool
    ) -> Iterator[Example]:
        tags = tags_of(record) if with_labels else None
        for example, words in encoder.by_word(record, notes):
            yield example._replace(label=json.dumps([tags[n] for n in words]) if tags else "")

    def classes_in(self, found: Sequence[str]) -> list[list[str]]:
        return [json.loads(label) for label in found]

    def targets(self, found: Sequence[str], a: Architecture) -> Targets:
        return class_ids(self.classes_in(found), a.labels)

    def dummy_targets(self, found: Sequence[str], a: Architecture) -> None:
        return None  # so that every word's is 0

    def describe(self, example: Example, tokenizer: Tokenizer) -> str:
        tags = zip(np.flatnonzero(example.scored).tolist(), json.loads(example.label), strict=False)
        return highlight_spans(
            tokenizer, example.tokens, [(n, n + 1, f"|{tag}") for n, tag in tags]
        )

    def split_metrics(
        self, logits: np.ndarray, split: Packed | ImageSplit, labels: Sequence[str]
    ) -> JsonObject:
        assert isinstance(split, Packed)
        metrics = super().split_metrics(logits, split, labels)
        if not are_entity_tags(labels):
            return metrics
        # In the data's order, so that an entity goes on across the parts of a long sentence.
        order = np.argsort(split.members[split.owners], kind="stable")
        names = np.array(labels)
        guess = names[logits.argmax(1)[order]]
        truth = names[split.labels[order]]
        return metrics | _entity_metrics(guess, truth, split.text_keys[split.owners[order]])

    def label(self, record: Record) -> str:
        return json.dumps(tags_of(record))

    def expected(self, found: Sequence[str], labels: Sequence[str]) -> list[list[str]]:
        return [[labels[n] for n in each] for each in class_ids(self.classes_in(found), labels)]

    def prediction(
        self, record: Record, a: Architecture, encoder: Encoder, notes: Notes
    ) -> Prediction:
        self.check_record(record, encoder)
        parts = encoder.by_word(record, notes)
        words = words_of(record)

        def answer(logits: list[np.ndarray]) -> JsonObject:
            by_word = np.full((len(words.spans), len(a.labels)), np.nan)  # some may have no token
            for (_, numbers), found in zip(parts, logits, strict=True):
                by_word[numbers] = found
            return _tagged(words, by_word, a.labels)

        return Prediction([example for example, _ in parts], answer)


def tags_of(record: Record) -> tuple[str, ...]:
    """Returns a record's tags, and refuses it unless each word has one."""
    if record.label is None:
        raise UserError(f"{NO_LABEL}; each word needs one, in the {argument('label_column')}")
    tags = listed_labels(record, r"\s+")
    words = len(words_of(record).spans)
    if len(tags) != words:
        raise UserError(f"there are {words} words and {len(tags)} labels; each word needs one")
    return tags


def _tagged(words: Words, logits: np.ndarray, labels: Sequence[str]) -> JsonObject:
    """Returns the words with their tags, and the entities that those spell."""
    tags = [None if np.isnan(row[0]) else labels[row.argmax()] for row in logits]
    answer: JsonObject = {"words": words.each(), "labels": tags}
    if not are_entity_tags(labels):
        return answer
    confidence = scipy.special.softmax(logits, axis=1).max(1)
    answer["entities"] = []
    for label, first, end in entities(tags):
        start, stop = words.spans[first][0], words.spans[end - 1][1]
        span = {"text": words.text[start:stop], "start": start, "end": stop}
        probability = float(np.nanmean(confidence[first:end]))
        answer["entities"].append({"label": label, **span, "probability": probability})
    return answer


def _entity_metrics(guess: np.ndarray, truth: np.ndarray, sentences: np.ndarray) -> JsonObject:
    """Returns precision, recall and F1 of entities. One is right if its kind and both ends are."""
    breaks = np.flatnonzero(np.diff(sentences)) + 1
    guessed, true = (
        {span[1:]: span[0] for span in entities(np.insert(x, breaks, "O").tolist())}
        for x in (guess, truth)
    )
    kinds = sorted({*guessed.values(), *true.values()})
    numbers = {kind: number for number, kind in enumerate(kinds)}
    spans = list(guessed | true)
    both = [np.array([numbers.get(x.get(span, ""), -1) for span in spans]) for x in (guessed, true)]
    found = precision_and_recall(both[0], both[1], dict(enumerate(kinds)))
    totals = {f"entity_{x}": found[f"micro_{x}"] for x in ("precision", "recall", "f1")}
    return totals | {"by_entity": found["by_class"]}
