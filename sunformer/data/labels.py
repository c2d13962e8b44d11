"""Parses classification labels, and finds the spellings that mean one class."""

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
_MAX_VALUE = 1e15  # its square fits float32


@functools.lru_cache(1024)
def clean_label(cell: str) -> str:
    """Strips spaces and a zero fraction, so that 1, 1.0 and " 1" are one label."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", cell.strip())


def parse_list(cell: str, between: str) -> tuple[str, ...]:
    """Parses a cell as a JSON, Python or NumPy list, or else splits it at the regex `between`."""
    cell = cell.strip()
    if cell.startswith("[") and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            # NumPy writes no commas, and Python would then join the strings.
            spelled = re.sub(rf"({_ITEM})(\s+(?=[^\s,\]]))?", _with_comma, cell)
            return tuple(map(str, ast.literal_eval(spelled)))
    return tuple(filter(None, re.split(between, cell)))


def _with_comma(item: re.Match[str]) -> str:
    return f"{item[1]}," if item[2] else item[1]


def parse_number(label: str) -> float:
    """Parses a regression label as a float."""
    with contextlib.suppress(ValueError):
        if abs(number := float(label)) < _MAX_VALUE:
            return number
    raise UserError(f"the label {label!r:.40} must be a number such as 2.5, below {_MAX_VALUE:g}")


def is_missing(label: str) -> bool:
    return label in _MISSING


def spellings(counts: Mapping[str, int]) -> list[list[str]]:
    """Groups the labels that differ only in case, form or punctuation, the commonest first."""
    groups = collections.defaultdict[str, list[str]](list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        groups[label_key(label)].append(label)
    return list(groups.values())


def perhaps_missing(labels: Collection[str]) -> list[str]:
    """Returns the labels that usually stand for a missing value, such as "n/a"."""
    placeholders = [label for label in labels if label_key(label) in _PERHAPS_MISSING]
    signs = [label for label in labels if not any(map(str.isalnum, label))]
    if signs in (["?"], ["-"], ["--"], ["—"], ["."]):  # one alone, beside words or numbers
        placeholders += signs
    if len(labels) > 3 and set(labels) == {str(n - 1) for n in range(len(labels))}:
        placeholders.append("-1")  # as `datasets` writes it, beside classes from 0
    return sorted(placeholders)


def shown(labels: Sequence[str]) -> str:
    """Formats up to 10 labels for a message, and escapes any that is not in Unicode's NFC."""
    quoted = (repr(x) if unicodedata.is_normalized("NFC", x) else ascii(x) for x in labels[:10])
    return ", ".join(quoted) + (", ..." if len(labels) > 10 else "")


def label_key(label: str) -> str:
    """Normalizes a label's case, Unicode form and punctuation, to compare spellings.

    Signs stay, since -1 is not 1, nor C++ C.
    """
    folded = unicodedata.normalize("NFKC", label).casefold()
    visible = "".join(x for x in folded if unicodedata.category(x) != "Cf")
    bare = visible.strip(" \"'“”‘’").rstrip(" .,;:!。、")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", bare) or visible
