"""A classifier's labels: how a cell is read as one, and which of them look like mistakes."""

import collections
import functools
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence

log = logging.getLogger("sunformer")

NO_LABEL = "there is no label (NaN counts as none)"
# How pandas and spreadsheets write an absent value, and then words that may also be classes, as
# nan is Min Nan's code.
_MISSING = ("NaN", "<NA>", "#N/A")
_PERHAPS_MISSING = ("nan", "na", "n/a", "null", "none")


@functools.lru_cache(1024)
def clean_label(cell: str) -> str:
    """1, 1.0 and " 1" are one label."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", cell.strip())


def is_missing(label: str) -> bool:
    return label in _MISSING


def warn_of_doubtful(labels: Iterable[str]) -> None:
    alike = collections.defaultdict(list)
    for label in sorted(labels):
        alike[_plain(label)].append(label)
    if groups := [group for group in alike.values() if len(group) > 1]:
        log.warning(
            "These labels look alike, and count as different ones: %s",
            "; ".join(map(shown, groups[:10])) + "; ..." * (len(groups) > 10),
        )
    if empty := [label for word in _PERHAPS_MISSING for label in alike.get(word, ())]:
        log.warning("These labels may stand for no label, and count as classes: %s", shown(empty))


def shown(labels: Sequence[str]) -> str:
    """With escapes for those that another form of Unicode would show alike."""
    quoted = (repr(x) if unicodedata.is_normalized("NFC", x) else ascii(x) for x in labels[:10])
    return ", ".join(quoted) + ", ..." * (len(labels) > 10)


def _plain(label: str) -> str:
    """Signs stay, since -1 is not 1, nor C++ C."""
    folded = unicodedata.normalize("NFKC", label).casefold()
    visible = "".join(x for x in folded if unicodedata.category(x) != "Cf")
    bare = visible.strip(" \"'“”‘’").rstrip(" .,;:!。、")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", bare) or visible
