"""`sunformer.local_steps`, against DiLoCo in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import sunformer
from sunformer.ops import wire
from sunformer.trees import stack_of_one, unstacked
from tests.parallel.test_optimizer import make_mesh, random_tree, scanned

RATE, MOMENTUM = 0.7, 0.5
OUTER = {"outer_learning_rate": RATE, "outer_momentum": MOMENTUM}


def run(tx, mesh, params, grads):
    """Returns each device's weights, shared weights and final ones. `grads` are by device."""

    def local(grads):
        own, state = scanned(tx, params, tx.init(params), unstacked(grads))
        return stack_of_one((own, state.shared, tx.finish(state, own)))

    split = P(mesh.axis_names)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    return jax.device_get(jax.jit(mapped)(grads))


def diloco(start, grads, period):
    """With SGD inside and one fragment, whose outer step reaches the groups a period later."""
    own, shared = np.stack([start] * len(grads)), start
    momentum = correction = 0
    for step in range(1, grads.shape[1] + 1):
        own = own - grads[:, step - 1]
        if step % period == 0:
            own = own + correction
            moved = own - shared
            momentum = MOMENTUM * momentum + moved.mean(0)
            outer = RATE * (moved.mean(0) + MOMENTUM * momentum)
            shared, correction = shared + outer, outer - moved
    return own, shared, (own + correction).mean(0)


def test_it_is_diloco():
    params, grads = random_tree(), random_tree(3, 11, seed=1)
    tx = sunformer.local_steps(optax.sgd(1), "data", 3, fragments=1, transport="float32", **OUTER)
    got = run(tx, make_mesh(3), params, grads)
    for name in params:
        for actual, wanted in zip(got, diloco(params[name], grads[name], 3), strict=True):
            np.testing.assert_allclose(*np.broadcast_arrays(actual[name], wanted), atol=2e-5)


def test_each_value_is_exchanged_once_a_period_and_a_group_shares_the_sending():
    params, grads = {"w": np.zeros((7, 9), "f")}, {"w": -np.ones((4, 13, 7, 9), "f")}
    inner = sunformer.ring_sharded(optax.sgd(1), "inner")
    plain = {"outer_learning_rate": 1, "outer_momentum": 0, "transport": "float32"}
    tx = sunformer.local_steps(inner, ("outer", "inner"), 7, fragments=3, **plain)
    own, shared, final = run(tx, make_mesh(2, 2), params, grads)
    assert set(shared["w"].ravel()) == {7, 10, 12}  # the last steps that each fragment left at
    np.testing.assert_array_equal([own["w"], final["w"]], 13)


@pytest.mark.parametrize("policy", ["float32", "bfloat16"])
def test_what_4_bits_leave_out_is_sent_later(policy):
    step = np.random.default_rng(0).standard_normal((2, 1, 16, 32), "f") / 64
    params = sunformer.Policy(policy).cast({"layer": {"kernel": jnp.zeros((16, 32))}})
    grads = {"layer": {"kernel": np.repeat(step, 60, 1)}}  # so that the errors would add up
    inner = sunformer.with_policy(optax.sgd(1), policy)
    tx = sunformer.local_steps(inner, "data", 2, outer_learning_rate=1, outer_momentum=0)
    final = run(tx, make_mesh(2), params, grads)[2]["layer"]["kernel"]
    np.testing.assert_array_equal(final[0], final[1])
    assert 0 < abs(final[0] + 60 * step.mean((0, 1))).max() < abs(step).max() / 2


def test_int4_is_within_half_a_step_and_keeps_a_nan():
    x = np.random.default_rng(0).standard_normal((3, 300), "f")
    x[2, 200] = np.nan
    message = wire.encode(x, "int4")
    assert message.shape == (3, wire.message_bytes(300, "int4")) == (3, 198)
    got = wire.decode(message, "int4", 300)
    assert 0.05 < abs(got - x)[:2].max() <= abs(x[:2]).max() / 13.8
    assert np.isnan(got[2, 128:256]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be a positive integer"),
        ({"outer_momentum": 1}, "below 1"),
        ({"transport": "int2"}, "transport must be one of"),
        ({"axis_name": ("data", "b", "c")}, "one axis or a pair"),
        ({"inner": sunformer.ring_adamw(1, axis_name="data")}, "must not span the groups"),
        ({"axis_name": "other"}, "inside pmap or shard_map"),
    ],
)
def test_misuse_is_refused(options, message):
    arguments = {"inner": optax.sgd(1), "axis_name": "data", "steps": 2} | options
    with pytest.raises(ValueError, match=message):
        run(sunformer.local_steps(**arguments), make_mesh(2), random_tree(), random_tree(2, 2))
