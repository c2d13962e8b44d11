"""usage: sunformer data PATH [--tokenizer=byte] [--task=TASK] [--exact_labels]

Shows the first records that are read from PATH, and the first as a model sees it, with ⟦ ⟧ around
the tokens that carry the loss. It gives the number of documents and of tokens, and the sha256 of
the token stream, or the number of pictures. The tokenizer is byte, char, a hub name or a folder.
The task follows from the columns, unless it is named as for `train`.

<data>
"""

import collections
import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Sequence
from typing import get_args

import numpy as np

from sunformer.checkpoints.model_source import Usage
from sunformer.checkpoints.tokenizers import named_tokenizer
from sunformer.checkpoints.workdir import to_json_text
from sunformer.cli.shared import Flags
from sunformer.config.fields import DataConfig
from sunformer.data.cache import Tokenized, tokenize
from sunformer.data.encoding import Encoder, runs
from sunformer.data.readers import Notes
from sunformer.data.records import all_text, read_records
from sunformer.data.sources import Source, has_images, open_images, open_source
from sunformer.data.splits import open_splits, require_class_folders
from sunformer.data.targets import ONE_OUTPUT
from sunformer.data.tokenizers import Tokenizer
from sunformer.data.unread import survey
from sunformer.errors import UserError
from sunformer.files import JsonObject, harmless
from sunformer.jobs.heads import class_counts, merged_classes
from sunformer.jobs.inputs import data_config
from sunformer.jobs.tasks import found_label_column, task_for
from sunformer.models.architecture import LabelTask, Task

log = logging.getLogger("sunformer")

_MOST_SHOWN = 1024  # tokens


def run(arguments: Sequence[str]) -> None:
    flags = (
        Flags().with_data().text("tokenizer", default="byte").choice("task", None, get_args(Task))
    ).switch("exact_labels")
    if len(paths := flags.values(["sunformer", *arguments])[1:]) != 1:
        raise UserError("data needs one PATH: a file, a folder, or a glob in quotes")
    config = data_config(paths[0], Usage(), **flags.reading())
    config.exact_labels = flags.values.exact_labels
    if has_images(config, "PATH"):
        found = _of_pictures(config)
    else:
        found = _of_texts(config, flags.values.task, flags.values.tokenizer)
    print(to_json_text(found))


def _of_pictures(config: DataConfig) -> JsonObject:
    source, *_ = open_splits(config, open_images, "PATH")
    require_class_folders(source)
    counts = collections.Counter(x.label for x in read_records(source, Notes()) if x.label)
    return {"pictures": len(source.files), "labels": _classes("classification", counts, config)}


def _of_texts(config: DataConfig, asked: Task | None, tokenizer_name: str) -> JsonObject:
    source, *_ = open_splits(config, open_source, "PATH")
    task, source = task_for(asked or "auto", _own_task(asked, source), None, source)
    source = dataclasses.replace(source, names_classes=task not in ONE_OUTPUT)
    first = [] if source.is_plain else list(itertools.islice(read_records(source, Notes()), 3))
    for record in first:
        where, text = record.where, record.text
        text = record.filled(source.config.template) if isinstance(text, str) else text
        cells = text, record.pair, record.target, record.labels or record.label
        shown = zip(("text", "pair", "target", "label"), cells, strict=True)
        log.info("%s: %s", where, ", ".join(f"{k}={x!r:.200}" for k, x in shown if x is not None))
    if source.is_plain:
        log.info("Plain text: %r", next(source.text())[:200])

    texts = all_text([source], source.is_plain)
    is_stream = source.is_plain and task == "next_token"
    tokenizer = named_tokenizer(tokenizer_name, texts, marked=not is_stream)
    data = tokenize(source, Encoder(task, tokenizer, 2**31, source.config.template))
    if len(data.entries):
        log.info("As a model sees it:\n%s", harmless(_first_example(data, task, tokenizer)))
    data.feed(digest := hashlib.sha256(), "tokens")
    found: JsonObject = {
        "documents": data.documents,
        "tokens": len(data.tokens),
        "sha256": digest.hexdigest(),
    }
    if task in get_args(LabelTask) and task not in ONE_OUTPUT:
        found["labels"] = _classes(task, class_counts(task, data), config)
    return found


def _own_task(asked: Task | None, source: Source) -> Task:
    """With no model named, data with labels is read as for an encoder, and all else a decoder."""
    if asked and asked not in get_args(LabelTask):
        return asked
    columns = survey(source)
    if not columns or columns.chosen.target or columns.has_chats:
        return "next_token"
    is_labelled = columns.chosen.label or found_label_column(source, columns)
    return "masked_token" if is_labelled else "next_token"


def _classes(task: Task, counts: collections.Counter[str], config: DataConfig) -> dict[str, int]:
    if not config.exact_labels:
        counts = merged_classes(task, counts, "--exact_labels")
    return dict(sorted(counts.items()))


def _first_example(data: Tokenized, task: Task, tokenizer: Tokenizer) -> str:
    length, label = data.entries[0]["length"], data.labels[data.entries[0]["label"]]
    size = min(length, _MOST_SHOWN)
    tokens, scored, rest = (
        data.tokens[:size].tolist(),
        data.scored[:size],
        " ..." * int(size < length),
    )
    if task == "token_classification":
        tags = zip(np.flatnonzero(scored).tolist(), json.loads(label), strict=False)
        return _marked(tokenizer, tokens, [(n, n + 1, f"|{tag}") for n, tag in tags]) + rest
    if task in get_args(LabelTask):
        return f"{tokenizer.spelled(tokens)}{rest} ⟦{label}⟧"
    first = int(task == "next_token")  # nothing comes before that token, to predict it
    spans = [(start + first, end + first, "") for start, end in runs(scored[first:])]
    return _marked(tokenizer, tokens, spans) + rest


def _marked(tokenizer: Tokenizer, tokens: list[int], spans: list[tuple[int, int, str]]) -> str:
    """Each span is of tokens, and has a remark. Tokens spell otherwise when they are cut apart."""
    text = tokenizer.spelled(tokens)
    for first, last, remark in reversed(spans):
        start, end = (len(tokenizer.spelled(tokens[:count])) for count in (first, last))
        text = f"{text[:start]}⟦{text[start:end]}{remark}⟧{text[end:]}"
    return text
