"""A family is one file."""

import ast
from pathlib import Path

import pytest

import sunformer
from sunformer.config.fields import ModelConfig
from sunformer.errors import UserError
from sunformer.models.families import FAMILIES, from_scratch

PACKAGE = Path(sunformer.__file__).parent


def families_named(source):
    """The names among its strings, and the families' modules that it imports."""
    nodes = list(ast.walk(ast.parse(source)))
    named = {x.value for x in nodes if isinstance(x, ast.Constant)}
    for x in nodes:
        if isinstance(x, ast.ImportFrom | ast.Import):
            for name in (getattr(x, "module", None) or "", *(each.name for each in x.names)):
                named.update(name.split("."))
    return {name for name in FAMILIES if named & {name, name.replace("-", "_")}}


def test_no_other_file_names_a_family():
    assert families_named("from a.t5 import b\nif c in ('gptj', 'd'): pass") == {"t5", "gptj"}
    found = {
        path.relative_to(PACKAGE).as_posix(): named
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "families" and (named := families_named(path.read_text("utf-8")))
    }
    del found["exporting/gguf_vocabulary.py"]  # llama.cpp names its tokenizers after models
    del found["models/hub/sentence_files.py"]  # and sentence-transformers its older files
    del found["checks/decoding.py"]  # which builds a few as examples
    assert found == {"config/fields.py": {ModelConfig.family}}  # the default


def test_each_family_has_its_file():
    files = {path.stem for path in (PACKAGE / "models/families").glob("*.py")}
    names = {name.replace("-", "_") for name in FAMILIES}
    assert files == {*names, "__init__", "family", "options"}


def test_an_unknown_family_is_refused_with_the_choices():
    with pytest.raises(UserError, match=r"model\.family must be one of gpt2, llama.*got 'mamba'"):
        from_scratch(ModelConfig(family="mamba", vocab_size=8))
