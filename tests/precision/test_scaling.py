import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sunformer
from sunformer import Format, HeadroomRule, Policy

HALF = Format("float16", "float16", "float16")
PARAMS = {"a": jnp.ones((1, 1)), "b": jnp.ones((1, 1))}


def loss_fn(params, sizes, scales, x=1.0):
    """Two float16 branches side by side, whose true gradients are `sizes`."""

    def layer(name, x):
        return HALF.linear(x, params[name], scale=scales[name])

    x = jnp.full((1, 1), x)
    outputs = (sunformer.branch(functools.partial(layer, n), scales[n])(x).sum() for n in "ab")
    # The value stays finite whatever the gradient is.
    return sum(times_in_the_backward_pass(y, size) for y, size in zip(outputs, sizes, strict=True))


@jax.custom_vjp
def times_in_the_backward_pass(y, size):
    return y


times_in_the_backward_pass.defvjp(lambda y, size: (y, size), lambda size, g: (g * size, None))


def scaled(inner, mode="layer", starts=None, **options):
    policy = Policy("float16", scales=starts or {})
    return sunformer.with_loss_scaling(inner, mode, branches=["a", "b"], policy=policy, **options)


def run(tx, steps, carry=None, **options):
    """Takes a step for each entry of `steps`: the two true gradients, for each micro-batch."""

    def step(carry, pieces):
        params, state = carry
        differentiate = sunformer.value_and_grad(functools.partial(loss_fn, **options))
        parts = [differentiate(params, tx.scales(state), sizes) for sizes in pieces]
        _, grads, stats = functools.reduce(optax.tree.add, parts)
        updates, state = tx.update(grads, state, params, stats=stats)
        return (optax.apply_updates(params, updates), state), None

    steps = jnp.array(steps, jnp.float32).reshape(len(steps), -1, 2)
    return jax.lax.scan(step, carry or (PARAMS, tx.init(PARAMS)), steps)[0]


def log2_scales(tx, state):
    return [np.log2(x).item() for x in tx.metrics(state)["scale"].values()]


def test_a_silent_layer_stops_at_a_ceiling_and_recovers():
    tx = scaled(optax.sgd(1e-3), rule=HeadroomRule(growth=1))
    carry = run(tx, [[0, 1]] * 300)
    assert log2_scales(tx, carry[1]) == [0, 32, 13]
    params, state = run(tx, [[1, 1]] * 3, carry)
    assert state.skipped_steps == 1
    assert params["a"].item() == pytest.approx(1 - 2e-3)


def test_an_overflow_lowers_only_its_own_scale():
    tx = scaled(optax.sgd(1))
    params, state = run(tx, [[1e3, 1]])
    _, a, b = log2_scales(tx, state)
    assert a < 10 == b
    assert tx.metrics(state)["overflows"] == {"global": 0, "a": 1, "b": 0}
    assert tx.explain(state) == "backward overflow in a"
    chex.assert_trees_all_equal(params, PARAMS)


def test_an_overflow_does_not_spread_to_the_branches_below():
    def stacked(params, scales):
        x = jnp.ones((1, 1))
        for name in "ab":
            layer = functools.partial(HALF.linear, kernel=params[name], scale=scales[name])
            x += sunformer.branch(layer, scales[name])(x)
        return x.sum()

    tx = scaled(optax.sgd(1), starts={"b": 2**20})
    state = tx.init(PARAMS)
    _, grads, stats = sunformer.value_and_grad(stacked)(PARAMS, tx.scales(state))
    state = tx.update(grads, state, PARAMS, stats=stats)[1]
    assert tx.metrics(state)["overflows"] == {"global": 0, "a": 0, "b": 1}


@pytest.mark.parametrize("mode", ["none", "global", "layer"])
def test_a_skipped_step_leaves_no_trace(mode):
    tx = scaled(optax.adamw(optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 5)), mode)
    (got, skipped), (want, clean) = (
        run(tx, [[1, 2], [np.inf, 1], [3, 4]]),
        run(tx, [[1, 2], [3, 4]]),
    )
    chex.assert_trees_all_equal((got, skipped.inner_state), (want, clean.inner_state))
    assert (skipped.skipped_steps, clean.skipped_steps) == (1, 0)


def test_clipping_sees_true_gradients():
    tx = scaled(
        optax.chain(optax.clip_by_global_norm(1), optax.sgd(1)), starts={"a": 2**4, "b": 2**12}
    )
    params, _ = run(tx, [[3, 4]])
    assert [1 - x.item() for x in params.values()] == pytest.approx([0.6, 0.8])
    _, grads, _ = sunformer.value_and_grad(loss_fn)(PARAMS, tx.scales(tx.init(PARAMS)), (3.0, 4.0))
    assert optax.tree.norm(grads) == 5


def test_one_bad_micro_batch_drops_the_step_once():
    tx, good = scaled(optax.sgd(1 / 8)), [[1, 1]] * 4
    carry = params, state = run(tx, [[[1, 1], [100, 1], [1, 1], [1, 1]]])  # 100 * 2**10 is inf
    chex.assert_trees_all_equal(params, PARAMS)
    assert tx.metrics(state)["overflows"]["a"] == 1
    assert log2_scales(tx, state)[1] < 10
    params, state = run(tx, [good], carry)
    assert (params["a"].item(), state.skipped_steps, state.skipped_in_a_row) == (0.5, 1, 0)


def test_a_shared_value_is_unscaled_in_each_use():
    def shared(params, scales):
        uses = (sunformer.branch(lambda: HALF.output(params["a"]), scales[n])() for n in "ab")
        return (params["a"] + 2 * next(uses) + 4 * next(uses)).sum()

    tx = scaled(optax.sgd(1), starts={"a": 2**4, "b": 2**12})
    _, grads, _ = jax.jit(sunformer.value_and_grad(shared))(PARAMS, tx.scales(tx.init(PARAMS)))
    assert grads["a"].item() == 7


def test_a_forward_overflow_is_named_and_moves_no_scale():
    tx = scaled(optax.sgd(1))
    weights = PARAMS | {"b": jnp.full((1, 1), 1e3)}
    params, state = run(tx, [[1, 1]] * 30, (weights, tx.init(weights)), x=100.0)
    chex.assert_trees_all_equal(params, weights)
    assert log2_scales(tx, state) == [0, 10, 10]
    assert tx.explain(state).startswith("forward overflow in b,")
    assert tx.explain(state).endswith('"b": {"compute": "float32"}')


@pytest.mark.parametrize(("mode", "flushed"), [("none", 1), ("global", 1), ("layer", 0)])
def test_only_a_scale_per_branch_saves_gradients_of_very_different_size(mode, flushed):
    tx = scaled(optax.sgd(0), mode)
    _, state = run(tx, [[2**10, 2**-35]] * 5)
    assert tx.metrics(state)["flushed"] == {"global": 0, "a": 0, "b": flushed}


def test_under_one_step_in_100_is_skipped_at_48_branches():
    def many(params, sizes, scales):
        def one(scale, size):
            layer = functools.partial(HALF.output, scale=scale)
            return times_in_the_backward_pass(sunformer.branch(layer, scale)(params), size)

        return jax.vmap(one)(scales["all"], sizes).sum()

    def step(state, sizes):
        _, grads, stats = sunformer.value_and_grad(many)(jnp.ones(()), tx.scales(state), sizes)
        state = tx.update(grads, state, stats=stats)[1]
        return state, state.skipped_in_a_row > 0

    # Sizes over 20 doublings, each with noise of 0.8 doublings and a slow drift.
    rng, tx = (
        np.random.default_rng(0),
        sunformer.with_loss_scaling(optax.sgd(1), branches={"all": 48}),
    )
    noise = 0.8 * rng.normal(size=(2100, 48)) + 0.03 * rng.normal(size=(2100, 48)).cumsum(0)
    sizes = np.float32(2 ** (rng.uniform(-15, 5, 48) + noise))
    state, skipped = jax.lax.scan(step, tx.init(jnp.ones(())), sizes)
    assert skipped[100:].mean() < 0.01
    assert (
        np.array(log2_scales(tx, state)[1:]) + np.log2(sizes[-1])
    ).min() > 6  # and not by hiding


def test_a_global_scale_needs_no_change_to_the_model():
    def plain(params):
        return 2.0**-30 * params["a"].astype(jnp.float16).astype(jnp.float32).sum()

    tx = sunformer.with_loss_scaling(optax.sgd(1))
    _, grads, _ = sunformer.value_and_grad(plain)(PARAMS, tx.scales(tx.init(PARAMS)))
    assert (tx.mode, grads["a"].item(), jax.grad(plain)(PARAMS)["a"].item()) == (
        "global",
        2**-30,
        0,
    )


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="needs markers"):
        sunformer.with_loss_scaling(optax.sgd(1), "layer")
    tx = scaled(optax.sgd(1))
    state = tx.init(PARAMS)
    with pytest.raises(ValueError, match="the model has none for a, b"):
        sunformer.value_and_grad(lambda p, scales: p["a"].sum())(PARAMS, tx.scales(state))
    with pytest.raises(ValueError, match="stats=stats"):
        tx.update(PARAMS, state, PARAMS)
