"""From a head's logits for one record to the fields that `predict` writes."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from sunformer.data.records import Record
from sunformer.data.words import are_entity_tags, entities, words_of
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture


def answer(a: Architecture, record: Record, logits: np.ndarray) -> JsonObject:
    """`logits` is (places, labels)."""
    if a.task == "token_classification":
        return _by_word(a.labels, record, logits)
    if a.task in ("regression", "ranking"):
        return {"score": logits.item()}
    if a.task == "multi_label":
        each = dict(zip(a.labels, special.expit(logits[0]).tolist(), strict=True))
        return {"labels": [label for label, x in each.items() if x > 0.5], "probabilities": each}
    each = dict(zip(a.labels, special.softmax(logits[0]).tolist(), strict=True))
    return {"label": a.labels[logits.argmax()], "probabilities": each}


def _by_word(labels: Sequence[str], record: Record, logits: np.ndarray) -> JsonObject:
    words, sure = words_of(record), special.softmax(logits, axis=1).max(1)
    tags = [None if np.isnan(row[0]) else labels[row.argmax()] for row in logits]
    found: JsonObject = {"words": words.each(), "labels": tags}
    if not are_entity_tags(labels):
        return found

    def entity(label: str, first: int, end: int) -> JsonObject:
        start, stop = words.spans[first][0], words.spans[end - 1][1]
        place = {"text": words.text[start:stop], "start": start, "end": stop}
        return {"label": label} | place | {"probability": float(np.nanmean(sure[first:end]))}

    return found | {"entities": [entity(*span) for span in entities(tags)]}
