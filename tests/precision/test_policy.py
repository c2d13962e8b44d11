import json
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sunformer
from sunformer import Format, Policy
from sunformer.config.files import load_config
from sunformer.errors import UserError


@pytest.mark.parametrize(
    ("name", "value", "want"),
    [
        ("bfloat16", 1 + 2**-10, 1),
        ("float16", 1e-8, 0),
        ("float16", 7e4, np.inf),
        ("float16", 2**-24, 2**-24),
    ],
)
def test_rounding_really_happens_under_jit(name, value, want):
    def layer(x, kernel):
        return Format(name, name, name).linear(x, kernel).astype(jnp.float32)

    one, x = jnp.ones((1, 1)), jnp.full((1, 1), value)
    assert jax.jit(layer)(x, one).item() == want
    assert jax.jit(lambda g: jax.vjp(layer, one, one)[1](g)[0])(x).item() == want


@pytest.mark.parametrize(
    ("name", "want"),
    [("float8_e4m3", [1.125, 0, 448, np.nan]), ("float8_e5m2", [1, 2**-12, 448, 1024])],
)
def test_float8_gradients_are_rounded(name, want):
    pull_back = jax.vjp(Format(gradients=name).output, jnp.ones(4))[1]
    np.testing.assert_array_equal(jax.jit(pull_back)(jnp.array([1.1, 2**-12, 448, 1000]))[0], want)


def test_presets_follow_the_layers_type_and_later_rules_win():
    layers = ["token_embedding", "b/0/mlp_norm", "b/0/mlp/out", "b/0/mlp_residual", "head"]
    table = Policy("float16").resolve(layers)
    assert [layer for layer in layers if table[layer].compute == "float16"] == ["b/0/mlp/out"]
    assert {x.gradients for x in Policy("pure_float16").resolve(layers).values()} == {"float16"}
    rules = {"b/*": {"compute": "bfloat16"}, "*/out": {"compute": "float32", "weights": "float16"}}
    assert Policy("float16", rules).format("b/0/mlp/out") == Format(weights="float16")


def test_a_pattern_that_matches_nothing_lists_the_layers():
    tx = sunformer.with_policy(optax.sgd(1), Policy(rules={"mpl": {"compute": "float16"}}))
    with pytest.raises(UserError, match=r"'mpl' matches no layer; the layers are mlp, norm"):
        tx.init({"mlp": {"kernel": jnp.ones(1)}, "norm": {"gain": jnp.ones(1)}})


def test_a_policy_survives_its_file(tmp_path):
    rules = {'z"é': {"gradients": "float8_e4m3"}, "a": {"compute": "float32"}}
    policy = Policy("float16", rules, {"a": 64.0})
    policy.save(tmp_path / "p.json")
    assert Policy.load(tmp_path / "p.json") == policy
    assert policy != Policy("float16", dict(reversed(rules.items())), {"a": 64.0})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"preset": "fp16"}', "preset must be one of"),
        ('{"rules": {"a": {"compute": "float8_e4m3"}}}', "rule 'a': compute must be one of"),
        ('{"rules": {"a": "float16"}}', "rule 'a' must set some of"),
        ('{"rules": {"a": {}, "a": {}}}', "'a' appears twice"),
        ('{"scales": {"a": 0}}', "must be a positive number"),
        ('{"rule": {}}', "unknown field 'rule'"),
        ('{"format_version": 3}', "needs a newer sunformer"),
        ('{"preset": "float16",}', "line 1"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(UserError, match=f"p.json.*{re.escape(message)}"):
        Policy.load(tmp_path / "p.json")


def test_master_weights_keep_what_the_working_copy_cannot():
    policy, inner = Policy("pure_float16"), optax.adamw(1e-5)
    wide = {"embedding": {"table": jnp.ones((2, 3))}}
    grads = {"embedding": {"table": jnp.array([[1.0] * 3, [0.0] * 3])}}  # the second row is unused

    def after_100_steps(tx, params):
        def step(_, carry):
            updates, state = tx.update(grads, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, 100, step, (params, tx.init(wide)))

    params, state = after_100_steps(sunformer.with_policy(inner, policy), policy.cast(wide))
    want, _ = after_100_steps(inner, wide)
    chex.assert_trees_all_equal(sunformer.master_weights(state, params), want)
    chex.assert_trees_all_equal(params, policy.cast(want), strict=True)
    assert params["embedding"]["table"][0, 0] < 1
    assert {x.dtype.name for x in jax.tree.leaves(state)} == {"float32", "int32"}


def test_numpys_scalars_are_numbers(tmp_path):
    policy = sunformer.Policy("float16", scales={"mlp": np.float32(512), "head": np.int64(4)})
    policy.save(tmp_path / "p.json")
    assert sunformer.Policy.load(tmp_path / "p.json").scales == {"mlp": 512, "head": 4}

    x, size = np.eye(4, dtype=np.float32), np.int64(2)
    np.testing.assert_array_equal(sunformer.linear(x, x, tiles=(size, size)), x)
    loss = sunformer.linear_cross_entropy(0 * x, x, np.arange(4), chunk=size)
    assert loss == pytest.approx(4 * np.log(4))
    config = load_config("tiny", {"train.steps": size, "model.dropout": np.float32(0.5)})
    assert json.dumps([config.train.steps, config.model.dropout]) == "[2, 0.5]"
