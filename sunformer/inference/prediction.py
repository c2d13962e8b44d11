"""Answers each record, from a head's logits or by generating text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from sunformer.data.cache import Tokenized, index_of
from sunformer.data.encoding import Encoder, Example
from sunformer.data.images import image_inputs, read_image
from sunformer.data.packing import pack
from sunformer.data.preprocessors import Preprocessor
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.streams import batched
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.inference.decoding import NOT_FINITE, bucket
from sunformer.inference.generation import Search, encode_prompt, generate
from sunformer.inference.model import Model
from sunformer.tasks.labelled import LabelTask

TOKENS_AT_ONCE = 1024


def predictions(
    model: Model, records: Iterable[Record], template: str, notes: Notes, **search: Unpack[Search]
) -> Iterator[tuple[Record, JsonObject]]:
    """Yields each record with its task's answer, or with the `output` of `generate(**search)`."""
    encoder = model.encoder(template)
    task = model.task
    done = 0
    with tqdm(desc="Predicting", unit=" rows", delay=2, leave=False) as bar:
        for group in batched(records, 4096 if isinstance(task, LabelTask) else 256):
            if not isinstance(task, LabelTask):
                prompts = [_prompt(model, record, encoder, notes) for record in group]
                texts = generate(model, prompts, first_row=done, **search)
                answers = [{"output": text} for text in texts]
            elif isinstance(model.tokenizer, Preprocessor):
                logits = _image_logits(model, model.tokenizer, group)
                answers = [task.answer(x[0], model.architecture.labels) for x in logits]
            else:
                plans = [task.prediction(x, model.architecture, encoder, notes) for x in group]
                each = iter(_text_logits(model, [x for plan in plans for x in plan.examples]))
                answers = [plan.answer(list(islice(each, len(plan.examples)))) for plan in plans]
            done += len(group)
            bar.update(len(group))
            yield from zip(group, answers, strict=True)


def _prompt(model: Model, record: Record, encoder: Encoder, notes: Notes) -> np.ndarray:
    """Tokenizes what the model is to answer. A chat loses a last turn of the assistant's."""
    model.task.check_record(record, encoder)
    if model.architecture.encoder_layers:
        return encoder.whole(record, notes).tokens
    text = record.text
    if isinstance(text, str):
        text = record.filled(encoder.template, with_label=True)
    elif text and text[-1]["role"] == "assistant":
        text = text[:-1]
    try:
        tokens = encode_prompt(model, text, record.tools)
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None
    context = model.architecture.context
    if not context or len(tokens) <= context:
        return tokens
    half = -(-context // 2)
    notes[f"prompts were past the context, and lost all but their last {half} tokens"] += 1
    return tokens[-half:]


def _text_logits(model: Model, examples: Sequence[Example]) -> list[np.ndarray]:
    """Returns each example's logits (P, labels). They are packed, so none needs padding."""
    if not examples:
        return []
    index = index_of([(example, 0, 0) for example in examples], {})
    tokens = np.concatenate([x.tokens for x in examples])
    scored = np.concatenate([x.scored for x in examples])
    length = bucket(int(index["length"].max()), 128)
    collator = model.task.collator(model.architecture, model.tokenizer)
    data = Tokenized(tokens, scored, index, [])
    packed = pack(collator, data, np.arange(len(examples)), None, 1, length, full_rows=True)

    rows, whole = _whole_batches(packed.row_count, length)
    batches = chain(
        islice(packed.eval_batches(rows), whole // rows), packed.eval_batches(1, first=whole)
    )
    logits = _concatenate_finite(
        np.asarray(model.logits(x.inputs, x.packing))[x.is_predicted()] for x in batches
    )
    each = np.split(logits, packed.label_bounds[1:-1])
    return [each[number] for number in np.argsort(packed.members)]


def _image_logits(model: Model, preprocessor: Preprocessor, records: list[Record]) -> np.ndarray:
    def logits(group: list[Record]) -> ArrayLike:
        pixels = np.stack([read_image(preprocessor, record) for record in group])
        return model.logits(*image_inputs(preprocessor, pixels))

    rows, whole = _whole_batches(len(records), model.architecture.context or 1)
    groups = chain(batched(records[:whole], rows), batched(records[whole:], 1))
    return _concatenate_finite(map(logits, groups))


def _whole_batches(count: int, length: int) -> tuple[int, int]:
    """Returns a batch's rows, and how many of all the rows fill batches. The rest go singly."""
    rows = max(TOKENS_AT_ONCE // length, 1)
    return rows, count // rows * rows


def _concatenate_finite(logits: Iterable[ArrayLike]) -> np.ndarray:
    joined = np.concatenate(list(logits), dtype=float)
    if not np.isfinite(joined).all():
        raise UserError(NOT_FINITE)
    return joined
