"""A head's logits, or a generator's text, for each record."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from sunformer.data.cache import Tokenized, index_of
from sunformer.data.encoding import Encoder, Example
from sunformer.data.images import batch_of, read_image
from sunformer.data.packing import framing_of, pack
from sunformer.data.preprocessors import Preprocessor
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.streams import in_groups
from sunformer.data.words import words_of
from sunformer.errors import UserError
from sunformer.inference.decoding import NOT_FINITE, bucket
from sunformer.inference.generation import Search, encode_prompt, generate
from sunformer.inference.model import Model
from sunformer.training.objectives import is_read

TOKENS_AT_ONCE = 1024


def _whole_batches(count: int, length: int) -> tuple[int, int]:
    """A batch's rows, and how many of all the rows fill batches. The rest go one by one."""
    rows = max(TOKENS_AT_ONCE // length, 1)
    return rows, count // rows * rows


def _joined(logits: Iterable[ArrayLike]) -> np.ndarray:
    if not np.isfinite(joined := np.concatenate(list(logits), dtype=float)).all():
        raise UserError(NOT_FINITE)
    return joined


def logits_of(model: Model, examples: Sequence[Example]) -> list[np.ndarray]:
    """(places, labels) for each. They are packed into rows, so no work goes into padding them."""
    if not examples:
        return []
    index = index_of([(example, 0, 0) for example in examples], {})
    tokens, scored = (np.concatenate([x[n] for x in examples]) for n in range(2))
    length, numbers = bucket(int(index["length"].max()), 128), np.arange(len(examples))
    data, framing = (
        Tokenized(tokens, scored, index, []),
        framing_of(model.architecture, model.tokenizer),
    )
    packed = pack(framing, data, numbers, None, 1, length, full_rows=True)

    rows, whole = _whole_batches(packed.row_count, length)
    batches = chain(
        islice(packed.eval_batches(rows), whole // rows), packed.eval_batches(1, first=whole)
    )
    logits = _joined(
        np.asarray(model.logits(x.inputs, None, x.packing))[is_read(x)] for x in batches
    )
    each = np.split(logits, packed.label_bounds[1:-1])
    return [each[place] for place in np.argsort(packed.members)]


def _by_word(
    model: Model, encoder: Encoder, records: list[Record], notes: Notes
) -> list[np.ndarray]:
    """(words, labels) for each record, with NaN for a word that has no token."""
    parts = [encoder.by_word(record, notes) for record in records]
    logits = iter(logits_of(model, [example for own in parts for example, _ in own]))
    shapes = ((len(words_of(record).spans), len(model.architecture.labels)) for record in records)
    found = [np.full(shape, np.nan) for shape in shapes]
    for own, rows in zip(parts, found, strict=True):
        for _, words in own:
            rows[words] = next(logits)
    return found


def _of_pictures(model: Model, preprocessor: Preprocessor, records: list[Record]) -> np.ndarray:
    def logits(group: list[Record]) -> ArrayLike:
        pixels = np.stack([read_image(preprocessor, record) for record in group])
        tokens, packing = batch_of(preprocessor, pixels)
        return model.logits(tokens, None, packing)

    rows, whole = _whole_batches(len(records), model.architecture.context or 1)
    groups = chain(in_groups(records[:whole], rows), in_groups(records[whole:], 1))
    return _joined(map(logits, groups))


def predictions(
    model: Model, records: Iterable[Record], template: str, notes: Notes, **search: Unpack[Search]
) -> Iterator[tuple[Record, np.ndarray | str]]:
    """Each record with its logits (places, labels), or with the text of `generate(**search)`."""
    encoder, classifies = model.encoder(template), bool(model.architecture.labels)

    def prompt(record: Record) -> np.ndarray:
        if model.task == "seq2seq":
            return encoder.whole(record, notes).tokens
        encoder.refuse_other_inputs(record)
        text = record.text
        if isinstance(text, str):
            text = record.filled(template, with_label=True)
        elif text and text[-1]["role"] == "assistant":
            text = text[:-1]
        try:
            tokens = encode_prompt(model, text, record.tools)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None
        if (context := model.architecture.context) and len(tokens) > context:
            notes[f"prompts were past the context, and lost all but their last {kept} tokens"] += 1
            return tokens[-kept:]
        return tokens

    kept, done = -(-(model.architecture.context or 0) // 2), 0
    with tqdm(desc="Predicting", unit=" rows", delay=2, leave=False) as bar:
        for group in in_groups(records, 4096 if classifies else 256):
            found: Iterable[np.ndarray | str]
            if isinstance(model.tokenizer, Preprocessor):
                found = _of_pictures(model, model.tokenizer, group)
            elif model.task == "token_classification":
                found = _by_word(model, encoder, group, notes)
            elif classifies:
                found = logits_of(model, [encoder.whole(record, notes) for record in group])
            else:
                found = generate(model, list(map(prompt, group)), first_row=done, **search)
            done += len(group)
            bar.update(len(group))
            yield from zip(group, found, strict=True)
