"""A classifier's labels: how a cell is read as one, and which spellings are one class."""

import ast
import collections
import contextlib
import functools
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from sunformer.errors import UserError

NO_LABEL = "there is no label (NaN counts as none)"
# How pandas and spreadsheets write an absent value, and then words that may also be classes, as
# nan is Min Nan's code.
_MISSING = ("NaN", "<NA>", "#N/A")
_PERHAPS_MISSING = ("nan", "na", "n/a", "null", "none", "#na", "n.a", "unlabeled", "unlabelled")
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\d.]+"""
_LARGEST = 1e15  # its square fits float32


@functools.lru_cache(1024)
def clean_label(cell: str) -> str:
    """1, 1.0 and " 1" are one label."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", cell.strip())


def listed(cell: str, between: str) -> tuple[str, ...]:
    """A table's cell as a list: as JSON or Python writes one, or with that pattern between."""
    if (cell := cell.strip()).startswith("[") and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            # NumPy writes no commas, and Python would then join the strings.
            spelled = re.sub(rf"({_ITEM})(\s+(?=[^\s,\]]))?", _with_comma, cell)
            return tuple(map(str, ast.literal_eval(spelled)))
    return tuple(filter(None, re.split(between, cell)))


def _with_comma(item: re.Match[str]) -> str:
    return item[1] + "," * bool(item[2])


def number_of(label: str) -> float:
    with contextlib.suppress(ValueError):
        if abs(number := float(label)) < _LARGEST:
            return number
    raise UserError(f"the label {label!r:.40} must be a number such as 2.5, below {_LARGEST:g}")


def is_missing(label: str) -> bool:
    return label in _MISSING


def spellings(counts: Mapping[str, int]) -> list[list[str]]:
    """Groups the labels that differ only in case, form or punctuation, the commonest first."""
    groups = collections.defaultdict[str, list[str]](list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        groups[label_key(label)].append(label)
    return list(groups.values())


def perhaps_missing(labels: Collection[str]) -> list[str]:
    """Those of a classifier's labels that usually stand for no label."""
    marks = [label for label in labels if label_key(label) in _PERHAPS_MISSING]
    signs = [label for label in labels if not any(map(str.isalnum, label))]
    if signs in (["?"], ["-"], ["--"], ["—"], ["."]):  # one alone, beside words or numbers
        marks += signs
    if len(labels) > 3 and set(labels) == {str(n - 1) for n in range(len(labels))}:
        marks.append("-1")  # as `datasets` writes it, beside classes from 0
    return sorted(marks)


def shown(labels: Sequence[str]) -> str:
    """With escapes for those that another form of Unicode would show alike."""
    quoted = (repr(x) if unicodedata.is_normalized("NFC", x) else ascii(x) for x in labels[:10])
    return ", ".join(quoted) + ", ..." * (len(labels) > 10)


def label_key(label: str) -> str:
    """What all spellings of a label have in common. Signs stay, since -1 is not 1, nor C++ C."""
    folded = unicodedata.normalize("NFKC", label).casefold()
    visible = "".join(x for x in folded if unicodedata.category(x) != "Cf")
    bare = visible.strip(" \"'“”‘’").rstrip(" .,;:!。、")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", bare) or visible
