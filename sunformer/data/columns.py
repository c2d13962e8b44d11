"""Chooses the columns of a table that hold the text, target, label and template fields."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from sunformer.data import templates
from sunformer.data.column_names import IDENTIFIERS
from sunformer.errors import UserError

Names = tuple[str | None, ...]  # of the columns with the text, the target and the label

# The columns that are found without being named: those of a text, each with those of its target.
_USUAL = {
    "text": ("target",),
    "messages": (),
    "conversations": (),
    "conversation": (),
    "prompt": ("completion", "response", "output"),
    "source": ("target",),
    "sentence": (),
}
_TARGETS = (*_USUAL["prompt"], "target")
CHATS = ("messages", "conversations")  # these hold chats, even as strings of JSON
_LABELS = ("label", "labels")
_WORDS, _TAGS = ("tokens", "words"), ("ner_tags", "tags", "labels")  # found only together


@functools.lru_cache(1024)
def column_key(name: str) -> str:
    """Normalizes a column name's case and whitespace, for comparison."""
    return " ".join(name.split()).casefold()


class ColumnRoles(NamedTuple):
    """The columns that a file's records are read from, by role."""

    text: str | None  # None if the template makes the text
    target: str | None
    label: str | None
    fields: dict[str, str]  # the column of each of the template's fields
    extra: tuple[str, ...] = ()
    pair: str | None = None
    tools: str | None = None  # that a chat may call
    system: str | None = None  # a chat's first message

    def used(self) -> list[str]:
        others = *self.fields.values(), *self.extra, self.pair, self.tools, self.system
        return list(dict.fromkeys(filter(None, (*self[:3], *others))))

    def describe(self, columns: Sequence[str]) -> str:
        roles = zip(("text", "target", "label", "pair"), (*self[:3], self.pair), strict=True)
        used = [f"{name!r} in the template" for name in self.fields.values()]
        used += [f"{name!r} as the {role}" for role, name in roles if name]
        unused = ", ".join(repr(name) for name in columns[:12] if name and name not in self.used())
        without = f", and without {unused}" if unused else ""
        return f"records were read with {', '.join(used)}{without}"


@dataclasses.dataclass(frozen=True)
class ColumnRequest:
    """The columns that the user or the model asks for, before any file is read."""

    named: Names  # these must exist
    preferred: Names  # these are used if they exist
    template: str = templates.TEXT
    extra: tuple[str, ...] = ()  # these must exist, and are passed on as they are
    pair: str | None = None  # it must exist
    ignored: tuple[str, ...] = ()  # keys of columns that are not taken for their usual names

    def ignores(self, column: str) -> bool:
        """Returns whether a column, or the object that it is nested in, is to be ignored."""
        return any(column_key(x) in self.ignored for x in (column, column.partition(".")[0]))

    @property
    def required(self) -> list[str]:
        """Returns the columns that must exist. Beside {text}, a name in braces may be literal."""
        fields = [] if templates.TEXT in self.template else templates.fields(self.template)
        return [
            *filter(None, (*self.named, self.pair)),
            *filter(templates.looks_like_a_name, fields),
        ]

    @property
    def known(self) -> set[str]:
        """Returns the normalized column names by which a header is recognised."""
        usual = () if self.named[0] else itertools.chain(_USUAL, *_USUAL.values())
        names = *self.required, *self.preferred, *self.extra, *_LABELS, *usual
        return {column_key(name) for name in names if name}

    def label_among(self, columns: Sequence[str]) -> str | None:
        tags = _TAGS if _find(columns, None, *_WORDS) and not _find(columns, None, *_USUAL) else ()
        names = [self.named[2]] if self.named[2] else [self.preferred[2], *_LABELS, *tags]
        return _find(columns, None, *names)

    def like(self, first: ColumnRoles) -> "ColumnRequest":
        """Returns a request for the first row's columns, which a file's other rows must have."""
        named = *first[:2], self.named[2]
        return dataclasses.replace(self, named=named, preferred=(None, None, first.label))

    def choose(self, columns: Sequence[str]) -> ColumnRoles:
        """Assigns `columns` to roles, by the names asked for and then by the usual names."""
        named, preferred = self.named, self.preferred
        extra = tuple(filter(None, (_find(columns, name) for name in self.extra)))
        columns = [name for name in columns if not self.ignores(name)]
        label = self.label_among(columns) or _find(columns, named[2])
        pair = _find(columns, self.pair)
        target = _find(columns, named[1], preferred[1])
        found = {
            field: _find(columns, field if field in self.required else None, field)
            for field in templates.fields(self.template)
        }
        if templates.TEXT in self.template:
            text = self._text(columns, label, target or pair)
            targets = _USUAL.get(column_key(text), ())
        else:
            text, targets = None, _TARGETS
            columns = [name for name in columns if name not in found.values()]
        if not (target or named[2]):
            target = _find(columns, None, *targets)
        if label in (text, pair) and not named[2]:
            label = None
        fields = {field: name for field, name in found.items() if name and name != target}
        if text is None and not fields:
            raise UserError(f"the template names no column of text; there are {_shown(columns)}")
        if pair and pair == text:
            raise UserError(f"{pair!r} is the text and its pair; set text_column to another column")
        if target in (label, pair):
            target = None
        tools, system = (_find(columns, None, name) for name in ("tools", "system"))
        return ColumnRoles(text, target, label, fields, extra, pair, tools, system)

    def _text(self, columns: Sequence[str], label: str | None, target: str | None) -> str:
        others = [
            name for name in columns if name not in (label, target) and name not in IDENTIFIERS
        ]
        # "source" is a text only beside a target.
        usual = (x for x in _USUAL if x != "source" or target or _find(columns, None, "target"))
        if text := _find(columns, self.named[0], self.preferred[0], *usual):
            return text
        if len(others) == 1 and (label or target):
            return others[0]
        if (not label or column_key(label) in _TAGS) and (words := _find(columns, None, *_WORDS)):
            return words
        raise UserError(
            f"no column is known to hold the text; set text_column to one of {_shown(columns)}, or "
            "to a number from 1 if there is no header, or set the format to text"
        )


def tagged_words(columns: Sequence[str]) -> tuple[str | None, str | None]:
    """Finds the words column and the tags column of token classification, by their names."""
    words, tags = ([x for x in columns if column_key(x) in names] for names in (_WORDS, _TAGS))
    return next(iter(words), None), next(iter(tags), None)


def _find(columns: Sequence[str], name: str | None, *usual: str | None) -> str | None:
    """Finds the column `name`, which must exist, or without a name the first of `usual`."""
    for wanted in [name] if name else filter(None, usual):
        alike = [x for x in columns if column_key(x) == column_key(wanted)]
        if wanted in alike:
            return wanted
        if len(alike) == 1:
            return alike[0]
        if alike:
            raise UserError(f"the columns {alike} both match {wanted!r}; name one exactly")
    if name:
        raise UserError(f"there is no column {name!r}; the columns are {_shown(columns)}")
    return None


def _shown(columns: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in columns[:12])
