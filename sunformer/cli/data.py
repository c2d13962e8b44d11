"""usage: sunformer data PATH [--tokenizer=byte] [--task=TASK] [--exact_labels]

Shows the first records that are read from PATH, and the first as a model sees it, with ⟦ ⟧ around
the tokens that carry the loss. It gives the number of documents and of tokens, and the sha256 of
the token stream, or the number of pictures. Of shards of tokens it hashes only a sample. The
tokenizer is byte, char, bpe:SIZE, a hub name or a folder.
The task follows from the columns, unless it is named as for `train`.

<data>
"""

import collections
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Sequence

import numpy as np

from sunformer.checkpoints.model_source import Usage
from sunformer.checkpoints.tokenizers import named_tokenizer
from sunformer.checkpoints.workdir import to_json_text
from sunformer.cli.shared import Flags
from sunformer.config.fields import DataConfig
from sunformer.data.cache import Tokenized
from sunformer.data.encoding import Encoder, Example
from sunformer.data.readers import Notes
from sunformer.data.records import all_text, read_records
from sunformer.data.shards import open_shards
from sunformer.data.sources import Source, has_images, open_images, open_source
from sunformer.data.splits import open_splits, require_class_folders
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject, harmless
from sunformer.jobs.inputs import data_config
from sunformer.tasks.base import Task
from sunformer.tasks.choice import task_without_model
from sunformer.tasks.classes import merged_classes
from sunformer.tasks.classification import Classification

log = logging.getLogger("sunformer")

_MOST_SHOWN = 1024  # tokens


def run(arguments: Sequence[str]) -> None:
    flags = (
        Flags().with_data().text("tokenizer", default="byte").text("task", default="auto")
    ).switch("exact_labels")
    if len(paths := flags.values(["sunformer", *arguments])[1:]) != 1:
        raise UserError("data needs one PATH: a file, a folder, or a glob in quotes")
    config = data_config(paths[0], Usage(), **flags.reading())
    config.exact_labels = flags.values.exact_labels
    if has_images(config, "PATH"):
        found = _summarize_images(config)
    else:
        found = _summarize_texts(config, flags.values.task, flags.values.tokenizer)
    print(to_json_text(found))


def _summarize_images(config: DataConfig) -> JsonObject:
    source, *_ = open_splits(config, open_images, "PATH")
    require_class_folders(source)
    counts = collections.Counter(x.label for x in read_records(source, Notes()) if x.label)
    return {"pictures": len(source.files), "labels": _classes(Classification(), counts, config)}


def _summarize_shards(source: Source, tokenizer_name: str) -> JsonObject:
    """Counts the tokens. With a tokenizer from the hub, it checks and spells some of them too."""
    is_named = tokenizer_name not in ("byte", "char")
    tokenizer = named_tokenizer(tokenizer_name, [], marked=False) if is_named else None
    shards = open_shards(source.files, tokenizer.size if tokenizer else None)
    first = shards[np.arange(min(len(shards), 50))].tolist()
    log.info("Tokens: %r", tokenizer.spelled(first) if tokenizer else first)
    return {
        "shards": len(shards.files),
        "tokens": len(shards),
        "sample_sha256": shards.sample_digest,
    }


def _summarize_texts(config: DataConfig, task_name: str, tokenizer_name: str) -> JsonObject:
    source, *_ = open_splits(config, open_source, "PATH")
    if source.is_shards:
        return _summarize_shards(source, tokenizer_name)
    task, source = task_without_model(task_name, source)
    source = dataclasses.replace(source, names_classes=task.reads_class_names)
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
    is_stream = source.is_plain and task.reads_running_text
    tokenizer = named_tokenizer(tokenizer_name, texts, marked=not is_stream)
    data = task.tokenize(source, Encoder(tokenizer, 2**31, source.config.template))
    if len(data.entries):
        log.info("As a model sees it:\n%s", harmless(_first_example(data, task, tokenizer)))
    digest = hashlib.sha256()
    data.hash_into(digest, "tokens")
    found: JsonObject = {
        "documents": data.documents,
        "tokens": len(data.tokens),
        "sha256": digest.hexdigest(),
    }
    if isinstance(task, Classification):
        found["labels"] = _classes(task, task.class_counts(data), config)
    return found


def _classes(
    task: Classification, counts: collections.Counter[str], config: DataConfig
) -> dict[str, int]:
    if not config.exact_labels:
        counts = merged_classes(counts, "--exact_labels", task.checks_missing_labels)
    return dict(sorted(counts.items()))


def _first_example(data: Tokenized, task: Task, tokenizer: Tokenizer) -> str:
    entry = data.entries[0]
    size = min(entry["length"], _MOST_SHOWN)
    example = Example(data.tokens[:size], data.scored[:size], label=data.labels[entry["label"]])
    return task.describe(example, tokenizer) + (" ..." if size < entry["length"] else "")
