"""usage: sunformer data PATH [--tokenizer=byte] [--task=TASK]

Shows the first records that are read from PATH, and the first as a model sees it, with ⟦ ⟧ around
the tokens that carry the loss. It gives the number of documents and of tokens, and the sha256 of
the token stream. The tokenizer is byte, char, a hub name or a folder. The task follows from the
columns, unless it is named as for `train`.

<data>
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Sequence
from typing import get_args

import numpy as np

from sunformer.cli.shared import Flags
from sunformer.data.cache import Tokenized, tokenize
from sunformer.data.encoding import Encoder, runs
from sunformer.data.labels import warn_of_doubtful
from sunformer.data.readers import Notes
from sunformer.data.records import Record, all_text, read_records
from sunformer.data.sources import open_source
from sunformer.data.targets import ONE_OUTPUT
from sunformer.data.tokenizers import Tokenizer, named_tokenizer
from sunformer.errors import UserError
from sunformer.files import harmless
from sunformer.infer.stored import Usage
from sunformer.jobs.inputs import data_config
from sunformer.jobs.tasks import class_counts, label_task
from sunformer.models.architecture import LabelTask, Task
from sunformer.store.workdir import to_json_text

log = logging.getLogger("sunformer")

_MOST_SHOWN = 1024  # tokens


def run(arguments: Sequence[str]) -> None:
    flags = (
        Flags().with_data().text("tokenizer", default="byte").choice("task", None, get_args(Task))
    )
    if len(paths := flags.values(["sunformer", *arguments])[1:]) != 1:
        raise UserError("data needs one PATH: a file, a folder, or a glob in quotes")
    source = open_source(data_config(paths[0], Usage(), **flags.reading()), "PATH")
    first = [] if source.is_plain else list(itertools.islice(read_records(source, Notes()), 3))
    for record in first:
        where, text = record.where, record.text
        text = record.filled(source.config.template) if isinstance(text, str) else text
        cells = text, record.pair, record.target, record.labels or record.label
        shown = zip(("text", "pair", "target", "label"), cells, strict=True)
        log.info("%s: %s", where, ", ".join(f"{k}={x!r:.200}" for k, x in shown if x is not None))
    if source.is_plain:
        log.info("Plain text: %r", next(source.text())[:200])

    texts, task = all_text([source], source.is_plain), flags.values.task or _task(first)
    is_stream = source.is_plain and task == "next_token"
    tokenizer = named_tokenizer(flags.values.tokenizer, texts, marked=not is_stream)
    data = tokenize(source, Encoder(task, tokenizer, 2**31, source.config.template))
    if len(data.entries):
        log.info("As a model sees it:\n%s", harmless(_first_example(data, task, tokenizer)))
    data.feed(digest := hashlib.sha256(), "tokens")
    found = {"documents": data.documents, "tokens": len(data.tokens), "sha256": digest.hexdigest()}
    if task in get_args(LabelTask) and task not in ONE_OUTPUT:
        warn_of_doubtful(counts := class_counts(task, data))
        found["labels"] = dict(sorted(counts.items()))
    print(to_json_text(found))


def _task(first: list[Record]) -> Task:
    is_labelled = first and first[0].label is not None and not first[0].target
    return label_task(first[0]) if is_labelled else "next_token"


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
