"""Evaluates a loaded model: its task's metrics on records, or its perplexity on running text."""

import functools
import math
from collections.abc import Iterable
from typing import Unpack

import numpy as np
from tqdm import tqdm

from sunformer.batch import Batch
from sunformer.data.batches import Split, Windows
from sunformer.data.cache import report, tokenize_text
from sunformer.data.images import ImageSplit, decode
from sunformer.data.packing import gather_targets, pack
from sunformer.data.preprocessors import Preprocessor
from sunformer.data.readers import Notes
from sunformer.data.records import read_records
from sunformer.data.running_text import read_corpus
from sunformer.data.sources import Source
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject
from sunformer.inference.generation import Search
from sunformer.inference.model import Model
from sunformer.inference.prediction import TOKENS_AT_ONCE, predictions
from sunformer.inference.text_metrics import translation_scores
from sunformer.tasks.evaluation import collect_scores
from sunformer.tasks.labelled import LabelTask

_EXAMPLES_AT_ONCE = 16  # which decides how long the packed rows are


def evaluate(
    model: Model,
    source: Source,
    window: int | None = None,
    stride: int | None = None,
    **search: Unpack[Search],
) -> JsonObject:
    """Returns a source's metrics. `window` and `stride` are for a decoder on running text."""
    for name, size in {"window": window, "stride": stride}.items():
        if size is not None and (not isinstance(size, int) or size < 1):
            raise UserError(f"{name} must be a positive integer, got {size!r}")
    task = model.task
    if task.reads_running_text and source.is_stream:
        return _perplexity(model, source, window or model.seq_len, stride)
    if window or stride:
        raise UserError(
            f"{argument('window')} and {argument('stride')} are for a decoder on plain text"
        )
    if isinstance(model.tokenizer, Preprocessor):
        return _image_metrics(model, model.tokenizer, source)

    a = model.architecture
    data = task.tokenize(source, model.encoder(source.config.template))
    everything = np.arange(len(data.entries))
    collator = task.collator(a, model.tokenizer)
    targets = task.targets(data.labels, a)
    split = pack(collator, data, everything, targets, _EXAMPLES_AT_ONCE, model.seq_len)
    rows = min(max(TOKENS_AT_ONCE // split.length, 1), split.row_count)
    metrics = _metrics(model, split, split.eval_batches(rows), math.ceil(split.row_count / rows))
    if a.labels or a.embeds:
        return {"examples": data.documents if a.per_token else len(everything)} | metrics
    return metrics | _generation_metrics(model, source, **search)


def _metrics(model: Model, split: Split, batches: Iterable[Batch], count: int) -> JsonObject:
    shown = tqdm(batches, "Evaluating", count, unit="batch", delay=2, leave=False)
    metrics = model.task.report(collect_scores(model.score, shown), split, model.architecture)
    if not math.isfinite(metrics["loss"]):
        raise UserError("the loss is not finite; in float16, use `sunformer calibrate`'s policy")
    return metrics


def _image_metrics(model: Model, preprocessor: Preprocessor, source: Source) -> JsonObject:
    task = model.task
    assert isinstance(task, LabelTask)
    data = decode(source, preprocessor, task.label)
    classes = gather_targets(task.targets(data.labels, model.architecture), data.entries["label"])
    count = len(classes)
    rows = min(max(TOKENS_AT_ONCE // (model.architecture.context or 1), 1), count)
    split = ImageSplit(preprocessor, data.pixels, np.arange(count), classes, rows)
    batches = split.eval_batches(rows)
    return {"examples": count} | _metrics(model, split, batches, math.ceil(count / rows))


def _generation_metrics(model: Model, source: Source, **search: Unpack[Search]) -> JsonObject:
    """Generates from each record that has a reference, and compares the two."""
    notes = Notes()
    records = [x for x in read_records(source, notes) if (model.task.reference(x) or "").strip()]
    if not records:
        return {}
    answers = predictions(model, records, source.config.template, notes, **search)
    outputs = [answer["output"].strip() for _, answer in answers]
    report(source, Notes({note: n for note, n in notes.items() if note.startswith("prompts")}))
    return translation_scores(outputs, [str(model.task.reference(x)).strip() for x in records])


def _perplexity(model: Model, source: Source, window: int, stride: int | None) -> JsonObject:
    """Slides a window over the text. Each predicts only the tokens that no earlier one had."""
    context = model.architecture.context
    stride = stride or window
    if not 2 <= window <= (context or window) or stride > window:
        raise UserError(
            f"{argument('window')}={window} must be from 2 to the model's context "
            f"({context or 'any'}), and {argument('stride')}={stride} at most the window"
        )
    tokenize = functools.partial(tokenize_text, tokenizer=model.tokenizer)
    tokens = read_corpus(source, tokenize, model.architecture.vocab_size).tokens
    if len(tokens) < 2:
        raise UserError(f"{source.name} has only 1 token, and a loss needs 2; use more text")
    starts = np.arange(0, max(len(tokens) - window, 0) + stride, stride)
    rows = max(min(TOKENS_AT_ONCE // window, len(starts)), 1)
    windows = Windows(tokens, rows, min(window, len(tokens)) - 1)

    def batch(first: int) -> Batch:
        window_batch = windows.at(starts[first : first + rows], share=range(rows))
        overlapping = slice(0 if first else 1, None)  # all rows but the text's first
        window_batch.weights[overlapping, : max(window - stride - 1, 0)] = 0
        return window_batch

    firsts = range(0, len(starts), rows)
    metrics = _metrics(model, windows, map(batch, firsts), len(firsts))
    return metrics | {"text_tokens": len(tokens), "window": window, "stride": stride}
