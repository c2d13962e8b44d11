"""Which files a path names, and in what format."""

import atexit
import dataclasses
import functools
import glob
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from sunformer.data import corpora
from sunformer.data.own_files import own_files
from sunformer.data.readers import is_json_array
from sunformer.errors import UserError
from sunformer.files import is_binary, text_blocks

log = logging.getLogger("sunformer")

FileFormat = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "conll"]
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_SUFFIXES |= {".parquet": "parquet"}
PICTURE = "picture"  # the format of a file that is one record
_PICTURE_SUFFIXES = r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|p[bgp]m|hei[cf]|avif)"
_CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")


@dataclasses.dataclass
class DataConfig:
    path: str = "corpus:stdlib"
    validation_path: str | None = None  # default: part of the data is held out
    validation_fraction: float = 0.1
    tokenizer: str = "byte"  # or char, or a hub name or folder; a pretrained model brings its own
    format: FileFormat = "auto"  # by the suffix
    text_column: str | None = None
    label_column: str | None = None
    target_column: str | None = None  # a prompt's completion, or a translation
    target_path: str | None = None  # the targets of `path`, line by line
    validation_target_path: str | None = None
    template: str = "{text}"  # what is made of each record: {text}, or any {column}
    completion_only: bool = True  # no loss on a prompt, or on a chat's other turns
    seed: int = 0  # of the split and the packing
    arrays: str | None = None  # module:name of arrays of your own, in place of `path`
    validation_arrays: str | None = None
    pair_column: str | None = None  # a second text, which a head with labels reads with the first


# Of the way from files to batches. A run keeps the version that it started with.
# 2: a stray CR ends no line, a JSON array is a table, a template names columns, NaN is no label,
#    a completion joins its prompt, no special token is doubled, and an epoch has each token once.
# 3: CoNLL is known by its suffix, and a chat's tools and calls go to the template, or are refused.
DATA_VERSION = 3


class Rules(NamedTuple):
    version: int = DATA_VERSION
    workdir: Path | None = None  # version 1 read the files of every other run as data


@dataclasses.dataclass(frozen=True)
class Source:
    config: DataConfig
    name: str  # for errors, such as "data.path='a.txt'"
    files: dict[Path, str]  # each with its format
    targets: list[Path]  # one for each file, or none
    preferred: tuple[str | None, ...] = (None,) * 3  # text, target and label columns, if they exist
    version: int = DATA_VERSION

    def preferring(self, *columns: str | None) -> "Source":
        return dataclasses.replace(self, preferred=columns)

    @property
    def is_plain(self) -> bool:
        """Whether it is running text, with no columns and no targets."""
        return not self.targets and set(self.files.values()) == {"text"}

    def text(self) -> Iterator[str]:
        """All of a plain source, in blocks. Each file starts a new line."""
        last = "\n"
        for path in self.files:
            for number, block in enumerate(text_blocks(path)):
                yield block if number or last == "\n" else "\n" + block
                last = block[-1]


def open_source(config: DataConfig, field: str = "data.path", rules: Rules | None = None) -> Source:
    """What `config.path` names. `field` is the setting or flag that it came from."""
    rules = rules or Rules()
    name, paths = f"{field}={config.path!r}", _find(config.path, field, rules)
    source = functools.partial(Source, config, name, version=rules.version)
    columns = config.text_column or config.label_column or config.target_column
    columns = columns or config.pair_column
    if "{text}" not in config.template and "\\n" in config.template:
        log.warning("The template has a backslash and an n; in a shell, $'\\n' is a line break")
    files = {path: _format(path, config.format, rules.version) for path in paths}
    tables = {path: format for path, format in files.items() if format != "text"}
    if config.target_path is not None:
        targets = _find(config.target_path, field.replace("path", "target_path"), rules)
        if len(targets) != len(paths):
            raise UserError(f"{name} names {len(paths)} files, and their targets {len(targets)}")
        return source(dict.fromkeys(paths, "text"), targets)

    others = [path for path in files if path not in tables]
    if tables and (columns or all(x.name.lower().startswith(("readme", "licen")) for x in others)):
        _report("Left out %d files that are not tables: %s", others)
        return source(tables, [])
    _report("Reading %d tables as text, like the files beside them: %s", list(tables))
    if columns:
        raise UserError(
            f"{name} is plain text by its suffix, and has no column {columns!r}; if it is a table, "
            "set the format to csv, tsv, jsonl, parquet or conll"
        )
    if Path(config.path).expanduser().is_dir() or len(paths) > 1:
        binary = list(filter(is_binary, paths))
        _report("Left out %d files that have NUL bytes: %s", binary)
        paths = sorted(set(paths) - set(binary))
    if not any(any(text_blocks(path)) for path in paths):
        raise UserError(f"{name} is empty; give a file or a folder with text in it")
    return source(dict.fromkeys(paths, "text"), [])


def open_pictures(
    config: DataConfig, field: str = "data.path", rules: Rules | None = None
) -> Source:
    """The pictures that `config.path` names, or else its tables of their paths."""
    name = f"{field}={config.path!r}"
    paths = _find(config.path, field, rules or Rules(), follows_links=True)
    if found := [x for x in paths if re.fullmatch(_PICTURE_SUFFIXES, x.suffix.lower())]:
        others = sorted(set(paths) - set(found))
        tables = [x for x in others if x.suffix.lower() in _SUFFIXES]
        _report("Left out %d files that are not pictures: %s", others)
        _report("To take the labels from one of the %d tables, give it as the path: %s", tables)
        return Source(config, name, dict.fromkeys(found, PICTURE), [])
    if {_format(path, config.format, DATA_VERSION) for path in paths} <= {"text"}:
        raise UserError(f"{name} has no pictures, and is no table of their paths")
    return open_source(config, field, rules).preferring("path", None, None)


def open_validation(
    config: DataConfig, rules: Rules | None = None, opener: Callable[..., Source] = open_source
) -> Source | None:
    if config.validation_path is None:
        return None
    if (config.target_path is None) != (config.validation_target_path is None):
        raise UserError("data.target_path and data.validation_target_path must be set together")
    paths = {"path": config.validation_path, "target_path": config.validation_target_path}
    return opener(dataclasses.replace(config, **paths), "data.validation_path", rules)  # type: ignore[arg-type]


def _find(path: str, field: str, rules: Rules, follows_links: bool = False) -> list[Path]:
    """In order of name. A folder's hidden files are passed over, and so are our own."""
    if path.startswith(corpora.PREFIX):
        return corpora.corpus_files(path.removeprefix(corpora.PREFIX))
    place = Path(path).expanduser()
    if path and place.is_dir():
        return _without_own(_below(place, follows_links), rules)
    if path and place.exists():
        return [place if place.is_file() else _kept(place)]
    matches = map(Path, glob.iglob(str(place), recursive=True))  # noqa: PTH207, as it is absolute
    if found := list(filter(Path.is_file, matches)):
        return _without_own(found, rules)
    raise UserError(f"{field}={path!r} does not exist; give a file, a folder or a glob")


def _below(folder: Path, follows_links: bool) -> list[Path]:
    """At most the links that are right in `folder` are followed, so there is no cycle."""
    followed = {x for x in folder.iterdir() if follows_links and x.is_symlink() and x.is_dir()}
    found = (x for top in (folder, *followed) for x in top.rglob("*") if x not in followed)
    shown = [x for x in found if not any(n[0] == "." for n in x.relative_to(folder).parts)]
    folders = set(filter(Path.is_dir, shown))
    _report("Left out %d links to folders: %s", sorted(filter(Path.is_symlink, folders)))
    return [x for x in shown if x not in folders]


def _without_own(paths: list[Path], rules: Rules) -> list[Path]:
    own = sorted(own_files(paths, rules.workdir if rules.version == 1 else None))
    _report("Left out %d files that sunformer wrote: %s", own)
    return sorted(set(paths).difference(own))


@functools.cache
def _kept(pipe: Path) -> Path:
    """A copy of what can be read only once."""
    copy = Path(folder := tempfile.mkdtemp(), pipe.name)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with pipe.open("rb") as reader, copy.open("wb") as writer:
        shutil.copyfileobj(reader, writer)
    return copy


def _format(path: Path, chosen: str, version: int) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if chosen == "auto" and version > 2 and suffix in _CONLL_SUFFIXES:
        return "conll"
    if chosen != "auto" or suffix != ".json":
        return _SUFFIXES.get(suffix, "text") if chosen == "auto" else chosen
    first_line = next(text_blocks(path), "").strip().partition("\n")[0].rstrip()
    if first_line.startswith("{") and first_line.endswith("}"):
        return "jsonl"
    if version > 1 and is_json_array(path):
        return "json"
    log.warning(
        "%s is neither an array of objects nor an object on each line, so it is read as plain text",
        path,
    )
    return "text"


def _report(message: str, paths: list[Path]) -> None:
    if paths:
        log.warning(
            message, len(paths), ", ".join(map(str, paths[:5])) + ", ..." * (len(paths) > 5)
        )
