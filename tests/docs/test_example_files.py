"""The scripts in examples/, each of which asserts its own result."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sunformer

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
each_example = pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)


@each_example
def test_it_is_short_and_uses_only_public_names(path):
    text = path.read_text(encoding="utf-8")
    nodes = list(ast.walk(ast.parse(text)))
    attributes = (x for x in nodes if isinstance(x, ast.Attribute))
    used = {x.attr for x in attributes if ast.unparse(x.value) == "sunformer"}
    assert len(text.splitlines()) < (60 if path.stem == "own_task" else 40)
    assert set() < used <= set(sunformer.__all__)
    assert "from sunformer" not in text
    assert any(isinstance(x, ast.Assert) for x in nodes)


@pytest.mark.processes
@each_example
def test_it_runs(path, tmp_path, request):
    if path.stem == "own_task":
        request.getfixturevalue("on_the_hub")("sentence-transformers/all-MiniLM-L6-v2")
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if path.stem == "own_task":
        flags = ["--model=runs/votes/run", "--data=runs/votes/votes.csv"]
        command = [sys.executable, "-m", "sunformer", "eval", *flags]
        environment = os.environ | {"PYTHONPATH": str(path.parent)}
        assert b"share_error" in subprocess.check_output(command, cwd=tmp_path, env=environment)
