"""Perplexity on running text, and each task's own metrics on records."""

import collections
import json
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np
from tqdm import tqdm

from sunformer.batch import Batch
from sunformer.data.batches import Windows
from sunformer.data.cache import report, tokenize
from sunformer.data.packing import framing_of, pack
from sunformer.data.readers import Notes
from sunformer.data.records import Record, read_records
from sunformer.data.sources import Source
from sunformer.data.targets import are_shares, in_order, label_of, tags_of, targets_of
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject
from sunformer.inference.generation import Search
from sunformer.inference.model import Model
from sunformer.inference.prediction import TOKENS_AT_ONCE, predictions
from sunformer.models.architecture import Task
from sunformer.training.metrics import label_scores

_UNSPACED = ("HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def evaluate(
    model: Model,
    source: Source,
    window: int | None = None,
    stride: int | None = None,
    **search: Unpack[Search],
) -> JsonObject:
    """`window` and `stride` are for a decoder on running text, and `search` is for `generate`."""
    for name, size in {"window": window, "stride": stride}.items():
        if size is not None and (not isinstance(size, int) or size < 1):
            raise UserError(f"{name} must be a positive integer, got {size!r}")
    if model.task == "next_token" and source.is_plain:
        return _perplexity(model, source, window or model.seq_len, stride)
    if window or stride:
        raise UserError(
            f"{argument('window')} and {argument('stride')} are for a decoder on plain text"
        )
    notes, template = Notes(), source.config.template
    if model.architecture.labels:
        scores = _with_labels(model, source, notes)
        report(source, notes)
        return scores

    data = tokenize(source, model.encoder(template))
    framing = framing_of(model.architecture, model.tokenizer)
    everything = np.arange(len(data.entries))
    packed = pack(framing, data, everything, None, 16, model.seq_len)
    rows = min(max(TOKENS_AT_ONCE // packed.length, 1), packed.row_count)
    scores = _mean_loss(model, packed.eval_batches(rows), -(-packed.row_count // rows))

    def reference(record: Record) -> str:
        return (record.target or (record.label if model.task == "seq2seq" else "") or "").strip()

    if model.task == "masked_token" or not (
        pairs := list(filter(reference, read_records(source, notes)))
    ):
        return scores
    outputs = [str(x).strip() for _, x in predictions(model, pairs, template, notes, **search)]
    report(source, Notes({note: n for note, n in notes.items() if note.startswith("prompts")}))
    return scores | translation_scores(outputs, list(map(reference, pairs)))


def _mean_loss(model: Model, batches: Iterable[Batch], count: int) -> JsonObject:
    total, tokens = 0.0, 0
    for batch in tqdm(batches, "Evaluating", count, unit="batch", delay=2, leave=False):
        total += float(model.loss(*batch[:3], None, batch.packing))
        tokens += int(batch.weights.sum())
    if not math.isfinite(loss := total / tokens):
        raise UserError("the loss is not finite; in float16, use `sunformer calibrate`'s policy")
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": tokens}


def _perplexity(model: Model, source: Source, window: int, stride: int | None) -> JsonObject:
    """Each window predicts its tokens that no earlier one had, except for its very first."""
    context, stride = model.architecture.context, stride or window
    if not 2 <= window <= (context or window) or stride > window:
        raise UserError(
            f"{argument('window')}={window} must be from 2 to the model's context "
            f"({context or 'any'}), and {argument('stride')}={stride} at most the window"
        )
    if len(tokens := tokenize(source, model.encoder()).tokens) < 2:
        raise UserError(f"{source.name} has only 1 token, and a loss needs 2; use more text")
    starts = np.arange(0, max(len(tokens) - window, 0) + stride, stride)
    windows = Windows(
        tokens, max(min(TOKENS_AT_ONCE // window, len(starts)), 1), min(window, len(tokens)) - 1
    )

    def batch(first: int) -> Batch:
        found = windows.at(starts[first : first + windows.rows], share=range(windows.rows))
        found.weights[first == 0 :, : max(window - stride - 1, 0)] = 0
        return found

    firsts = range(0, len(starts), windows.rows)
    scores = _mean_loss(model, map(batch, firsts), len(firsts))
    return scores | {"text_tokens": len(tokens), "window": window, "stride": stride}


def _with_labels(model: Model, source: Source, notes: Notes) -> JsonObject:
    task, labels, records = model.task, model.architecture.labels, list(read_records(source, notes))
    if not records:
        raise UserError(f"{source.name} is empty: it has no records")
    names, numbers = np.unique([_label(record, task) for record in records], return_inverse=True)
    targets = targets_of(task, names.tolist(), labels)
    each = [np.asarray(x) for _, x in predictions(model, records, source.config.template, notes)]
    logits, groups = np.concatenate(each), np.repeat(np.arange(len(each)), list(map(len, each)))
    truth = in_order(targets, numbers)
    if task == "ranking":
        groups = np.unique([str(record.text) for record in records], return_inverse=True)[1]
        task = "ranking" if are_shares(truth) else "regression"  # its config.json cannot tell

    if not (read := ~np.isnan(logits[:, 0])).any():
        raise UserError(f"{source.name} has no word that the tokenizer keeps")
    scores = {"examples": len(records)} | label_scores(
        task, logits[read], truth[read], labels, groups[read]
    )
    return scores | (confusions(logits, truth, labels) if task == "classification" else {})


def _label(record: Record, task: Task) -> str:
    try:
        by_word = task == "token_classification"
        return json.dumps(tags_of(record)) if by_word else label_of(record, task)
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def confusions(logits: np.ndarray, truth: np.ndarray, labels: Sequence[str]) -> JsonObject:
    counts = np.zeros((len(labels),) * 2, int)
    np.add.at(counts, (truth, logits.argmax(1)), 1)
    return {
        "majority_baseline": float(counts.sum(1).max() / len(truth)),
        "confusions": {  # by the true label, and then the predicted one
            label: dict(zip(labels, row.tolist(), strict=True))
            for label, row in zip(labels, counts, strict=True)
        },
    }


def translation_scores(outputs: list[str], references: list[str]) -> JsonObject:
    import sacrebleu

    bleu, chrf = sacrebleu.BLEU(tokenize=_bleu_tokenizer(references)), sacrebleu.CHRF()
    return {
        "examples": len(outputs),
        "bleu": bleu.corpus_score(outputs, [references]).score,
        "bleu_signature": str(bleu.get_signature()),
        "chrf": chrf.corpus_score(outputs, [references]).score,
        "chrf_signature": str(chrf.get_signature()),
        "exact_match": sum(map(str.__eq__, outputs, references)) / len(outputs),
    }


def _bleu_tokenizer(references: list[str]) -> str:
    """sacrebleu's usual one splits at spaces, which some scripts do not put between words.

    Japanese goes by the character, since MeCab would make the score depend on what is installed.
    """
    scripts = collections.Counter[str]()
    for letter, count in collections.Counter(filter(str.isalpha, "".join(references))).items():
        scripts[unicodedata.name(letter, "").removeprefix("HALFWIDTH ").partition(" ")[0]] += count
    han, others = scripts["CJK"], sum(scripts[name] for name in _UNSPACED)
    if han + others <= scripts.total() / 10:
        return "13a"
    return "char" if others > han / 20 else "zh"
