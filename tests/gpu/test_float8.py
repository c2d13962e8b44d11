"""float8 by layer: only where a table says that it pays, and within the budget of error."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sunformer
from sunformer import Policy
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.jobs import precision
from sunformer.jobs.prepare import prepare
from sunformer.precision import float8_layers
from sunformer.precision.error_observers import LayerErrors, Shape
from sunformer.precision.float8_layers import LayerTimes
from sunformer.precision.formats import PRODUCTS
from sunformer.training import float8_guard, guard

TIMES = [
    LayerTimes(8, 16, 64, 1.0, 1.1),
    LayerTimes(32, 16, 64, 4000.0, 2000.0),
    LayerTimes(32, 64, 16, 1.1, 1.0),
]
RNG = np.random.default_rng(0)
WEIGHTS = {
    name: RNG.standard_normal(shape, "f") / 4
    for name, shape in {"up": (16, 64), "down": (64, 16), "last": (16, 64)}.items()
}
X = RNG.standard_normal((2, 32, 16), "f")


def loss(w, x):
    return jnp.sin(jnp.tanh(x @ w["up"]) @ w["down"] @ w["last"]).sum()


@pytest.fixture
def measured(pretend, monkeypatch, tmp_path):
    """A card that has `TIMES` in the table, as `make gpu` writes it."""
    pretend()
    (path := tmp_path / "times.json").write_text(
        json.dumps(float8_layers.table_with("a card", TIMES))
    )
    monkeypatch.setattr(float8_layers, "TABLE", path)


@pytest.mark.parametrize(
    ("shape", "seconds"),
    [
        ((32, 16, 64), 2000),
        ((64, 16, 64), 4000),
        ((31, 16, 64), 0),
        ((4, 16, 64), 0),
        ((32, 64, 16), 0),
        ((64, 32, 128), 0),
    ],
)
def test_it_pays_only_where_it_was_measured_to(measured, shape, seconds):
    assert float8_layers.saving(*shape) == seconds


@pytest.mark.parametrize(("card", "matmuls"), [("measured", 3), ("unknown", 0)])
def test_accelerate_gives_float8_to_the_layers_in_which_it_pays(
    request, pretend, lower, card, matmuls
):
    request.getfixturevalue(card) if card == "measured" else pretend()
    fast = sunformer.accelerate(lambda w, x: jnp.tanh(x @ w["up"]) @ w["down"])
    weights = {name: WEIGHTS[name] for name in ("up", "down")}
    table = fast.explain(weights, X)
    assert (table.count("float8"), table.count("int8")) == (matmuls, 0)
    text = lower(jax.grad(lambda w, x: fast(w, x).sum()), weights, X)
    assert bool(re.search("xf8E5M2>", text)) == bool(matmuls)


def test_calibration_promotes_a_layer_whose_values_underflow(monkeypatch):
    monkeypatch.setattr(float8_layers, "measured_times", lambda: TIMES)
    x = X.copy()
    x[0, 1, 0] = 1e7  # in a row that the sample may lack
    found = sunformer.calibrate(loss, WEIGHTS, [x], dtype="float8")
    assert list(found.promoted) == ["up"]
    formats = [found.policy.linear_format(name).operands for name in WEIGHTS]
    assert formats == [("bfloat16",) * 3, ("bfloat16",) * 3, ("float8",) * 3]
    errors = map(float, re.findall(r"([\d.]+)%", re.search("^last.*", str(found), re.M)[0]))
    assert list(errors) == pytest.approx([3.7, 5.9, 5.9], abs=1)


def test_a_layer_is_promoted_once_its_error_has_grown():
    def off_by(error):
        return LayerErrors(Shape(1, 1, 1, False), {x: {"float8": error} for x in PRODUCTS})

    policy = float8_guard.promoted(Policy("float8"), {"a": off_by(0.1), "b": off_by(0.2)}, 100)
    assert [policy.format(x).operands[0] for x in "ab"] == ["float8", "bfloat16"]


@pytest.mark.parametrize(
    ("changes", "takes_float8"),
    [
        ({}, True),
        ({"boost": "O1"}, False),
        ({"precision__policy": "bfloat16"}, False),
        ({"model__feed_forward": 48}, False),
        ({"model__lora_rank": 2}, False),
    ],
)
def test_a_run_takes_it_where_it_pays(measured, small_config, monkeypatch, changes, takes_float8):
    monkeypatch.setattr(precision, "LEAST_WIDTH", 0)
    chosen = precision.automatic_policy(prepare(small_config(**changes)))
    assert chosen == ({"precision.policy": "float8"} if takes_float8 else {})


@pytest.mark.slow
def test_a_run_calibrates_its_layers_and_resumes_with_them(small_config, monkeypatch, tmp_path):
    monkeypatch.setattr(float8_layers, "measured_times", lambda: TIMES)
    monkeypatch.setattr(precision, "LEAST_WIDTH", 0)
    monkeypatch.setattr(guard, "CHECK_EVERY", 2)
    for steps in (2, 4):
        sunformer.train(small_config(train__steps=steps), tmp_path / "run")
        saved = Checkpoints(tmp_path / "run").load(steps).info["policy"]
        policy = Policy(saved["preset"], saved["rules"])
        layers = "mlp/hidden", "mlp/out", "attention/qkv"
        assert [policy.format(f"blocks/0/{x}").forward for x in layers] == ["float8", None, None]
        monkeypatch.setattr(float8_layers, "measured_times", list)  # as on another card
    errors = read_metrics(tmp_path / "run")[-1]["float8_error"]
    assert 0.02 < errors["blocks/0/mlp/hidden"] < float8_layers.BUDGET
