"""The update rules and schedules that a config names, in whole runs."""

import chex
import jax
import numpy as np
import optax
import pytest

from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.config.files import updated
from sunformer.errors import UserError
from sunformer.jobs.train import train
from sunformer.training.groups import decays_of
from sunformer.training.update_rules import learning_rate, update_rule

NOISY = optax.chain(optax.add_noise(1e-6, 0.5, key=0), optax.sgd(0.1))  # its state has a key
RING = {"mesh__data": 2, "optimizer__collective": "ring"}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", [1 / 101, 1, 0.868198, 0.1]),
        ("linear", [1 / 101, 1, 0.775, 0.1]),
        ("constant", [1 / 101, 1, 1, 1]),
        ("wsd", [1 / 101, 1, 1, 0.1]),
    ],
)
def test_schedules(small_config, schedule, rates):
    settings = {"optimizer__learning_rate": 1.0, "optimizer__schedule": schedule}
    rate = learning_rate(small_config(train__steps=2000, **settings))
    assert [float(rate(step)) for step in (0, 100, 575, 2000)] == pytest.approx(rates, rel=1e-5)
    if schedule == "wsd":
        assert [float(rate(step)) for step in (1600, 1800)] == pytest.approx([1, 0.55])
    assert learning_rate(small_config(train__steps=1, **settings))(0) == 1


def first_updates(config, grads):
    rule, _ = update_rule(config, decays_of(config.optimizer, []))
    params = jax.tree.map(np.ones_like, grads)
    return jax.jit(lambda: rule.update(grads, rule.init(params), params)[0])()


@pytest.mark.parametrize("name", ["adamw", "lion", "sgd", "adafactor", "muon"])
def test_each_rule_descends_and_decays_only_matrices(small_config, name):
    grads = {"kernel": np.ones((2, 2), "f"), "gain": np.ones(2, "f"), "bias": np.ones((2, 2), "f")}
    same = {"optimizer__name": name, "optimizer__learning_rate": 0.5, "optimizer__warmup_steps": 0}
    plain, decayed = (
        first_updates(small_config(**same, optimizer__weight_decay=x), grads) for x in (0.0, 0.2)
    )
    assert all((x < 0).all() for x in plain.values())
    chex.assert_trees_all_close(decayed, plain | {"kernel": plain["kernel"] - 0.1}, rtol=1e-6)


def test_muon_leaves_embeddings_and_the_head_to_adam(small_config):
    hidden = {"blocks/0/mlp/out/kernel": (16, 4), "blocks/1/mlp/hidden/kernel": (3, 4, 16)}
    others = ["token_embedding/table", "head/projection/table", "head/dense/kernel", "mlp/out/bias"]
    rng, shapes = np.random.default_rng(0), hidden | dict.fromkeys(others, (16, 4))
    grads = {name: rng.standard_normal(shape, "f") for name, shape in shapes.items()}
    same = {"optimizer__learning_rate": 1.0, "optimizer__warmup_steps": 0}
    config = small_config(**same, optimizer__name="muon", optimizer__weight_decay=0.0)
    stack = first_updates(config, grads)[name := "blocks/1/mlp/hidden/kernel"]
    np.testing.assert_allclose(stack, -np.sign(grads[name]), rtol=1e-4)  # as Flax's (D, H, E)
    updates = first_updates(updated(config, {"model.experts": 3}), grads)
    for name in others:
        np.testing.assert_allclose(updates[name], -np.sign(grads[name]), rtol=1e-4)
    for name in hidden:  # five Newton-Schulz steps leave singular values from 0.68 to 1.2
        values = np.linalg.svd(updates[name], compute_uv=False) / (0.2 * 16**0.5)
        assert 0.65 < values.min() < values.max() < 1.25


def test_a_named_function_gets_the_schedule(small_config):
    same = {"optimizer__learning_rate": 0.5, "optimizer__warmup_steps": 0}
    assert first_updates(small_config(**same, optimizer__name="optax:sgd"), np.ones(1, "f")) == -0.5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adam", "must be adamw, lion, sgd, adafactor, muon or module:name; got 'adam'"),
        ("math:pi", "must be an optax transformation"),
        ("builtins:repr", "the result of optimizer.name='builtins:repr' must be"),
        ("optax:identity", "must take the learning rate's schedule alone"),
    ],
)
def test_a_bad_name_is_refused(small_config, name, message):
    with pytest.raises(UserError, match=message):
        first_updates(small_config(optimizer__name=name), {})


@pytest.mark.parametrize("mesh", [{"mesh__tensor": 2}, {"mesh__data": 2, "mesh__fsdp": True}])
def test_split_weights_need_an_element_wise_optimizer(small_config, tmp_path, mesh):
    with pytest.raises(UserError, match="needs whole tensors"):
        train(small_config(optimizer__name="adafactor", **mesh), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("adafactor", RING),
        pytest.param(
            "muon",
            {"mesh__data": 2, "mesh__expert": 2, "mesh__sequence": 2},
            marks=pytest.mark.full,
        ),
        pytest.param("adafactor", {"mesh__data": 3, "mesh__sequence": 2}, marks=pytest.mark.full),
        pytest.param("muon", RING | {"optimizer__offload": True}, marks=pytest.mark.full),
        ("lion", {"mesh__data": 2, "mesh__tensor": 2, "mesh__fsdp": True}),
        pytest.param("optax:adam", {"mesh__data": 2, "mesh__tensor": 2}, marks=pytest.mark.full),
        (f"{__name__}:NOISY", RING),
    ],
)
@pytest.mark.slow
def test_a_run_on_a_mesh_equals_one_device_and_resumes_there(small_config, tmp_path, name, mesh):
    same = {"optimizer__name": name, "optimizer__schedule": "constant", "checkpoint__every": 2}
    same |= {"optimizer__warmup_steps": 0, "model__experts": mesh.get("mesh__expert")}
    train(small_config(**same, train__steps=6), tmp_path / "one")
    for steps, devices in ((2, {}), (4, mesh), (6, {})):
        train(small_config(**same, **devices, train__steps=steps), tmp_path / "moved")
    got, want = (Checkpoints(tmp_path / x).load(6).arrays for x in ("moved", "one"))
    chex.assert_trees_all_close(got, want, rtol=1e-3, atol=2e-5)
    losses = (
        [x["loss"] for x in read_metrics(tmp_path / run) if "loss" in x] for run in ("moved", "one")
    )
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_another_optimizer_does_not_resume_and_nothing_is_lost(command, version2, capsys):
    def files():
        kept = (x for x in version2.rglob("*") if x.is_file() and x.name != ".lock")
        return {path: path.read_bytes() for path in kept}

    before = files()
    flags = "--workdir=version2", "--config.data.path=squares.csv", "--config.train.steps=24"
    with pytest.raises(SystemExit):
        command("train", *flags, "--config.optimizer.name=lion")
    assert "holds another optimizer's state" in capsys.readouterr().err
    assert files().items() >= before.items()
