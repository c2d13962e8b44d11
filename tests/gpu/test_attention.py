"""The choice of a GPU's attention kernel, and what is handed to cuDNN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import sunformer
from sunformer.checks import attention as cases
from sunformer.checks.oracle import check, make_inputs
from sunformer.errors import UserError
from sunformer.ops.attention import cudnn, fused
from sunformer.ops.attention.problem import describe
from sunformer.parallel import sequence
from sunformer.parallel.axes import SEQUENCE

Q, K, V, _ = make_inputs(T=16, H=4, K=2, dtype="bfloat16")
KEY = np.zeros(2, np.uint32)
KERNELS = {
    "cuda": {"CudaAttentionForward", "CudaAttentionBackward"},
    "cudnn": {"cudnn", "cudnn backward"},
}


@pytest.mark.parametrize(
    ("options", "built", "not_built"),
    [
        ({}, "cudnn", "cudnn"),
        ({"causal": True, "window": 4}, "cudnn", "cudnn"),
        ({"window": 4}, "cuda", "cudnn"),
        ({"causal": True, "q_offset": 2}, "cuda", "cudnn"),
        ({"segment_ids": np.zeros((2, 16), int)}, "cuda", "cudnn"),
        ({"bias": np.zeros(16)}, "cuda", "cudnn"),
        ({"softcap": 5.0}, "cuda", "xla"),
        ({"scale": -1.0}, "cuda", "xla"),
        ({"dropout_rate": 0.1, "dropout_key": KEY}, "cuda", "xla"),
        ({"fusion": "coarse"}, "xla", "xla"),
    ],
)
def test_auto_picks_what_runs(pretend, options, built, not_built):
    for card, backend in (
        (((9, 0), True), built),
        (((8, 6), False), not_built),
        (((7, 0), True), "xla"),
    ):
        pretend(*card)
        assert sunformer.attention_plan(Q, K, V, **options).backend == backend


@pytest.mark.parametrize(
    "options",
    [
        {"window": 4},
        {"mask": np.arange(16) > 3},
        {"segment_ids": np.zeros((1, 16), int)},
        {"bias": np.zeros(16)},
        {"causal": True, "q_offset": 2},
    ],
)
def test_cudnn_gets_no_mask_in_float16_where_a_key_could_show_through(pretend, options):
    pretend(is_built=False)
    x = jax.ShapeDtypeStruct((1, 16, 1, 64), jnp.float16)
    assert sunformer.attention_plan(x, x, x, **options).backend == "xla"
    with pytest.raises(UserError, match="show through"):
        sunformer.attention_plan(x, x, x, backend="cudnn", **options)
    assert sunformer.attention_plan(x, x, x, causal=True).backend == "cudnn"


def test_auto_writes_out_no_huge_mask(pretend):
    pretend(is_built=False)
    x = jax.ShapeDtypeStruct((1, 1 << 16, 1, 64), jnp.bfloat16)
    assert sunformer.attention_plan(x, x, x, window=9).backend == "xla"


@pytest.mark.parametrize(
    ("card", "backend", "inputs", "options", "message"),
    [
        (((7, 5), True), "cudnn", {}, {}, "needs an Ampere GPU"),
        (((9, 0), False), "cuda", {}, {}, "without its CUDA kernels"),
        (((8, 0), True), "cuda", {"E": 256}, {}, "at most 128 on this GPU"),
        (((9, 0), True), "cuda", {"E": 20}, {}, "multiple of 8, not 20"),
        (((9, 0), True), "cudnn", {}, {"softcap": 2.0}, "no softcap"),
    ],
)
def test_a_named_back_end_says_why_it_cannot_run(pretend, card, backend, inputs, options, message):
    pretend(*card)
    with pytest.raises(UserError, match=message):
        sunformer.attention(*make_inputs(dtype="float16", **inputs)[:3], backend=backend, **options)


def total(backend, q, k, v):
    return sunformer.attention(q, k, v, causal=True, backend=backend).sum(dtype=jnp.float32)


@pytest.mark.parametrize("backend", KERNELS)
def test_transformations_keep_the_kernel(pretend, lower, kernels_in, backend):
    pretend()
    gradient = jax.value_and_grad(functools.partial(total, backend), (0, 1, 2))
    mesh = Mesh(jax.devices()[:2], ("data",))
    rows = jax.shard_map(
        lambda *x: gradient(*x)[1], mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )
    programs = [
        lower(jax.vmap(gradient, (1, None, None)), np.stack([Q] * 3, 1), K, V),
        lower(jax.jacrev(lambda q: sunformer.attention(q, K, V, backend=backend)[0, 0, 0]), Q),
        lower(gradient, Q[:, :1], K[:, :1], V[:, :1]),
        lower(rows, Q, K, V),
    ]
    assert [kernels_in(text) for text in programs] == [KERNELS[backend]] * len(programs)


@pytest.mark.parametrize("backend", KERNELS)
def test_a_machine_with_one_device_lowers_it_too(pretend, lower, kernels_in, monkeypatch, backend):
    pretend()
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    gradient = jax.grad(functools.partial(total, backend))
    assert kernels_in(lower(gradient, Q[:1], K[:1], V[:1])) == KERNELS[backend]


def test_cudnn_can_be_exported_beside_other_platforms(pretend, kernels_in):
    pretend()
    targets = ("__cudnn$fmhaSoftmax", "SunformerAttentionForward")
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in targets]
    one = Mesh(jax.devices()[:1], ("data",))
    attend = jax.shard_map(sunformer.attention, mesh=one, in_specs=P(), out_specs=P())
    exporter = jax.export.export(
        jax.jit(attend), platforms=("cpu", "cuda", "tpu"), disabled_checks=allowed
    )
    assert "cudnn" in kernels_in(exporter(Q, K, V).mlir_module())


@pytest.fixture
def stand_in(pretend, monkeypatch):
    """cuDNN's contract in jax.numpy, with the residuals of JAX's own binding, on the CPU."""

    def attend(q, k, v, bias=None, *, scale, is_causal=False, local_window_size=None, mask=True):
        T, S, groups = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
        assert min(T, S) > 1
        assert (bias is None and mask is True) or T % 2 == S % 2 == 0
        behind = jnp.arange(T)[:, None] - jnp.arange(S)[None]
        visible = ((behind >= 0) | (not is_causal)) & (behind <= (local_window_size or (T,))[0])

        def scores(q, k, bias):
            x = jnp.einsum("BTHE,BSHE->BHTS", jnp.float32(q), jnp.float32(k).repeat(groups, 2))
            x = x * scale + (0 if bias is None else bias)
            return jnp.where(visible[None, None] & mask, x, -jnp.inf)

        def mixed(lse, q, k, v, bias):
            weights = jnp.exp(scores(q, k, bias) - lse[..., None])
            return jnp.einsum(
                "BHTS,BSHE->BTHE", weights, jnp.float32(v).repeat(groups, 2)
            ), weights.sum(3)

        def forward(*inputs):
            lse = jax.nn.logsumexp(scores(*inputs[:2], inputs[3]), 3)
            out = mixed(lse, *inputs)[0].astype(q.dtype)
            return out, (inputs, lse, out)

        def backward(saved, d_out):
            inputs, lse, out = saved
            mean = (jnp.float32(d_out) * out).sum(3).swapaxes(1, 2)
            return jax.vjp(functools.partial(mixed, lse), *inputs)[1]((jnp.float32(d_out), -mean))

        run = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        run.defvjp(forward, backward)
        return run(q, k, v, bias)

    monkeypatch.setattr(cudnn, "_dot_product_attention", attend)
    monkeypatch.setattr(cudnn._ON_CUDA, "bind", cudnn._ON_CUDA.impl)
    return (("cpu", sunformer.AttentionPlan("cudnn", "fine")),)


@pytest.mark.parametrize(
    "name", sorted(cases.options().keys() - {"softcap", "dropout", "wide heads"})
)
def test_what_cudnn_is_asked_for_means_the_same(stand_in, name):
    sizes, options = cases.options()[name]

    def attend(*qkv, **options):
        return fused.attend(*describe(*qkv, **options), stand_in)[0]

    check(attend, *make_inputs(**cases.SIZES | {"E": 8, "dtype": "bfloat16"} | sizes), **options)


def test_cudnn_serves_the_sequence_axis(stand_in):
    order = np.arange(40).reshape(4, 10)[[0, 3, 1, 2]].ravel()  # each device's two chunks
    columns = P(None, SEQUENCE)

    def attend(*qkv, **options):
        def ring(*qkv):
            operands, settings = describe(*qkv, q_offset=0, **options)
            return sequence._attend(operands, settings, stand_in)

        mesh = Mesh(jax.devices()[:2], (SEQUENCE,))
        mapped = jax.shard_map(
            ring, mesh=mesh, in_specs=columns, out_specs=columns, check_vma=False
        )
        return mapped(*(x[:, order] for x in qkv))[:, order.argsort()]

    check(attend, *make_inputs(T=40, dtype="bfloat16"), causal=True)
