"""No cache key is stale: whatever changes an entry's contents also changes its name."""

import dataclasses
import json
import os

import jax
import numpy as np
import pytest

from sunformer.config.fields import DataConfig
from sunformer.data.cache import tokenize_text
from sunformer.data.encoding import Encoder
from sunformer.data.sources import open_source
from sunformer.data.tokenizers import ByteTokenizer, CharTokenizer
from sunformer.inference.executables import CachedExecutable
from sunformer.perf import cache_keys, caches, disk_cache, weight_cache


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def upgrade(monkeypatch):
    monkeypatch.setattr(disk_cache, "code_version", lambda: "newer")


@pytest.mark.parametrize("name", ["a.py", "ops/a.h", "ops/a.cc", "perf/a.toml"])
def test_any_source_file_changes_the_code_version(tmp_path, monkeypatch, name):
    monkeypatch.setattr(cache_keys, "__file__", str(tmp_path / "perf/cache_keys.py"))
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    versions = set()
    for text in ("1", "2"):
        path.write_text(text)
        versions.add(cache_keys.code_version.__wrapped__())
    assert len(versions) == 2


def test_tokens_of_text_follow_the_tokenizer_and_the_code(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("bc")
    source = open_source(DataConfig(str(tmp_path / "a.txt")))
    assert tokenize_text(source, CharTokenizer("abc")).tokens.tolist() == [1, 2]
    assert tokenize_text(source, CharTokenizer("bcd")).tokens.tolist() == [0, 1]
    monkeypatch.setattr(CharTokenizer, "encode", lambda _, text: np.full(len(text), 2))
    assert tokenize_text(source, CharTokenizer("bcd")).tokens.tolist() == [0, 1]
    upgrade(monkeypatch)
    assert tokenize_text(source, CharTokenizer("bcd")).tokens.tolist() == [2, 2]


def test_tokens_of_records_follow_the_settings(tmp_path):
    from sunformer.tasks.causal_lm import CausalLM

    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps({"a": "first", "b": "second"}) + "\n")

    def text(column="a", ignored="b", template="{text}"):
        config = DataConfig(str(path), text_column=column, ignore_columns=ignored)
        config.template = template
        data = CausalLM().tokenize(open_source(config), Encoder(ByteTokenizer(True), 64, template))
        return bytes(x for x in data.tokens.tolist() if x < 256)

    assert text() == b"first"
    assert text("b", ignored="a") == b"second"
    assert text(template="Q: {text}") == b"Q: first"
    path.write_text(path.read_text().replace("first", "FIRST"))
    assert text() == b"FIRST"


def test_weights_follow_their_file_their_key_and_the_code(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    path.write_text("1")

    def cached(key, value):
        return weight_cache.cached_arrays([path], key, lambda: {"x": np.array(value)})["x"]

    assert cached("int8", 1) == 1
    assert cached("int8", 2) == 1
    assert cached("int4", 3) == 3
    path.write_text("2")
    os.utime(path, (0, 0))
    assert cached("int8", 4) == 4
    upgrade(monkeypatch)
    assert cached("int8", 5) == 5


def test_a_program_follows_its_key_its_arguments_the_settings_and_the_code(monkeypatch):
    def run(value, key="key", size=1, static=0):
        """Returns `value` if the program is compiled now, or else what the cached one has."""
        program = CachedExecutable(lambda: lambda _, x, n: x + value, (), key, donates=False)
        return program(np.zeros(size, np.float32), static)[0]

    assert run(1) == 1
    assert run(2) == 1
    assert run(3, key="other") == 3
    assert run(4, size=2) == 4
    assert run(5, static=1) == 5
    with jax.default_matmul_precision("highest"):
        assert run(6) == 6
    monkeypatch.setattr(caches, "processor_features", lambda: "other")
    assert run(7) == 7
    upgrade(monkeypatch)
    assert run(8) == 8


def test_a_models_weights_and_programs_follow_its_architecture_and_policy(tmp_path):
    from sunformer.checkpoints.model_source import ModelSource, Usage
    from sunformer.config.files import load_config
    from sunformer.inference.model import Model
    from sunformer.models.families import from_scratch
    from sunformer.models.hub.weights import weight_shapes
    from sunformer.precision.policy import Policy

    def read(a):
        rng = np.random.default_rng(0)
        return {k: rng.standard_normal(x, np.float32) for k, x in weight_shapes(a).items()}

    def outputs(a, preset):
        source = ModelSource("m", a, read, ByteTokenizer(), {}, Usage(), files=(path,))
        model = Model(source, Policy(preset))
        return model.weights["token_embedding/table"], model.logits(np.arange(4)[None])

    path = tmp_path / "weights"
    path.touch()
    sizes = {"model.vocab_size": 256, "model.layers": 1, "model.width": 16}
    a = from_scratch(load_config("tiny", sizes).model)
    _, logits = outputs(a, "float32")
    table, narrow = outputs(a, "bfloat16")
    assert not np.array_equal(logits, narrow)
    assert not np.allclose(logits, outputs(dataclasses.replace(a, causal=False), "float32")[1])
    assert outputs(dataclasses.replace(a, vocab_size=300), "bfloat16")[0].shape != table.shape
    assert len(list(tmp_path.glob("sunformer/weights/*"))) == 4
    assert len(list(tmp_path.glob("sunformer/compiled/*/program-*"))) == 4


def test_tuning_results_follow_the_problem_the_processor_and_the_code(monkeypatch):
    def read(problem):
        return caches.TuningEntry(problem).read(lambda _: None)

    caches.TuningEntry({"shape": 1}).write({"tile": 64})
    assert read({"shape": 1}) == {"tile": 64}
    assert read({"shape": 2}) is None
    with monkeypatch.context() as patch:
        patch.setattr(caches, "processor_name", lambda: "other")
        assert read({"shape": 1}) is None
    upgrade(monkeypatch)
    assert read({"shape": 1}) is None
