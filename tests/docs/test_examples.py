"""Runs the examples in the docs, as they are printed there."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import sunformer
from sunformer.checkpoints.workdir import read_metrics
from sunformer.jobs.settings import config_for
from sunformer.jobs.train import train

ROOT = Path(__file__).parents[2]


def example(page, heading, language="python"):
    section = (ROOT / page).read_text(encoding="utf-8").split(f"# {heading}\n")[1]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def run(page, heading):
    names = {"__name__": __name__}
    exec(example(page, heading), names)
    return names


def test_a_linen_model_with_scan_and_remat():
    names = run("docs/precision.md", "In your own model")
    assert names["loss"] < 0.05
    scales = names["tx"].metrics(names["state"])["scale"]
    assert list(scales) == ["global", "mlp/0", "mlp/1", "mlp/2", "mlp/3"]
    assert min(scales[f"mlp/{n}"] for n in range(4)) > 2**10 > scales["global"] == 1


def test_accelerate_prints_the_table_that_is_shown(capsys):
    with jax.numpy_rank_promotion("allow"):  # Flax's own layers need it
        run("docs/accelerate.md", "One line for your own model")
    assert capsys.readouterr().out in (ROOT / "docs/accelerate.md").read_text(encoding="utf-8")


def test_a_format_of_ones_own():
    y = run("docs/formats.md", "Number formats of your own")["y"]
    np.testing.assert_allclose(y, np.tanh(1), atol=0.05)


def test_the_ring_in_an_nnx_optimizer():
    bias = run("docs/optimizer.md", "With `nnx.Optimizer`")["model"].bias[...]
    np.testing.assert_allclose(bias, 1, atol=0.1)


def test_local_steps_in_ones_own_loop():
    kernels = run("docs/local_steps.md", "In your own loop")["final"]["kernel"]
    np.testing.assert_array_equal(kernels[0], kernels[-1])


def test_a_train_state_loop():
    names = run("docs/optimizer.md", "In your own loop")
    assert names["loss"] < 0.05
    assert names["state"].opt_state.inner_state[0].mu["params"]["layers_0"]["bias"].shape == (12, 3)


def test_attention_and_the_other_ops():
    assert run("docs/attention.md", "Attention")["out"].shape == (2, 512, 8, 64)
    with jax.numpy_rank_promotion("allow"):  # Flax's own layers need it
        assert run("docs/attention.md", "In Flax")["out"].shape == (2, 16, 32)
    assert run("docs/attention.md", "Mask and score functions")["gradient"].all()
    assert run("docs/speed.md", "The fused ops")["grads"]["kernel"].any()


def test_a_back_end_of_ones_own():
    np.testing.assert_allclose(run("docs/backends.md", "Your own")["y"], 0.731059, rtol=1e-5)


@pytest.mark.slow
def test_training_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list(run("docs/python.md", "Training from Python")["losses"]) == [0, 10, 20, 30]
    run("docs/python.md", "Hooks")
    assert read_metrics(tmp_path / "runs/norms")[-1]["norm"]["token_embedding/table"] > 0
    assert 0 < run("docs/python.md", "An objective")["summary"]["val_z"] < 40


@pytest.mark.slow
def test_distillation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summary = run("docs/tasks.md", "Another loss on text, and frozen models")["summary"]
    assert summary["val_loss"] < read_metrics(tmp_path / "runs/student")[0]["val_loss"] - 0.5


@pytest.mark.hub
def test_search_by_embeddings(on_the_hub):
    on_the_hub("sentence-transformers/all-MiniLM-L6-v2")
    names = run("docs/embeddings.md", "Vectors")
    assert (names["best"], names["documents"].shape) == (0, (2, 384))


def test_the_config_of_a_larger_run(tmp_path):
    (tmp_path / "a.toml").write_text(example("docs/pretraining.md", "Pretraining", "toml"))
    config = config_for(tmp_path / "a.toml", tmp_path / "run", None)
    assert config.data.mixture == "corpus:stdlib=3,corpus:tinyshakespeare=1"
    assert config.optimizer.rate_multipliers == "token_embedding=3"


def test_a_policy_file(tmp_path):
    (tmp_path / "p.json").write_text(example("docs/precision.md", "Policies", "json"))
    policy = sunformer.Policy.load(tmp_path / "p.json")
    assert policy.format("blocks/1/mlp/out") == sunformer.Format(
        "float32", "float32", "float8_e5m2"
    )


@pytest.mark.slow
def test_a_rule_and_a_collective_named_in_a_config(small_config, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    rule = example("docs/precision.md", "Your own scaling rule").replace("200", "4")
    (tmp_path / "backoff.py").write_text(rule)
    (tmp_path / "direct.py").write_text(example("docs/optimizer.md", "Your own collective"))
    own = {"precision__rule": "backoff:Backoff", "optimizer__collective": "direct:Direct"}
    summary = train(small_config(**own, precision__policy="float16", mesh__data=2), tmp_path / "a")
    scales = [record["scale"]["blocks/0/mlp"] for record in read_metrics(tmp_path / "a")]
    np.testing.assert_array_equal(np.log2(scales), [10] * 4 + [11] * 4 + [12] * 3)
    plain = train(small_config(), tmp_path / "b")
    assert summary["val_loss"] == pytest.approx(plain["val_loss"], abs=1e-3)
    assert json.loads((tmp_path / "a/summary.json").read_text())["collective"] == "direct:Direct"
