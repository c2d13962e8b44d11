"""Imports go one way, in the order of the table in docs/code.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE, PAGE = ROOT / "sunformer", (ROOT / "docs/code.md").read_text(encoding="utf-8")
ORDER = re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE)
ENTRY_POINTS = ("__init__.py", "__main__.py", "api.py")


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_page_lists_every_package():
    assert sorted(ORDER) == sorted(x.parent.name for x in SOURCE.glob("*/__init__.py"))


def test_a_package_imports_only_those_before_it():
    wrong = []
    for path in SOURCE.rglob("*.py"):
        if (own := path.relative_to(SOURCE).parts[0]) not in ENTRY_POINTS:
            later = ORDER[ORDER.index(own) + 1 :] if own in ORDER else ORDER
            barred = (*(f"sunformer.{x}." for x in [*later, "api"]), "torch.", "experiments.")
            wrong += [(path.name, x) for x in imported(path) if f"{x}.".startswith(barred)]
    assert wrong == []


def test_the_walk_has_ten_files_at_most_and_each_leads_to_another():
    walk = re.findall(r"\]\(\.\./(sunformer/\S+)\.py\)", PAGE)
    assert 2 <= len(walk) <= 10
    for number, name in enumerate(walk[1:], start=1):
        before = [x for earlier in walk[:number] for x in imported(ROOT / f"{earlier}.py")]
        assert any(x.startswith(name.replace("/", ".")) for x in before), name
