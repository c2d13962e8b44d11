"""Attention under JAX's transformations, and on sharded arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import sunformer
from sunformer.checks.oracle import assert_close, check, computed, expected, make_inputs

NAMES = ("out", "dq", "dk", "dv", "d_bias")
BIAS = np.random.default_rng(2).normal(size=(1, 2, 70, 70)).astype(np.float32)


def with_gradients(function):
    def run(q, k, v, d_out, bias):
        out, pull_back = jax.vjp(function, q, k, v, bias)
        return out, *pull_back(d_out)

    return run


def run_without_gathering(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
    return dict(zip(NAMES, compiled(*args), strict=True))


def test_remat(attend_any_fusion):
    def recomputed(q, k, v, bias):
        return jax.checkpoint(lambda *x: attend_any_fusion(*x[:3], bias=x[3], causal=True))(
            q, k, v, bias
        )

    inputs = make_inputs()
    assert_close(
        computed(recomputed, *inputs, bias=BIAS), expected(*inputs, bias=BIAS, causal=True)
    )


def test_vmap_with_shared_keys_and_bias(attend_any_fusion):
    q, k, v, d_out = make_inputs(B=6)
    k, v = k[:2], v[:2]

    def mapped(q, k, v, bias):
        each = jax.vmap(lambda q: attend_any_fusion(q, k, v, bias=bias), in_axes=1, out_axes=1)
        return each(q.reshape(2, 3, *q.shape[1:])).reshape(q.shape)

    want = expected(q, k.repeat(3, 0), v.repeat(3, 0), d_out, bias=BIAS)
    want |= {name: want[name].reshape(2, 3, *k.shape[1:]).sum(1) for name in ("dk", "dv")}
    assert_close(computed(mapped, q, k, v, d_out, bias=BIAS), want)


def test_per_example_gradients(attend_any_fusion):
    inputs = make_inputs(B=3)
    run = with_gradients(lambda q, k, v, bias: attend_any_fusion(q, k, v, bias=bias, causal=True))
    results = jax.jit(jax.vmap(run, (0, 0, 0, 0, None)))(*(x[:, None] for x in inputs), BIAS)
    got = {name: x[:, 0] for name, x in zip(NAMES, results, strict=True)}
    assert_close(got, expected(*inputs, bias=BIAS.repeat(3, 0), causal=True))


def test_grad_in_scan_in_checked_shard_map(attend_any_fusion):
    mesh, inputs = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), make_inputs(B=4)
    run = with_gradients(lambda q, k, v, bias: attend_any_fusion(q, k, v, bias=bias, causal=True))

    @jax.shard_map(
        mesh=mesh, in_specs=(P("data"),) * 4 + (P(),), out_specs=(P("data"),) * 4 + (P(),)
    )
    def mapped(*args):
        _, stacked = jax.lax.scan(lambda *_: (None, run(*args)), None, length=2)
        return tuple(x[1] for x in stacked)

    got = run_without_gathering(mapped, *inputs, BIAS)
    assert_close(got, expected(*inputs, bias=BIAS, causal=True))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.sampled
def test_jit_on_a_sharded_batch(attend, kind):
    mesh, inputs = jax.make_mesh((4,), ("data",), (kind,)), make_inputs(B=4)
    options = {"causal": True, "dropout_rate": 0.1, "dropout_key": jax.random.key(0)}
    run = with_gradients(lambda q, k, v, bias: attend(q, k, v, bias=bias, **options))
    sharded = jax.device_put(inputs, NamedSharding(mesh, P("data")))
    got = run_without_gathering(run, *sharded, jax.device_put(BIAS, NamedSharding(mesh, P())))
    assert got["out"].sharding.is_equivalent_to(sharded[0].sharding, 4)
    assert_close(got, expected(*inputs, bias=BIAS, **options))


@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.sampled
def test_jit_on_sharded_heads(attend_each_backend, key_heads):
    mesh = jax.make_mesh((2, 2), ("data", "heads"), (AxisType.Auto,) * 2)
    inputs, bias = make_inputs(H=4, K=key_heads), BIAS[:, :1]
    sharded = [
        jax.device_put(x, NamedSharding(mesh, P("data", None, "heads" if x.shape[2] > 1 else None)))
        for x in inputs
    ]
    got = computed(attend_each_backend, *sharded, bias=bias)
    assert_close(got, expected(*inputs, bias=bias))


def test_pmap(attend_each_backend):
    inputs = make_inputs(B=2)
    out = jax.pmap(attend_each_backend)(*(x[:, None] for x in inputs[:3]))
    assert_close({"out": np.asarray(out)[:, 0]}, expected(*inputs))


def test_a_traced_scale_is_differentiable():
    q, k, v, d_out = make_inputs()
    slope = jax.grad(lambda scale: (sunformer.attention(q, k, v, scale=scale) * d_out).sum())(0.2)
    want = (expected(q, k, v, d_out, scale=0.2)["dq"] * q).sum() / 0.2
    assert slope == pytest.approx(want, rel=1e-4)


def test_64_bit_mode_changes_nothing(attend_any_fusion):
    with jax.enable_x64():
        check(attend_any_fusion, *make_inputs(), causal=True, window=30, bias=BIAS)


def test_the_back_end_is_chosen_when_the_call_is_lowered(bind):
    bind("native-auto")  # skips if there are no kernels
    traced = jax.jit(sunformer.attention).trace(*make_inputs()[:3])
    assert "SunformerAttention" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "SunformerAttention" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_memory_is_linear_in_length(attend_each_backend):
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        attend = functools.partial(attend_each_backend, causal=True)
        gradient = jax.jit(jax.grad(lambda *qkv: attend(*qkv).sum(), (0, 1, 2)))
        return gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 4.2 * temporary_bytes(4096)
