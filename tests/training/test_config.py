import json
import re

import pytest

from sunformer.cli.config_flags import split_overrides
from sunformer.config.fields import FROM_PYTHON, ModelConfig
from sunformer.config.files import from_json, load_config, presets, to_json, updated
from sunformer.errors import UserError
from sunformer.jobs.config_checks import check_config
from sunformer.jobs.pretrained import with_pretrained_shape
from sunformer.models.families import from_scratch
from sunformer.training.boost import settle
from sunformer.training.update_rules import learning_rate


@pytest.mark.parametrize("name", presets())
def test_presets_are_valid_and_survive_json(name, tmp_path):
    config = load_config(name)
    check_config(config)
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
        ("a.toml", "[data]\nformat = 'xls'", "tsv, parquet, conll, tokens; got 'xls'"),
        ("a.toml", "[model]\ncapacity_factor = 2.0", "no field model.capacity_factor"),
        ("a.toml", "[train]\nsteps = 5\nepochs = 1", "set only one"),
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
        check_config(load_config("tiny", {field: value}))


def test_a_given_warmup_is_used_and_stored():
    given = {"train.steps": 200, "optimizer.warmup_steps": 60, "optimizer.learning_rate": 1.0}
    config, chosen = settle(load_config("tiny", given))
    rate = learning_rate(config)
    assert [float(rate(step)) for step in (20, 60)] == pytest.approx([21 / 61, 1])
    assert from_json(to_json(config, chosen)).optimizer.warmup_steps == 60


def test_a_warmup_that_does_not_fit_is_refused():
    with pytest.raises(UserError, match="warmup_steps=40 must be below the run's 40 steps"):
        check_config(load_config("tiny", {"optimizer.warmup_steps": 40}))
    in_epochs = load_config("tiny", {"optimizer.warmup_steps": 40, "train.epochs": 9})
    check_config(in_epochs)  # whose steps are not known yet
    with pytest.raises(UserError, match="warmup_steps=40 must be below"):
        settle(in_epochs)


@pytest.mark.parametrize("name", ["tiny", "shakespeare_char", "pictures"])
def test_the_default_warmup_is_stored_and_follows_the_length(name):
    config, chosen = settle(load_config(name, {"train.steps": 20}))
    stored = to_json(config, chosen)
    assert stored["optimizer"]["warmup_steps"] == stored["chosen"]["optimizer.warmup_steps"] == 2
    assert settle(from_json(stored), chosen) == (config, chosen)
    for steps, warmup in ((2, 0), (500, 50), (5000, 100)):
        resumed, _ = settle(updated(from_json(stored), {"train.steps": steps}), chosen)
        assert resumed.optimizer.warmup_steps == warmup


@pytest.mark.parametrize(
    ("field", "value", "beside"),
    [
        ("optimizer.decay_fraction", 0.5, {}),
        ("optimizer.final_fraction", 0.5, {"optimizer.schedule": "constant"}),
        ("optimizer.beta2", 0.5, {"optimizer.name": "sgd"}),
        ("optimizer.beta1", 0.5, {"optimizer.name": "adafactor"}),
        ("optimizer.weight_decay", 0.5, {"optimizer.name": "optax:adamw"}),
        ("optimizer.learning_rate", 0.5, {"optimizer.name": FROM_PYTHON + "lion"}),
        ("optimizer.both_directions", True, {"optimizer.collective": "xla"}),
        ("precision.rule", "mine:Rule", {"precision.loss_scale": "none"}),
        ("model.balance_weight", 0.5, {}),
        ("model.bias", False, {"model.family": "bert"}),
        ("model.post_norm", False, {"model.family": "bert"}),
        ("model.seq_len", 128, {"model.family": "vit"}),
        ("model.vocab_size", 10, {"model.family": "vit"}),
    ],
)
def test_a_given_value_that_would_be_ignored_is_refused(field, value, beside):
    check_config(load_config("tiny", beside))  # a preset's or a default is not
    config = load_config("tiny", beside | {field: value})
    with pytest.raises(UserError, match=f"{field}={value}.*leave it unset"):
        check_config(config)
    check_config(from_json(to_json(config)))  # nor is that of a stored run, which must open


def test_a_decay_that_would_be_cut_short_is_refused():
    given = {"optimizer.schedule": "wsd", "optimizer.decay_fraction": 0.95}
    with pytest.raises(UserError, match="is 38 steps, and the warm-up leaves 36"):
        learning_rate(load_config("tiny", given))


def test_steps_beside_epochs_are_refused_on_the_command_line():
    with pytest.raises(UserError, match="set only one"):
        split_overrides(["--config.train.steps=5", "--config.train.epochs=1"])


def test_a_plan_does_not_replace_a_given_mesh(command, capsys):
    flags = "--config=gpt_1b", "--machine=sw26010pro", "--chips=2", "--config.mesh.data=8"
    with pytest.raises(SystemExit):
        command("plan", *flags)
    assert "mesh.data=8, but --chips=2 makes it 12" in capsys.readouterr().err


BASE = ModelConfig(2, 16, 2, seq_len=64, vocab_size=9, bias=True, experts=4, experts_per_token=2)


def beside_base(name, given):
    config = load_config(name, {"model.pretrained": "base"} | given)
    return with_pretrained_shape(config, from_scratch(BASE), "base")


@pytest.mark.parametrize("field", ["layers", "width", "heads", "bias", "seq_len"])
def test_our_default_is_refused_where_it_is_given_and_not_the_pretrained_models(field, tmp_path):
    value = getattr(ModelConfig, field)
    with pytest.raises(UserError, match=f"model.{field}={value}"):
        beside_base("finetune", {f"model.{field}": value})
    (tmp_path / "mine.json").write_text(json.dumps({"model": {field: value}}))
    with pytest.raises(UserError, match=f"model.{field}={value}"):
        beside_base(str(tmp_path / "mine.json"), {})


def test_an_option_of_the_block_must_be_the_pretrained_models():
    base = from_scratch(ModelConfig(family="nanochat", vocab_size=9))
    same = {"model.pretrained": "base", "model.rope_base": 1e4, "model.qk_norm": True}
    with_pretrained_shape(load_config("finetune", same), base, "base")
    with pytest.raises(UserError, match=r"model\.softcap=0\.0, but base has 15"):
        with_pretrained_shape(load_config("finetune", same | {"model.softcap": 0}), base, "base")


@pytest.mark.parametrize("preset", ["finetune", "shakespeare_char", "shakespeare_fast"])
def test_a_pretrained_model_decides_the_rest_in_silence(preset, caplog):
    model = beside_base(preset, {"model.layers": 2, "model.family": "gpt2"})
    assert (model.layers, model.width, model.seq_len, model.experts_per_token) == (2, 16, 64, 2)
    assert beside_base(preset, {"model.experts_per_token": 1}).experts_per_token == 1
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
