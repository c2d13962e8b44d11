"""`sunformer.embed`, which `sunformer embed` calls, and the files that it writes."""

import dataclasses
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast, overload

import numpy as np

from sunformer.checkpoints.model_source import Usage
from sunformer.config.fields import FileFormat
from sunformer.data import column_names as names
from sunformer.data.cache import report
from sunformer.data.in_memory import Records
from sunformer.data.pair_columns import header
from sunformer.data.readers import Notes, counted_lines
from sunformer.data.records import Record, read_records, refuse_fields
from sunformer.data.sources import Source
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject, PathName
from sunformer.inference.embedding import embeddings
from sunformer.inference.model import Model
from sunformer.jobs.inputs import Reading, loaded, open_for
from sunformer.jobs.outputs import inputs_of, out_file, writing
from sunformer.logs import log_shown
from sunformer.models.architecture import Architecture
from sunformer.precision.policy import Policy

_SUFFIXES = (".npy", ".jsonl", "")  # with none, as in /dev/stdout, it is JSON Lines


@overload
def embed(
    model: Model | PathName, data: PathName | Records, out: None = None, **arguments: Any
) -> np.ndarray: ...
@overload
def embed(
    model: Model | PathName, data: PathName | Records, out: PathName, **arguments: Any
) -> JsonObject: ...
@log_shown()  # type: ignore[misc]  # the overloads do not list the options
def embed(
    model: Model | PathName,
    data: PathName | Records,
    out: PathName | None = None,
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    policy: Policy | str | None = None,
    text_column: str | None = None,
    template: str | None = None,
    format: FileFormat | None = None,
) -> np.ndarray | JsonObject:
    """Returns a vector for each text: float32 (N, D), pooled and normalised as the model says.

    With `out` it writes them there, and returns `rows`, `dimensions` and `out`.

    Args:
      model: a hub name, a folder in that format, a run's workdir, or from `load_model`.
      data: a list of texts or dicts, a DataFrame, an Arrow table, or a file, a folder or a glob.
        An empty text or a blank line has its vector too.
      out: a .npy file, or a .jsonl file with each record's `row` and `embedding`.
      prompt_name: one of the model's prompts, such as "query" or "document".
      prompt: what to put before each text, in place of one of the model's.
      policy: as for `load_model`, unless the model is loaded already.
      text_column, template, format: how `data` is read.
    """
    model = loaded(model, policy).embedder
    prompt = _prompt(model.architecture, prompt_name, prompt)
    width, notes = model.architecture.width, Notes()
    if out is None and isinstance(data, list | tuple) and not data:
        return np.zeros((0, width), np.float32)
    reading = Reading(text_column=text_column, template=template, format=format)
    source = open_for(model.architecture, Usage(), data, reading)
    source = source.preferring(_text_column(source, model.source.usage), None, None)
    source = dataclasses.replace(source, keeps_empty_rows=True)
    path = None if out is None else _out_file(out, model, source, policy)

    count = sum(1 for _ in _records(source, notes))  # finds faults first
    if not count:
        raise UserError(f"{source.name} is empty: it has no records")
    texts = (x.filled(source.config.template) for x in _records(source, Notes()))
    groups = embeddings(model, texts, prompt, notes)
    if path is None:
        vectors = np.concatenate(list(groups))
        report(source, notes)
        return vectors
    if path.suffix.lower() == ".npy":
        _write_array(path, groups, (count, width))
    else:
        _write_lines(path, groups, source)
    report(source, notes)
    return {"rows": count, "dimensions": width, "out": str(path)}


def _prompt(a: Architecture, name: str | None, given: str | None) -> str:
    if given is not None and name is not None:
        raise UserError(f"give either {argument('prompt')} or {argument('prompt_name')}")
    if given is not None:
        return given
    prompts = dict(a.prompts) | dict(zip(("query", "document"), a.search_prompts, strict=True))
    if name is not None and name not in prompts:
        raise UserError(
            f"{argument('prompt_name')}={name!r} is not one of the model's: {', '.join(prompts)}"
        )
    return prompts.get(name or a.default_prompt or "", "")


def _text_column(source: Source, usage: Usage) -> str | None:
    """Finds the column of queries or of documents, if there is just one and no `text`."""
    columns = header(source)
    kinds = names.QUERIES, names.POSITIVES, names.DOCUMENTS, (usage.text_column, usage.pair_column)
    found = [name for name in columns if any(name in kind for kind in kinds)]
    return found[0] if len(found) == 1 and "text" not in columns else None


def _records(source: Source, notes: Notes) -> Iterator[Record]:
    """Yields the records. Blank lines are among them, so that vectors stay in step with lines."""
    if source.is_plain:
        refuse_fields(source)
        for path in source.files:
            for number, line in enumerate(counted_lines(path, notes), start=1):
                yield Record(f"{path}, line {number}", line, row=number)
        return
    for record in read_records(source, notes):
        if not isinstance(record.text, str):
            raise UserError(f"{record.where}: a chat has no embedding; give a text")
        yield record


def _out_file(out: PathName, model: Model, source: Source, policy: object) -> Path:
    path = out_file(out, inputs_of(model.source, source, policy))
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"{argument('out')}={path} must end in .npy or .jsonl")
    return path


def _write_array(path: Path, groups: Iterator[np.ndarray], shape: tuple[int, int]) -> None:
    with writing(path) as file:
        raw = cast(io.TextIOWrapper, file).buffer
        about = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(raw, about)
        for vectors in groups:
            raw.write(vectors.astype("<f4").tobytes())


def _write_lines(path: Path, groups: Iterator[np.ndarray], source: Source) -> None:
    vectors = itertools.chain.from_iterable(groups)
    with writing(path) as file:
        for record, vector in zip(_records(source, Notes()), vectors, strict=True):
            origin = {"row": record.row} | ({"file": record.file} if len(source.files) > 1 else {})
            file.write(json.dumps(origin | {"embedding": vector.tolist()}) + "\n")
