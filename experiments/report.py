"""A report that grows by sections. It is kept as JSON, and shown as HTML, Markdown and files."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

from matplotlib.figure import Figure

from experiments import paper
from experiments.ablations import THESIS
from experiments.findings import Finding, Rows, Spread
from sunformer.analysis.page import embedded, render, shown
from sunformer.analysis.paper import file_stem
from sunformer.analysis.paper import write as write_paper
from sunformer.checkpoints.workdir import write_json
from sunformer.errors import UserError
from sunformer.files import decode_file, take_version, write_atomically

FORMAT_VERSION = 2  # the first had no number, and no sections
log = logging.getLogger("sunformer")

_BODY = """\
<p>A result is a mean, and ± is half the range over seeds or rounds. Brackets, bars and bands are
the mean's 95% confidence interval, by Student's t. One sample has none. Each section's figures and
tables are in {{ paper }}, as SVG, PDF and CSV.</p>
{% for title, rows in claims.items() if rows %}<h2>{{ title }}</h2>{{ table(rows) }}
{% if loop.first and thesis %}
<p>The thesis's abstract is all that is public, so these are our readings of its claims, on this
machine and not on a Sunway. A claim ties if it gains or loses under 5% in time or 0.005 in loss.
Past that, it is unclear if a two-sided t-test cannot tell it from chance, and with one seed it is
untested. Left out: {{ left_out | join(", ") or "none" }}.</p>
{% endif %}{% endfor %}
{% for section in sections %}
<h2>{{ section.title }}</h2><p>{{ section.text }}</p>
{% for caption, part in section.parts.items() %}
{% if caption %}<h3>{{ caption }}</h3>{% endif %}
{% if part is string %}<img alt="{{ caption }}" src="{{ part }}">
{% else %}{{ table(part) }}{% endif %}
{% endfor %}
{% if section.on_page and section.on_page.settings %}
<details><summary>Settings</summary>{{ table(section.on_page.settings) }}</details>
{% endif %}
<p><small>
{% for name, value in section.about.items() %}{{ name }}: {{ value }}<br>{% endfor %}
</small></p>
{% endfor %}
"""


class Section(TypedDict):
    title: str
    text: str
    thesis: bool  # whether its claims are the thesis's
    about: dict[str, object]  # its own, since sections come from different commands
    claims: Rows
    parts: dict[str, Rows | str]  # tables, and pictures as data URLs
    on_page: NotRequired["OnPage"]  # an earlier release stored none


class OnPage(TypedDict):
    """What the page has beyond the Markdown and the docs."""

    claims: Rows  # these and the tables have each mean's interval
    tables: dict[str, Rows]
    settings: Rows


class Report:
    """`results` is the JSON file. The HTML, the Markdown and a paper's files lie at `stem`."""

    def __init__(self, results: Path, stem: Path) -> None:
        self.results, self.page = results, stem.with_suffix(".html")
        self.paper = self.page.with_name(f"{self.page.stem}_paper")
        results.parent.mkdir(parents=True, exist_ok=True)
        self._read()  # so that a file that cannot be added to is found before anything is measured

    def add(
        self, name: str, finding: Finding, about: Mapping[str, object], thesis: bool = False
    ) -> Section:
        """Takes the place of the section of that name, and keeps the others."""
        sections, results = self._read()
        results[name], sections[name] = (
            finding.results,
            Section(
                title=finding.title,
                text=finding.text,
                thesis=thesis,
                about=dict(about),
                claims=finding.claim_rows(),
                parts={caption: _as_text(part) for caption, part in finding.parts.items()},
                on_page=_on_page(finding),
            ),
        )
        ours = [x for x in THESIS if x in sections and sections[x]["thesis"]]
        sections = {x: sections[x] for x in (*ours, *sections)}
        of_thesis, _ = _claims(sections).values()
        stored = {"claims": of_thesis, "results": results, "sections": sections}
        write_json(self.results, {"format_version": FORMAT_VERSION, **about, **stored})

        title = "The thesis's claims, measured" if len(ours) == len(sections) else "Experiments"
        left_out = [x for x in THESIS if x not in ours]
        whole = {key: _with_intervals(section) for key, section in sections.items()}
        values = {"claims": _claims(whole), "thesis": of_thesis, "left_out": left_out}
        values |= {"sections": whole.values(), "paper": self.paper.name}
        write_atomically(self.page, render(title, _BODY, **values))
        text = _claim_tables(sections) + "".join(map(markdown, sections.values()))
        write_atomically(self.page.with_suffix(".md"), text)
        try:
            write_paper(self.paper / file_stem(name), paper.parts(finding, about))
        except UserError as error:  # the measurements are stored, and the next ones should go on
            log.warning("The figures and tables of %s are not written: %s", name, error)
        return sections[name]

    def claims(self) -> str:
        """Returns the claims as Markdown: the thesis's, and then the others."""
        return _claim_tables(self.sections())

    def sections(self) -> dict[str, Section]:
        return self._read()[0]

    def _read(self) -> tuple[dict[str, Section], dict[str, object]]:
        if not self.results.exists():
            return {}, {}
        try:
            stored = json.loads(decode_file(self.results))
            if not isinstance(stored, dict) or "results" not in stored:
                raise UserError("it is not a report")
            take_version(stored, FORMAT_VERSION)
        except ValueError as error:
            raise UserError(f"{self.results}: {error}; move it, or write elsewhere") from None
        if "sections" in stored:
            return stored["sections"], stored["results"]
        for path in filter(Path.exists, (self.results, self.page, self.page.with_suffix(".md"))):
            path.replace(kept := path.with_suffix(f".old{path.suffix}"))
            log.warning("An earlier version's report cannot be added to. It is kept as %s", kept)
        return {}, {}


def _as_text(part: Rows | Figure) -> Rows | str:
    if isinstance(part, Figure):
        return embedded(part)
    if isinstance(part, str):
        return [{"": part}]
    return [{str(column): str(cell) for column, cell in row.items()} for row in part]


def _on_page(finding: Finding) -> OnPage:
    def bracketed(rows: Rows) -> Rows:
        return [{str(column): _cell_on_page(x) for column, x in row.items()} for row in rows]

    tables = {k: bracketed(x) for k, x in finding.parts.items() if not isinstance(x, Figure | str)}
    settings = shown(paper.settings(finding))
    return OnPage(claims=bracketed(finding.claim_rows()), tables=tables, settings=settings)


def _cell_on_page(cell: object) -> str:
    return f"{cell}\n[{cell.interval}]" if isinstance(cell, Spread) and cell.interval else str(cell)


def _with_intervals(section: Section) -> Section:
    if not (on_page := section.get("on_page")):
        return section
    return section | {"claims": on_page["claims"], "parts": section["parts"] | on_page["tables"]}


def _claims(sections: Mapping[str, Section]) -> dict[str, Rows]:
    return {
        title: [row for x in sections.values() if x["thesis"] == thesis for row in x["claims"]]
        for title, thesis in (("The thesis's claims", True), ("Other claims", False))
    }


def _claim_tables(sections: Mapping[str, Section]) -> str:
    return "".join(
        f"## {k}\n\n{markdown_table(rows)}\n" for k, rows in _claims(sections).items() if rows
    )


def markdown(section: Section) -> str:
    """Renders a section as Markdown, without its plots."""
    blocks = [f"## {section['title']}", section["text"]]
    for caption, part in section["parts"].items():
        if not isinstance(part, str):
            blocks += [caption and f"### {caption}", markdown_table(part).rstrip()]
    blocks.append("; ".join(f"{name}: {value}" for name, value in section["about"].items()))
    return "".join(f"{block}\n\n" for block in blocks if block)


def markdown_table(rows: Rows) -> str:
    """Renders rows as a Markdown table, whose columns are the union of their keys."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, ["---"] * len(columns), *([str(x.get(c, "")) for c in columns] for x in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)
