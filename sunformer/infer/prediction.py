"""A classifier's probabilities, or a generator's text, for each record."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypedDict, Unpack

import numpy as np
from tqdm import tqdm

from sunformer.data.cache import INDEX, Tokenized
from sunformer.data.encoding import in_groups
from sunformer.data.packing import pack
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.errors import UserError
from sunformer.infer.decoding import bucket
from sunformer.infer.generation import encode_prompt, generate
from sunformer.infer.model import Model, framing_of

TOKENS_AT_ONCE = 1024


class Search(TypedDict, total=False):
    """The arguments of `generate` that choose its text."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    beams: int
    seed: int
    stop: Sequence[str | int]


def probabilities(model: Model, examples: Sequence[np.ndarray]) -> np.ndarray:
    """(examples, labels). They are packed into rows, so no work goes into padding them."""
    index, tokens = np.zeros(len(examples), INDEX), np.concatenate(examples)
    index["length"] = list(map(len, examples))
    index["label"] = numbers = np.arange(len(examples))
    length = bucket(int(index["length"].max()), 128)
    data = Tokenized(tokens, tokens[:0], index, [])
    framing = framing_of(model.architecture, model.tokenizer)
    packed = pack(framing, data, numbers, numbers, 1, length, full_rows=True)

    found = np.zeros((len(examples), len(model.architecture.labels)))
    for batch in packed.sweep(min(max(TOKENS_AT_ONCE // length, 1), packed.row_count)):
        logits = np.asarray(model.logits(batch.inputs, None, batch.packing))
        real = batch.weights > 0
        found[batch.targets[real]] = logits[real]  # each example's "label" is its number
    if not np.isfinite(found).all():
        raise UserError("the logits are not finite; in float16, use `sunformer calibrate`'s policy")
    found = np.exp(found - found.max(1, keepdims=True))
    return found / found.sum(1, keepdims=True)


def predictions(
    model: Model, records: Iterable[Record], template: str, notes: Notes, **search: Unpack[Search]
) -> Iterator[tuple[Record, np.ndarray | str]]:
    """Each record with its probabilities, or with the text that `generate(**search)` gives."""
    encoder, classifies = model.encoder(template), model.task == "classification"

    def prompt(record: Record) -> np.ndarray:
        if model.task == "seq2seq":
            return encoder.whole(record, notes)
        text = record.text
        if isinstance(text, str):
            text = record.filled(template, with_label=True)
        elif text and text[-1]["role"] == "assistant":
            text = text[:-1]
        try:
            tokens = encode_prompt(model, text)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None
        if (context := model.architecture.context) and len(tokens) > context:
            notes[f"prompts were past the context, and lost all but their last {kept} tokens"] += 1
            return tokens[-kept:]
        return tokens

    kept, done = -(-(model.architecture.context or 0) // 2), 0
    with tqdm(desc="Predicting", unit=" rows", delay=2, leave=False) as bar:
        for group in in_groups(records, 4096 if classifies else 64):
            found: Iterable[np.ndarray | str]
            if classifies:
                found = probabilities(model, [encoder.whole(record, notes) for record in group])
            else:
                found = generate(model, list(map(prompt, group)), first_row=done, **search)
            done += len(group)
            bar.update(len(group))
            yield from zip(group, found, strict=True)
