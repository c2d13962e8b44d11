"""Number formats of a user's own: in a matmul, in calibration and in a run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sunformer
from sunformer import Policy, UserError, register_format
from sunformer.checkpoints.workdir import read_metrics

RNG = np.random.default_rng(0)
X, KERNEL, DY = (RNG.standard_normal(x, "f") for x in ((24, 16), (16, 8), (24, 8)))


def three_bits(x):
    scale = abs(x).max(1, keepdims=True) / 3 + 1e-30
    return (x / scale).round() * scale


def stochastic(x, key):
    return jnp.floor(x + jax.random.uniform(key, x.shape))


register_format("three_bits", three_bits)
register_format("stochastic", stochastic)


@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_each_matmul_rounds_both_operands_along_its_summed_axis(backend):
    def layer(x, kernel, bias):
        return sunformer.linear(x, kernel, bias, products=("three_bits",) * 3, backend=backend)

    y, pull_back = jax.vjp(layer, X, KERNEL, jnp.ones(8))
    pairs = (X, KERNEL.T), (DY, KERNEL), (X.T, DY.T)
    forward, *backward = (three_bits(a) @ three_bits(b).T for a, b in pairs)
    for got, want in zip((y, *pull_back(DY)), (forward + 1, *backward, DY.sum(0)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_the_key_is_new_for_each_input_so_rounding_a_frozen_weight_is_unbiased():
    def rounded_weight(n):
        x = jnp.stack([jnp.ones(1), n[None]])
        return sunformer.linear(x, jnp.full((1, 1), 0.25), products=("stochastic", None, None))[0]

    draws = jax.jit(lambda: jax.lax.map(rounded_weight, jnp.arange(1000.0)))
    np.testing.assert_array_equal(draws(), draws())
    assert set(np.unique(draws())) == {0, 1}
    assert draws().mean() == pytest.approx(0.25, abs=0.05)


def test_a_format_that_clips_hides_no_overflow_and_a_new_function_replaces_the_old():
    layer = jax.jit(lambda x: sunformer.linear(x, jnp.ones((1, 1)), products=("edited",) * 3))
    register_format("edited", lambda x: x.clip(-2, 2))
    np.testing.assert_array_equal(layer(jnp.array([[9], [jnp.inf]])), [[2], [np.nan]])
    register_format("edited", lambda x: x.clip(-3, 3))
    assert layer(jnp.array([[9], [jnp.inf]]))[0] == 3


def test_calibration_keeps_it_where_it_is_within_the_budget():
    def loss(w, x):
        return jnp.sin(x @ w["smooth"] + x.at[:, 0].set(99) @ w["spiky"]).sum()

    weights = {"smooth": KERNEL, "spiky": KERNEL * (np.arange(16) > 0)[:, None]}
    found = sunformer.calibrate(loss, weights, [jnp.array(X)], dtype="three_bits", budget=0.6)
    assert found.policy.format("smooth").forward == "three_bits"
    assert "forward is off by" in found.promoted["spiky"]
    assert "three_bits is simulated" in str(found)


@pytest.mark.slow
def test_a_run_watches_it_says_that_it_is_simulated_and_refuses_an_edit(
    small_config, tmp_path, caplog
):
    rules = {"blocks/*/mlp": {"forward": "mine"}}
    config = small_config(train__eval_every=10)
    register_format("mine", three_bits)
    with caplog.at_level("INFO", "sunformer"):
        sunformer.train(config, tmp_path / "run", policy=Policy("int8", rules))
    assert "mine is simulated" in caplog.text
    assert "mine's error is" in caplog.text
    last = read_metrics(tmp_path / "run")[-1]
    assert set(last["mine_error"]) == {"blocks/0/mlp/hidden", "blocks/0/mlp/out"}
    assert min(last["mine_error"].values()) > 5 * max(last["int8_error"].values())
    register_format("mine", stochastic)
    with pytest.raises(UserError, match="whose format mine computed something else"):
        sunformer.train(None, tmp_path / "run", overrides={"train.steps": 12})


def test_a_policy_imports_only_a_trusted_module(tmp_path, monkeypatch):
    (tmp_path / "their_formats.py").write_text("def halved(x):\n    return x / 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="set SUNFORMER_TRUST=their_formats"):
        Policy("their_formats:halved")
    monkeypatch.setenv("SUNFORMER_TRUST", "their_formats")
    y = Policy.load("their_formats:halved").format("layer").linear(X, KERNEL)
    np.testing.assert_allclose(y, X @ KERNEL / 4, atol=1e-5)


def test_mistakes_are_named():
    with pytest.raises(UserError, match="one of sunformer's formats"):
        register_format("int8", three_bits)
    with pytest.raises(UserError, match="register_format has added; got 'mxfp5'"):
        Policy(rules={"*": {"forward": "mxfp5"}})
    with pytest.raises(UserError, match=r"must take \(x\) or \(x, key\)"):
        register_format("keyed", lambda x, rng: x)
    register_format("flat", jnp.ravel)
    with pytest.raises(UserError, match="must return its operand's shape"):
        sunformer.linear(X, KERNEL, products=("flat", None, None))
