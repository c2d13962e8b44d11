"""Gradients and updates that travel in fewer bits."""

import chex
import jax
import numpy as np
import optax
import pytest

from sunformer import Ring, ring_adamw, ring_sharded, with_policy
from sunformer.parallel.buckets import Bucket
from tests.parallel.test_optimizer import make_mesh, under_shard_map

RNG = np.random.default_rng(0)
ZEROS = {name: np.zeros((30, 50), "f") for name in "ab"} | {"bias": np.zeros(50, "f")}


def gradients(devices, steps=1):
    return {k: RNG.standard_normal((devices, steps, *x.shape), "f") for k, x in ZEROS.items()}


@pytest.mark.parametrize(
    ("shape", "collective"), [((5,), Ring(both_directions=True)), ((2, 3), "ring"), ((3,), "xla")]
)
def test_each_parameter_has_its_own_format_and_int8_keeps_its_bound(shape, collective):
    mesh = make_mesh(*shape)
    count, grads = mesh.size, gradients(mesh.size)
    options = {"collective": collective, "transport": lambda x: "float32" if x == "b" else "int8"}
    tx = ring_sharded(optax.sgd(count), mesh.axis_names, **options)
    got, _ = under_shard_map(tx, mesh, ZEROS, grads)
    errors = {name: abs(got[name] + x.sum((0, 1))).max() for name, x in grads.items()}
    assert max(errors["b"], errors["bias"]) < 1e-5 < 1e-3 < errors["a"]
    assert errors["a"] <= count / 252 * abs(grads["a"]).sum(0).max()


def test_the_error_of_narrow_updates_does_not_add_up():
    mesh, grads = make_mesh(3), gradients(3, 1)
    grads = {name: np.repeat(x, 100, 1) for name, x in grads.items()}  # the same error each time
    inner = with_policy(optax.sgd(1), "float32", keep_masters=True)
    got, _ = under_shard_map(
        ring_sharded(inner, "data", weight_transport="int8"), mesh, ZEROS, grads
    )
    step = grads["a"][:, 0].mean(0)
    assert 1e-3 < abs(got["a"] + 100 * step).max() < abs(step).max() / 200


def test_the_bucket_size_changes_no_bit_and_an_overflow_skips_the_step():
    mesh, grads = make_mesh(3), gradients(3, 3)
    grads["a"][1, 1, 2, 3] = np.inf
    narrow = {"axis_name": "data", "transport": "int8", "weight_transport": "int8"}
    results = [
        under_shard_map(ring_adamw(0.1, **narrow, bucket_bytes=x), mesh, ZEROS, grads)
        for x in (100, 10**6)
    ]
    chex.assert_trees_all_equal(results[0][0], results[1][0])
    chex.assert_tree_all_finite(results[0][0])
    assert results[0][1].skipped_steps.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_transport": "int8"}, "keep_masters=True"),
        ({"transport": "float16"}, "must be 'float32', 'bfloat16' or 'int8'"),
        ({"transport": "int8", "collective": "replicated"}, "only with the collective 'ring' or"),
    ],
)
def test_misuse_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        under_shard_map(
            ring_sharded(optax.sgd(1), "data", **options), make_mesh(2), ZEROS, gradients(2)
        )


def test_a_bucket_splits_into_what_was_joined_and_has_derivatives():
    parts = {
        name: RNG.standard_normal((3, n), "f")
        for name, n in zip("abcd", (5, 0, 10**5, 130), strict=True)
    }
    bucket = Bucket("int8", {name: x.shape[1] for name, x in parts.items()})
    both = jax.jvp(lambda x: bucket.split(bucket.join(x)), [parts], [parts])
    chex.assert_trees_all_equal(both, (parts, parts))
