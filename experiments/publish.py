"""Writes the verdicts and tables in the README and the docs, from the results in docs/measured.

python -m experiments.publish [results/reproduce/results.json results/network.json ...]

The reports that are named are stored there first, a file for each section. A page asks for a table
with `<!-- results: network.rates: CAPTION -->`, or without the caption for all of a section's, and
then `<!-- end -->`. `<!-- results: verdicts -->` asks for the thesis's claims.
"""

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from experiments.ablations import THESIS
from experiments.lab import ROOT, as_command
from experiments.report import Report, Section, markdown_table
from sunformer.checkpoints.workdir import write_json
from sunformer.errors import UserError
from sunformer.files import take_version, write_atomically

FORMAT_VERSION = 1
STORED = ROOT / "docs/measured"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FEWEST_SEEDS = 3
_BLOCK = re.compile(r"^(<!-- results: ([\w.]+)(?:: (.*?))? -->\n).*?^(?=<!-- end -->)", re.M | re.S)


def store(path: Path, folder: Path = STORED) -> None:
    """Stores a report without its plots and raw results, which are large and hold paths."""
    if not path.is_file():
        raise UserError(f"there is no report at {path}")
    report = path.parent.name if path.name == "results.json" else path.stem
    for name, section in Report(path, path).sections().items():
        about = section["about"]
        if section["thesis"] and (
            about["size"] != "full" or int(str(about["seeds"])) < _FEWEST_SEEDS
        ):
            raise UserError(f"{name} is not from the full form, with {_FEWEST_SEEDS} seeds or more")
        tables = {k: x for k, x in section["parts"].items() if not isinstance(x, str)}
        section.pop("on_page", None)
        stored = {"format_version": FORMAT_VERSION, **section, "parts": tables}
        write_json(folder / f"{report}.{name}.json", stored)


def stored_sections(folder: Path = STORED) -> dict[str, Section]:
    sections = {path.stem: json.loads(path.read_bytes()) for path in folder.glob("*.json")}
    for section in sections.values():
        take_version(section, FORMAT_VERSION)
    return sections


def filled(page: str, sections: Mapping[str, Section]) -> str:
    return _BLOCK.sub(lambda x: f"{x[1]}{_block(sections, x[2], x[3])}", page)


def _block(sections: Mapping[str, Section], name: str, caption: str | None) -> str:
    if name == "verdicts":
        ours = (sections[x] for each in THESIS if (x := f"reproduce.{each}") in sections)
        return markdown_table([row for section in ours for row in section["claims"]])
    tables = sections[name]["parts"] if name in sections else {}
    if not tables or (caption and caption not in tables):
        raise UserError(f"a page asks for {name}: {caption or 'its tables'}, which is not stored")
    if caption:
        return markdown_table(tables[caption])  # type: ignore[arg-type]
    titled = (f"{k}:\n\n" * bool(k) + markdown_table(x) for k, x in tables.items())  # type: ignore[arg-type]
    return "\n".join(titled)


if __name__ == "__main__":
    with as_command():
        for argument in sys.argv[1:]:
            store(Path(argument))
        for page in PAGES:
            write_atomically(page, filled(page.read_text(encoding="utf-8"), stored_sections()))
