"""Finds a run's training and validation files, where folders or files are named for their split."""

import collections
import dataclasses
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from sunformer.config.fields import DataConfig
from sunformer.data.column_names import words_of
from sunformer.data.corpora import PREFIX
from sunformer.data.in_memory import Table
from sunformer.data.sources import IMAGE, Source
from sunformer.errors import UserError
from sunformer.files import text_blocks

log = logging.getLogger("sunformer")

_SPLITS = dict.fromkeys(("train", "training"), "train")
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "testa"), "validation")
_SPLITS |= dict.fromkeys(("test", "testing", "testb", "devtest", "holdout"), "test")
_SPLITS |= {word + end: split for word, split in _SPLITS.items() for end in ("set", "data")}
_PROSE_SUFFIXES = ("", ".txt", ".text", ".raw", ".tokens", ".gz")

Opener = Callable[[DataConfig, str, Table | None], Source]
Tables = Mapping[str, Table]  # records in memory, by the field whose path they replace


def open_splits(
    config: DataConfig,
    opener: Opener,
    field: str = "data.path",
    *,
    is_resumed: bool = False,
    tables: Tables | None = None,
) -> list[Source]:
    """Opens the training data, and then the validation data if there is any of its own.

    No file that is named for validation or for testing is ever trained on beside `train`. Files
    whose splits are unclear are refused, unless a resumed run has been training on all of them.
    """
    tables = tables or {}
    whole = opener(config, field, tables.get(field))
    given = _given_validation(config, opener, tables.get("data.validation_path"))
    if given and given.files.keys() != whole.files.keys():
        held_out = {path.resolve() for path in given.files}
        whole = _with_files(whole, [x for x in whole.files if x.resolve() not in held_out])
    try:
        return _by_split(whole, given)
    except UserError:
        if not is_resumed:
            raise
        return [whole, given] if given else [whole]


def _by_split(whole: Source, given: Source | None) -> list[Source]:
    """Picks the training and validation sources from files that are named for their split."""
    splits = split_files(whole)
    if not splits:
        return [whole, given] if given else [whole]
    if "train" not in splits:
        raise UserError(
            f"{whole.name} has files for {' and '.join(splits)}, and none for training; give the "
            f"one to train on as {whole.field}"
        )
    train = _split_source(whole, splits.pop("train"))
    if not given and "validation" in splits:
        given = _split_source(whole, splits.pop("validation"))
        log.info("Validating on %s", _format_paths(list(given.files)))
    for paths in splits.values():
        log.info("Not training on %s", _format_paths(paths))
    return [train, given] if given else [train]


def refuse_splits(source: Source) -> None:
    """Raises if a source holds several splits, over which a metric would mean nothing."""
    if splits := split_files(source):
        example = _format_paths(splits.get("test") or splits["validation"])
        raise UserError(
            f"{source.name} holds the splits {' and '.join(splits)}; give one, such as {example}"
        )


def split_files(source: Source) -> dict[str, list[Path]]:
    """Groups a source's files by the split that they are named for. Empty unless there are two."""
    if source.config.path.startswith(PREFIX):
        return {}
    is_images = IMAGE in source.files.values()
    found = collections.defaultdict[str | None, list[Path]](list)
    split_names = set[str]()
    for path, folders in source.folders().items():
        names = folders[:1] if is_images else (*folders, path.name)
        name = next(filter(_split_of, names), "")
        found[_split_of(name)].append(path)
        split_names.add(name)
    if source.is_plain and not _are_named_alike(split_names - {""}):
        return {}
    others = [x for x in found.pop(None, []) if not x.name.lower().startswith(("readme", "licen"))]
    # Among other texts or classes, train.py and test.py, or trains and cars, are just names.
    has_classes = is_images and any(x.parent.parent != source.top for x in found.get("train", []))
    has_prose = any(x.suffix in _PROSE_SUFFIXES for x in found.get("train", []))
    are_just_names = (source.is_plain and not has_prose) or (is_images and not has_classes)
    if len(found) < 2 or (others and are_just_names):
        return {}
    if others:
        raise UserError(
            f"{source.name} has files that are named for their split, and {others[0]}, which is "
            f"not; name the files of one split in {source.field}"
        )
    return {split: paths for split, paths in found.items() if split}


def require_class_folders(source: Source) -> None:
    """Refuses images whose first folders may not be their classes."""
    if IMAGE not in source.files.values():
        return
    classes = {x[0] for x in source.folders().values() if x}
    held_out = sorted(x for x in classes if is_split_name(x))
    if held_out and "train" not in map(_split_of, held_out):
        raise UserError(
            f"in {source.name}, the folder {held_out[0]!r} would be a class; move it away, or set "
            f"{source.field} to a table with the columns path and label"
        )
    inner = collections.Counter(x for _, x in {x[:2] for x in source.folders().values() if x[1:]})
    repeated = sorted(name for name, count in inner.items() if count > 1)
    if len(repeated) > 1:
        raise UserError(
            f"in {source.name}, the folders {repeated[0]!r} and {repeated[1]!r} repeat inside "
            f"others, so either level could be the classes; set {source.field} to the folder right "
            "above the classes, or to a table with the columns path and label"
        )
    for table in source.left_out:
        start = "" if table.suffix == ".parquet" else next(text_blocks(table), "")
        names = set(re.findall(r"[^\s,;\"'/\\]+", start))
        if any(x.name in names or x.stem in names for x in source.files):
            raise UserError(
                f"{table} names these pictures, and may hold their labels; set {source.field} to "
                "it, or to a glob of the pictures alone if their folders are the classes"
            )


def _given_validation(config: DataConfig, opener: Opener, table: Table | None) -> Source | None:
    """Opens `data.validation_path`, or returns None if it is not set."""
    if config.validation_path is None:
        if config.validation_target_path is not None:
            raise UserError("data.validation_target_path needs data.validation_path")
        return None
    if (config.target_path is None) != (config.validation_target_path is None):
        raise UserError("data.target_path and data.validation_target_path must be set together")
    validation_config = dataclasses.replace(
        config, path=config.validation_path, target_path=config.validation_target_path
    )
    source = opener(validation_config, "data.validation_path", table)
    if validation_config.path != config.path:
        refuse_splits(source)
    return source


def is_split_name(name: str) -> bool:
    """Returns whether a name says which split it is, and nothing else."""
    return bool(_split_of(name)) and set(_other_words(name)) <= {"set", "data", "images"}


def _are_named_alike(names: set[str]) -> bool:
    """Tells wiki.train.raw and wiki.test.raw from titles that happen to have such words."""
    splits = collections.defaultdict[tuple[str, ...], set[str | None]](set)
    for name in names:
        splits[_other_words(name)].add(_split_of(name))
    is_bare = any(is_split_name(name.partition(".")[0]) for name in names)
    return is_bare or any(len(x) > 1 for x in splits.values())


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", " ".join(words_of(name)))


def _other_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in _SPLITS)


def _split_of(name: str) -> str | None:
    """Returns the split that the name's words stand for, or None unless there is exactly one."""
    splits = {_SPLITS[word] for word in _words(name) if word in _SPLITS}
    return splits.pop() if len(splits) == 1 else None


def _with_files(source: Source, paths: list[Path]) -> Source:
    if not paths:
        raise UserError(f"every file of {source.name} is in data.validation_path too")
    targets = dict(zip(source.files, source.targets, strict=False))
    files = {path: source.files[path] for path in paths}
    return dataclasses.replace(source, files=files, targets=[targets[x] for x in paths if targets])


def _split_source(whole: Source, paths: list[Path]) -> Source:
    """Narrows a source to one split's files. Images take their classes from inside its folder."""
    source = _with_files(whole, paths)
    if IMAGE not in source.files.values():
        return source
    tops = sorted({whole.top / path.relative_to(whole.top).parts[0] for path in paths})
    if len(tops) > 1:
        raise UserError(f"both {tops[0]} and {tops[1]} are one split; give one as {whole.field}")
    return dataclasses.replace(source, config=dataclasses.replace(source.config, path=str(tops[0])))


def _format_paths(paths: list[Path]) -> str:
    return str(paths[0]) + (f" and {len(paths) - 1} more files" if len(paths) > 1 else "")
