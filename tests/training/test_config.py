import json
import re

import pytest

from sunformer.config.fields import check
from sunformer.config.files import load_config, presets, to_json
from sunformer.errors import UserError


@pytest.mark.parametrize("name", presets())
def test_presets_are_valid_and_survive_json(name, tmp_path):
    config = load_config(name)
    check(config)
    (tmp_path / "config.json").write_text(json.dumps(to_json(config)))
    assert load_config(str(tmp_path / "config.json")) == config
    assert presets()[name].read_text().startswith(("# sunformer train", "# sunformer plan"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "[model]\nlayer = 2", "no field model.layer; did you mean model.layers?"),
        ("a.toml", "steps = 2", "did you mean train.steps?"),
        ("a.toml", "[model]\nlayers = 2.5", "model.layers must be of type int, got 2.5"),
        ("a.toml", "[model]\nlayers = true", "must be of type int, got True"),
        ("a.toml", "[data]\nformat = 'xls'", "tsv, parquet, conll; got 'xls'"),
        ("a.toml", "[model\n", "line 1"),
        ("a.json", "[1]", "groups of settings"),
        ("a.json", '{"format_version": 99}', "needs a newer sunformer"),
        ("a.json", "[" * 100_000, "while decoding a JSON array"),
        ("a.yaml", "", ".toml or a .json"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"{name}.*{re.escape(message)}"):
        load_config(str(tmp_path / name))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("model.heads", 3, "must divide model.width=32"),
        ("model.kv_heads", 3, "must divide model.heads=2"),
        ("model.seq_len", 0, "must be positive"),
        ("model.dropout", 1, "below 1"),
        ("optimizer.learning_rate", float("nan"), "must be positive"),
        ("train.micro_batches", 9, "at most train.batch_size=8"),
        ("train.seed", -1, "from 0"),
    ],
)
def test_impossible_values_are_named(field, value, message):
    with pytest.raises(UserError, match=f"{field}.*{re.escape(message)}"):
        check(load_config("tiny", {field: value}))
