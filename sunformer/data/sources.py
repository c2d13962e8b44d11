"""Resolves a data path to its files and their formats, or stands a table in memory for them."""

import dataclasses
import functools
import glob
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from sunformer.config.fields import FROM_PYTHON, DataConfig
from sunformer.data import corpora, shards
from sunformer.data.in_memory import Table, refuse_file_names
from sunformer.data.readers import is_json_array
from sunformer.data.run_files import run_files
from sunformer.data.scratch import temporary_folder
from sunformer.errors import UserError, argument
from sunformer.files import is_binary, text_blocks

log = logging.getLogger("sunformer")

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_SUFFIXES |= {".parquet": "parquet"}
IMAGE = "picture"  # the format of a file that is one record
TOKENS = "tokens"  # the format of a shard
MEMORY = "memory"  # the format of `Source.table`
_IMAGE_SUFFIXES = r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|p[bgp]m|hei[cf]|avif)"
_ABOUT_THE_DATA = re.compile(r"readme|licen|dataset_(info|dict)s?\.json", re.IGNORECASE)
_BESIDE_SHARDS = (".pkl", ".json", ".idx", ".py", ".md")  # what made them, or describes them
_CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")


@dataclasses.dataclass(frozen=True)
class Source:
    """The files that a data path names, with the settings for reading them."""

    config: DataConfig
    field: str  # the setting or flag that the path came from
    files: dict[Path, str]  # each with its format
    targets: list[Path]  # one for each file, or none
    preferred: tuple[str | None, ...] = (None,) * 3  # text, target and label columns, if they exist
    names_classes: bool = True  # whether a file's own names replace the numbers of its classes
    left_out: tuple[Path, ...] = ()  # tables that lie among images
    table: Table | None = None  # records in memory. `files` then has one entry, such as <data>
    keeps_empty_rows: bool = False  # of a CSV, where they stand among others

    @property
    def name(self) -> str:
        """Returns the setting and its value for error messages, such as "data.path='a.txt'"."""
        return self.table.name if self.table else f"{self.field}={self.config.path!r}"

    def setting(self, name: str) -> str:
        """Spells a field of `DataConfig` as this source's user would set it, for error messages."""
        return _setting(self.field, name)

    def preferring(self, *columns: str | None) -> "Source":
        return dataclasses.replace(self, preferred=columns)

    @property
    def is_plain(self) -> bool:
        """Returns whether the source is running text, with no columns and no targets."""
        return not self.targets and set(self.files.values()) == {"text"}

    @property
    def is_shards(self) -> bool:
        return TOKENS in self.files.values()

    @property
    def is_stream(self) -> bool:
        """Returns whether the source has no records: it is running text, or shards of tokens."""
        return self.is_plain or self.is_shards

    @property
    def top(self) -> Path:
        """Returns the folder that was named, or else the deepest that holds every file."""
        named = Path(self.config.path).expanduser()
        if named.is_dir():
            return named
        return Path(os.path.commonpath([path.parent for path in self.files]))

    def folders(self) -> dict[Path, tuple[str, ...]]:
        """Maps each file to the names of its folders below `top`."""
        top = self.top
        return {path: path.relative_to(top).parts[:-1] for path in self.files}

    def texts(self) -> Iterator[Iterator[str]]:
        """Yields each text file as an iterator of blocks. All but the last end in a newline."""
        *others, last = self.files
        for path in others:
            yield _with_line_end(text_blocks(path))
        yield text_blocks(last)

    def text(self) -> Iterator[str]:
        """Yields all of a plain source's text, in blocks."""
        for blocks in self.texts():
            yield from blocks


def _with_line_end(blocks: Iterator[str]) -> Iterator[str]:
    block = "\n"
    for block in blocks:
        yield block
    if not block.endswith("\n"):
        yield "\n"


def _setting(field: str, name: str) -> str:
    return f"data.{name}" if field.startswith("data.") else argument(name)


def table_label(table: Table) -> str:
    """Returns what a config has in place of a path, for records in memory."""
    return f"{FROM_PYTHON}{table.size:,} records"


def _open_table(config: DataConfig, field: str, table: Table) -> Source:
    for name in ("format", "target_path"):
        if getattr(config, name) != getattr(DataConfig, name):
            raise UserError(
                f"{_setting(field, name)} is for files, and {table.name} is in memory; leave it "
                "unset"
            )
    return Source(config, field, {Path(f"<{table.name}>"): MEMORY}, [], table=table)


def open_source(config: DataConfig, field: str = "data.path", table: Table | None = None) -> Source:
    """Finds the files that `config.path` names. `field` is the setting that it came from.

    A `table` takes their place.
    """
    if table:
        refuse_file_names(table)
        return _open_table(config, field, table)
    name = f"{field}={config.path!r}"
    paths = _find_files(config.path, field)
    source = functools.partial(Source, config, field)
    column = config.text_column or config.label_column or config.target_column
    column = column or config.pair_column
    if "{text}" not in config.template and "\\n" in config.template:
        log.warning("The template has a backslash and an n; in a shell, $'\\n' is a line break")
    if found := _shards_among(paths, config.format):
        if column or config.target_path or config.template != DataConfig.template:
            raise UserError(f"{name} is shards of tokens, which have no columns and no template")
        return source(dict.fromkeys(found, TOKENS), [])
    if config.target_path is not None:
        if column:
            raise UserError(f"{name} is matched line by line, and has no column {column!r}")
        targets = _find_files(config.target_path, field.replace("path", "target_path"))
        if len(targets) != len(paths):
            raise UserError(f"{name} names {len(paths)} files, and their targets {len(targets)}")
        return source(dict.fromkeys(paths, "text"), targets)

    files = {path: _format(path, config.format) for path in paths}
    tables = {path: format for path, format in files.items() if format != "text"}
    others = [path for path in files if path not in tables]
    if tables:
        texts = [x for x in others if not (_ABOUT_THE_DATA.match(x.name) or is_binary(x))]
        if texts and not column:
            raise UserError(
                f"{name} has both tables, such as {min(tables)}, and text, such as {texts[0]}; "
                f"name one kind with a glob, or set {_setting(field, 'format')}=text"
            )
        _warn_skipped("Left out %d files that are not tables: %s", others)
        return source(tables, [])
    if column:
        raise UserError(
            f"{name} is plain text by its suffix, and has no column {column!r}; if it is a table, "
            "set the format to csv, tsv, jsonl, parquet or conll"
        )
    if Path(config.path).expanduser().is_dir() or len(paths) > 1:
        binary = list(filter(is_binary, paths))
        _warn_skipped("Left out %d files that have NUL bytes: %s", binary)
        paths = sorted(set(paths) - set(binary))
    if not any(any(text_blocks(path)) for path in paths):
        raise UserError(f"{name} is empty; give a file or a folder with text in it")
    if config.format == "auto" and all(_suffix(path) == ".json" for path in paths):
        raise UserError(
            f"{paths[0]} is neither an array of objects nor an object on each line; save it as one "
            f"of those, or set {_setting(field, 'format')}=text"
        )
    return source(dict.fromkeys(paths, "text"), [])


def _shards_among(paths: list[Path], format: str) -> list[Path]:
    """Returns the files that are shards of tokens, unless they are only strays among others."""
    found = [path for path in paths if path.suffix.lower() in shards.SUFFIXES]
    if format != "auto":
        return (found or paths) if format == TOKENS else []
    others = [x for x in sorted(set(paths) - set(found)) if not _ABOUT_THE_DATA.match(x.name)]
    data = [path for path in others if path.suffix.lower() not in _BESIDE_SHARDS]
    is_nanogpt = any(path.name == "train.bin" for path in found)  # whose text lies beside it
    if not (is_nanogpt or (len(others) <= len(found) and not data)):
        return []
    _warn_skipped("Left out %d files that are not shards of tokens: %s", data)
    return found


def has_images(config: DataConfig, field: str = "data.path") -> bool:
    """Returns whether most of the files that `config.path` names are images."""
    paths = _find_files(config.path, field, follows_links=True)
    return sum(map(_is_image, paths)) > len(paths) / 2


def open_images(config: DataConfig, field: str = "data.path", table: Table | None = None) -> Source:
    """Finds the images that `config.path` names, or else its tables of their paths."""
    default = DataConfig()
    for name in ("template", "pair_column", "target_column", "target_path"):
        if getattr(config, name) != getattr(default, name):
            raise UserError(f"{_setting(field, name)} is for text, and this model reads pictures")
    if table:
        return _open_table(config, field, table).preferring("path", None, None)
    paths = _find_files(config.path, field, follows_links=True)
    if found := list(filter(_is_image, paths)):
        others = sorted(set(paths) - set(found))
        _warn_skipped("Left out %d files that are not pictures: %s", others)
        tables = tuple(x for x in others if _suffix(x) in (*_SUFFIXES, ".json"))
        return Source(config, field, dict.fromkeys(found, IMAGE), [], left_out=tables)
    if {_format(path, config.format) for path in paths} <= {"text"}:
        raise UserError(f"{field}={config.path!r} has no pictures, and is no table of their paths")
    return open_source(config, field).preferring("path", None, None)


def _is_image(path: Path) -> bool:
    return bool(re.fullmatch(_IMAGE_SUFFIXES, path.suffix.lower()))


def _find_files(path: str, field: str, follows_links: bool = False) -> list[Path]:
    """Lists a path's files in order of name, without hidden files or those that sunformer wrote."""
    if path.startswith(corpora.PREFIX):
        return corpora.corpus_files(path.removeprefix(corpora.PREFIX))
    if path.startswith(FROM_PYTHON):
        name = "validation_data" if "validation" in field else "data"
        raise UserError(
            f"this run's {name} was given in Python; pass it to sunformer.train again, or set "
            f"{field}"
        )
    location = Path(path).expanduser()
    if path and location.is_dir():
        return _without_run_files(_list_folder(location, follows_links))
    if path and location.exists():
        return [location if location.is_file() else _copy_pipe(location)]
    matches = map(Path, glob.iglob(str(location), recursive=True))  # noqa: PTH207, as it is absolute
    if found := list(filter(Path.is_file, matches)):
        return _without_run_files(found)
    raise UserError(f"{field}={path!r} does not exist; give a file, a folder or a glob")


def _list_folder(folder: Path, follows_links: bool) -> list[Path]:
    """Lists a folder's files recursively, without hidden ones.

    At most the links that are right in `folder` are followed, so there is no cycle.
    """
    followed = {x for x in folder.iterdir() if follows_links and x.is_symlink() and x.is_dir()}
    found = (x for top in (folder, *followed) for x in top.rglob("*") if x not in followed)
    shown = [x for x in found if not any(n[0] == "." for n in x.relative_to(folder).parts)]
    folders = set(filter(Path.is_dir, shown))
    _warn_skipped("Left out %d links to folders: %s", sorted(filter(Path.is_symlink, folders)))
    return [x for x in shown if x not in folders]


def _without_run_files(paths: list[Path]) -> list[Path]:
    """Sorts paths, and drops the files of runs and exports with a warning."""
    outputs = sorted(run_files(paths))
    _warn_skipped("Left out %d files that sunformer wrote: %s", outputs)
    return sorted(set(paths).difference(outputs))


@functools.cache
def _copy_pipe(pipe: Path) -> Path:
    """Copies a pipe, which can be read only once, to a temporary file."""
    copy = temporary_folder() / pipe.name
    with pipe.open("rb") as reader, copy.open("wb") as writer:
        shutil.copyfileobj(reader, writer)
    return copy


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _format(path: Path, chosen: str) -> str:
    suffix = _suffix(path)
    if chosen != "auto":
        return chosen
    if suffix in _CONLL_SUFFIXES:
        return "conll"
    if suffix != ".json":
        return _SUFFIXES.get(suffix, "text")
    first_line = next(text_blocks(path), "").strip().partition("\n")[0].rstrip()
    if first_line.startswith("{") and first_line.endswith("}"):
        return "jsonl"
    return "json" if is_json_array(path) else "text"


def _warn_skipped(message: str, paths: list[Path]) -> None:
    if paths:
        more = ", ..." if len(paths) > 5 else ""
        log.warning(message, len(paths), ", ".join(map(str, paths[:5])) + more)
