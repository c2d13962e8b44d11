"""Imports go one way, in the order of the table in docs/code.md."""

import ast
import re
import sys
from pathlib import Path

import pytest

from sunformer.jobs.prepare import prepare

ROOT = Path(__file__).parents[1]
SOURCE, PAGE = ROOT / "sunformer", (ROOT / "docs/code.md").read_text(encoding="utf-8")
ORDER = re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE)
ENTRY_POINTS = ("__init__.py", "__main__.py", "api.py", "harness.py")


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


@pytest.mark.slow
def test_the_page_lists_each_file_that_a_step_crosses(small_config):
    job = prepare(small_config(model__layers=1))
    trainer = job.trainer()
    arguments = trainer.state_shapes(), *trainer.inputs(job.dataset.train, 0)
    files = set()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        trainer.step.trace(*arguments)
    finally:
        sys.setprofile(None)
    crossed = {x.relative_to(SOURCE).as_posix() for x in files if x.is_relative_to(SOURCE)}
    listed = re.findall(r"\]\(\.\./sunformer/(\S+?)\)", PAGE.partition("## The packages")[0])
    assert all((SOURCE / x).exists() for x in listed)
    assert "training/step.py" in crossed
    assert {x for x in crossed if "/" in x and not x.startswith(tuple(listed))} == set()
