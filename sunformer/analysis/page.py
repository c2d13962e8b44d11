"""HTML pages that need no other file. Every value is escaped, and figures are embedded."""

import base64
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jinja2
from matplotlib.figure import Figure

from sunformer.files import valid_text

Rows: TypeAlias = Sequence[Mapping[str, object]]  # a table, whose rows may lack some columns
Part: TypeAlias = str | Figure | Rows  # a paragraph, a figure or a table
SECTIONS = """\
{% for heading, parts in sections.items() %}
<h2>{{ heading }}</h2>{% for part in parts %}{{ show(part, heading) }}{% endfor %}
{% endfor %}
"""
_NUMBERS = re.compile(r"(?:[-+\d\s.,e%±[\]]|to){1,60}")  # a result and its interval, kept unbroken
_MACROS = """\
{% macro table(rows) %}
{% set columns = rows | map("list") | sum(start=[]) | unique(case_sensitive=True) | list %}
<div><table><tr>{% for column in columns %}<th>{{ column }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for column in columns %}
{% set cell = row.get(column, "") %}
<td class="{{ cell if column == 'verdict' else 'numbers' if cell is numbers }}">{{ cell }}</td>
{% endfor %}</tr>{% endfor %}</table></div>
{% endmacro %}
{% macro show(part, caption) %}
{% if part is figure %}<img alt="{{ part.get_label() or caption }}" src="{{ part | embedded }}">
{% elif part is string %}<p>{{ part }}</p>
{% else %}{{ table(part) }}{% endif %}
{% endmacro %}
"""
_HEAD = """\
<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>sunformer: {{ title }}</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; max-width: 75em; margin: 2em auto; padding: 0 1em }
  h1, p, li { overflow-wrap: anywhere }
  div { overflow-x: auto } img { max-width: 100%; vertical-align: top }
  table { border-collapse: collapse } .numbers { white-space: pre; max-width: none }
  th, td { text-align: left; vertical-align: top; padding: 0.2em 0.8em; white-space: pre-line;
           border-bottom: 1px solid #ddd; max-width: 20em; overflow-wrap: break-word }
  .held { background: #d7f0d7 } .tied, .unclear { background: #f5efcf }
  .failed { background: #f6d5d5 }
</style>
<h1>{{ title }}</h1>
"""


def render(title: str, body: str, **values: object) -> str:
    """Renders a whole HTML page around `body`, a Jinja template.

    That may call `table(rows)` and `show(part, caption)`.
    """
    jinja = jinja2.Environment(autoescape=True, trim_blocks=True)
    jinja.filters["embedded"] = embedded
    jinja.tests["figure"] = lambda x: isinstance(x, Figure)
    jinja.tests["numbers"] = lambda x: _NUMBERS.fullmatch(str(x))
    page = jinja.from_string(f"{_MACROS}{_HEAD}{body}</html>").render(title=title, **values)
    return valid_text(page)


def formatted(figures: Mapping[str, tuple[object, str]]) -> dict[str, str]:
    """Formats {column: (value, format)} as a table's row, without the values that are None."""
    return {name: format(x, style) for name, (x, style) in figures.items() if x is not None}


def cell_text(value: object) -> str:
    """Formats a setting or a result: a float to five digits, and NaN as nothing."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.5g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def shown(rows: Rows) -> Rows:
    """Formats every cell of a table."""
    return [{column: cell_text(x) for column, x in row.items()} for row in rows]


def embedded(figure: Figure) -> str:
    """Returns a figure as the data URL of a PNG."""
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
