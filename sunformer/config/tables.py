"""Settings that give a number for each of several names: `NAME=NUMBER`, with commas between."""

import math
import re

from sunformer.errors import UserError

TABLE_FIELDS = (
    "data.mixture",
    "optimizer.rate_multipliers",
    "optimizer.weight_decays",
    "optimizer.outer_bits",
)
_ENTRY = re.compile(r"(.+?)=([^=,/]*)(?:,|$)")  # so a name may have commas and equals signs


def table_text(table: dict[str, object]) -> str:
    """Spells a table of TOML or JSON, or a dict, as the setting's text."""
    return ",".join(f"{name}={number}" for name, number in table.items())


def parse_table(field: str, text: str | None) -> dict[str, float]:
    """Returns a setting's numbers by name, in its order. None of them is negative."""
    table: dict[str, float] = {}
    rest = (text or "").strip()
    while rest:
        entry = _ENTRY.match(rest)
        try:
            number = float(entry[2]) if entry else math.nan
        except ValueError:
            number = math.nan
        if not (entry and 0 <= number < math.inf):
            raise UserError(
                f"{field} must be NAME=NUMBER with commas between, and no number below 0; "
                f"got {rest[: entry.end(2) if entry else None]!r}"
            )
        name = entry[1].strip()
        if name in table:
            raise UserError(f"{field} has {name!r} twice; give it once")
        table[name] = number
        rest = rest[entry.end() :].strip()
    return table
