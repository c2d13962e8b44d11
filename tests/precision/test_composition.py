"""Our transformations among optax's own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sunformer

HALF = sunformer.Format("float16", "float16", "float16")
PARAMS = {"mlp": {"kernel": jnp.ones((2, 1))}, "other": {"kernel": jnp.ones((3, 5))}}


def loss(params, x, scales, marked=True):
    def mlp(x):
        return HALF.linear(x, params["mlp"]["kernel"], scale=scales["mlp"])

    return (sunformer.branch(mlp, scales["mlp"]) if marked else mlp)(x).sum()


def test_multi_steps_inside_drops_a_bad_micro_batch_and_outside_is_refused():
    inner = optax.MultiSteps(sunformer.with_policy(optax.sgd(1.0), "float16"), 2)
    optimizer = sunformer.with_loss_scaling(inner, branches=["mlp"])

    @jax.jit
    def step(state, x):
        _, grads, stats = sunformer.value_and_grad(loss)(PARAMS, optimizer.scales(state), x)
        return optimizer.update(grads, state, PARAMS, stats=stats)

    state = optimizer.init(PARAMS)
    for x in ([1, 2], [np.inf, 0], [3, 4]):
        updates, state = step(state, jnp.array([x], jnp.float32))
    np.testing.assert_array_equal(updates["mlp"]["kernel"], [[-2], [-3]])
    with pytest.raises(ValueError, match="put it inside with_loss_scaling"):
        optimizer.scales(optax.MultiSteps(optimizer, 2).init(PARAMS))


def test_a_layer_that_reports_is_no_marker():
    optimizer = sunformer.with_loss_scaling(optax.sgd(1.0), branches=["mlp"])
    scales = optimizer.scales(optimizer.init(PARAMS))
    with pytest.raises(ValueError, match="has none for mlp"):
        sunformer.value_and_grad(loss)(PARAMS, scales, jnp.ones((1, 2)), marked=False)


def test_master_weights_under_a_mask_and_a_ring():
    with_policy = sunformer.with_policy(optax.sgd(2**-14), "float16")
    masked, params = optax.masked(with_policy, {"mlp": True, "other": False}), PARAMS
    _, state = masked.update(params, masked.init(params), params)
    masters = sunformer.master_weights(state, params)
    assert [x["kernel"][0, 0] for x in masters.values()] == [1 - 2**-14, 1]

    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    with pytest.raises(ValueError, match="unshard_state"):
        sunformer.master_weights(
            sunformer.ring_sharded(with_policy, "data").init_on(mesh, params), params
        )
    accumulating = optax.MultiSteps(optax.sgd(1.0), 2)
    with pytest.raises(ValueError, match="clip each micro-batch"):
        sunformer.ring_sharded(accumulating, "data", max_grad_norm=1).init_on(mesh, params)
