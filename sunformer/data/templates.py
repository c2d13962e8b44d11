"""Prompt templates: `{text}` stands for a record's text, and `{name}` for that column's cell.

Braces around anything else are ordinary text, so a template may hold JSON as it is.
"""

import re
from collections.abc import Mapping

from sunformer.errors import UserError

TEXT = "{text}"
_FIELD = re.compile(r"\{([^{}\n]+)\}")


def fields(template: str) -> list[str]:
    """Returns the distinct names in braces, other than `text`, which could be columns."""
    return [name for name in dict.fromkeys(_FIELD.findall(template)) if name != "text"]


def looks_like_a_name(field: str) -> bool:
    return bool(re.fullmatch(r"\w[\w .-]*", field))


def fill(template: str, values: Mapping[str, str]) -> str:
    """Substitutes `values` for their fields in one pass, so braces in values stay as they are."""
    return _FIELD.sub(lambda found: values.get(found[1], found[0]), template)


def check_template(template: str, setting: str) -> None:
    if not _FIELD.search(template):
        raise UserError(
            f"{setting}={template!r} must have {TEXT} in it, or a column's name in braces"
        )
