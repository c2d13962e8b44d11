"""usage: sunformer data PATH [--tokenizer=byte]

Shows the first records that are read from PATH, and gives the number of documents and of tokens,
and the sha256 of the token stream. The tokenizer is byte, char, a hub name or a folder.
"""

import hashlib
import itertools
import logging
from collections.abc import Sequence

import numpy as np

from sunformer.cli.shared import DATA_HELP, Flags
from sunformer.data.cache import tokenize
from sunformer.data.encoding import Encoder
from sunformer.data.labels import warn_of_doubtful
from sunformer.data.readers import Notes
from sunformer.data.records import all_text, read_records
from sunformer.data.sources import open_source
from sunformer.data.tokenizers import named_tokenizer
from sunformer.errors import UserError
from sunformer.infer.model import Usage
from sunformer.jobs.inputs import data_config
from sunformer.store.workdir import to_json_text

log = logging.getLogger("sunformer")


def describe() -> str:
    return f"{__doc__}\n{DATA_HELP}"


def run(arguments: Sequence[str]) -> None:
    flags = Flags().with_data().text("tokenizer", default="byte")
    if len(paths := flags.values(["sunformer", *arguments])[1:]) != 1:
        raise UserError("data needs one PATH: a file, a folder, or a glob in quotes")
    source = open_source(data_config(paths[0], Usage(), **flags.reading()), "PATH")
    first = [] if source.is_plain else list(itertools.islice(read_records(source, Notes()), 3))
    for record in first:
        where, text = record.where, record.text
        text = record.filled(source.config.template) if isinstance(text, str) else text
        shown = zip(("text", "target", "label"), (text, record.target, record.label), strict=True)
        log.info("%s: %s", where, ", ".join(f"{k}={x!r:.200}" for k, x in shown if x is not None))
    if source.is_plain:
        log.info("Plain text: %r", next(source.text())[:200])

    texts, labelled = (
        all_text([source], source.is_plain),
        bool(first) and first[0].label is not None,
    )
    tokenizer = named_tokenizer(flags.values.tokenizer, texts, marked=not source.is_plain)
    task = "classification" if labelled and not first[0].target else "next_token"
    data = tokenize(source, Encoder(task, tokenizer, 2**31, source.config.template))  # type: ignore[arg-type]
    data.feed(digest := hashlib.sha256(), "tokens")
    found = {"documents": data.documents, "tokens": len(data.tokens), "sha256": digest.hexdigest()}
    if task == "classification":
        counts = np.bincount(data.entries["label"]).tolist()
        warn_of_doubtful(data.labels)
        found["labels"] = dict(sorted(zip(data.labels, counts, strict=True)))
    print(to_json_text(found))
