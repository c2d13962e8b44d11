"""The choice of a GPU's attention kernel, and what is handed to cuDNN."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import sunformer
from sunformer.checks import attention as cases
from sunformer.checks.oracle import check, make_inputs
from sunformer.errors import UserError
from sunformer.ops.attention import cudnn_call, fused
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


def cudnn_calls(text):
    """Each call of cuDNN in a program: its target, config without defaults, layouts and types."""

    def without_defaults(config):
        if not isinstance(config, dict):
            return config
        defaults = "0", 0, [], "PRIMITIVE_TYPE_INVALID"
        return {k: without_defaults(x) for k, x in config.items() if x not in defaults}

    calls = []
    for line in re.findall(r'custom_call @"?__cudnn.*', text):
        config = re.search(r'backend_config = "(.*?)"', line)[1].replace("\\22", '"')
        calls.append(
            {
                "target": re.search(r"__cudnn[\w$]*", line)[0],
                "config": without_defaults(json.loads(config)),
                "layouts": re.findall(r"(?:operand|result)_layouts = \[.*?>\]", line),
                "types": re.search(r"} : (.*)", line)[1],
            }
        )
    return calls


@pytest.mark.parametrize(
    ("dtype", "causal", "window", "has_bias"),
    [("bfloat16", True, 0, False), ("float16", True, 5, False), ("bfloat16", False, 0, True)],
)
def test_our_calls_of_cudnn_are_those_of_jax(lower, monkeypatch, dtype, causal, window, has_bias):
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91900)
    S = 16 if causal else 24
    q, k, v, d_out = make_inputs(B=3, T=16, S=S, H=4, K=2, E=32, dtype=dtype)
    bias = jnp.zeros((3, 4, 16, S), dtype) if has_bias else None

    def ours(d_out, *inputs):
        call = cudnn_call.Call(*inputs, 0.25, causal, window)
        out, lse = cudnn_call.forward(call)
        return out, cudnn_call.backward(call, out, lse, d_out, has_bias)

    def theirs(d_out, *inputs):
        options = {"is_causal": causal, "local_window_size": (window - 1, 0) if window else None}
        attend = functools.partial(
            jax.nn.dot_product_attention, scale=0.25, implementation="cudnn", **options
        )
        out, pull_back = jax.vjp(attend, *inputs)
        return out, pull_back(d_out)

    def lowered(function):
        one = Mesh(jax.devices()[:1], ("data",))
        mapped = jax.shard_map(function, mesh=one, in_specs=P(), out_specs=P(), check_vma=False)
        return lower(mapped, d_out, q, k, v, bias)

    def wiring(text):
        """The operands of each call, and of each transpose of a result, by their numbers."""
        names = {}
        lines = re.findall(
            r'(?:@"?__cudnn[\w$"]*\(|transpose )(%.*?)(?:\) {|(, dims = .*?]))', text
        )
        return [
            ([names.setdefault(x, len(names)) for x in operands.split(", ")], dims)
            for operands, dims in lines
        ]

    got, want = lowered(ours), lowered(theirs)
    assert len(cudnn_calls(want)) == 2
    assert cudnn_calls(got) == cudnn_calls(want)
    assert wiring(got) == wiring(want)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({}, (0,)), ({}, (0, 1)), ({"bias": None, "segment_ids": np.zeros((2, 16), int)}, (0,))],
)
def test_cudnn_computes_a_gradient_of_the_bias_only_if_it_is_wanted(
    pretend, lower, options, wanted
):
    def loss(q, bias):
        out = sunformer.attention(q, K, V, backend="cudnn", **{"bias": bias} | options)
        return out.sum(dtype=jnp.float32)

    pretend()
    _, backward = cudnn_calls(lower(jax.grad(loss, wanted), Q, np.zeros((1, 4, 16, 16), "f")))
    results = backward["types"].partition("->")[2]
    assert results.count("tensor") == 4 + (1 in wanted)  # with dq, dk, dv and a workspace


@pytest.fixture
def stand_in(monkeypatch):
    """The contract of cuDNN's two calls in jax.numpy, on the CPU."""

    def scores(call):
        T, S, groups = call.q.shape[1], call.k.shape[1], call.q.shape[2] // call.k.shape[2]
        assert min(T, S) > 1
        assert call.bias is None or T % 2 == S % 2 == 0
        behind = jnp.arange(T)[:, None] - jnp.arange(S)[None]
        visible = ((behind >= 0) | (not call.causal)) & (behind < (call.window or T))
        x = jnp.einsum(
            "BTHE,BSHE->BHTS", jnp.float32(call.q), jnp.float32(call.k).repeat(groups, 2)
        )
        x = x * call.scale + (0 if call.bias is None else call.bias)
        return jnp.where(visible[None, None], x, -jnp.inf)

    def mixed(call, lse):
        weights = jnp.exp(scores(call) - lse[..., None])
        v = jnp.float32(call.v).repeat(call.q.shape[2] // call.k.shape[2], 2)
        return jnp.einsum("BHTS,BSHE->BTHE", weights, v), weights.sum(3)

    def forward(call):
        lse = jax.nn.logsumexp(scores(call), 3)
        return mixed(call, lse)[0].astype(call.q.dtype), lse

    def backward(call, out, lse, d_out, with_d_bias):
        mean = (jnp.float32(d_out) * out).sum(3).swapaxes(1, 2)
        _, pull_back = jax.vjp(lambda *x: mixed(cudnn_call.Call(*x, *call[4:]), lse), *call[:4])
        return pull_back((jnp.float32(d_out), -mean))[: 3 + with_d_bias]

    monkeypatch.setattr(cudnn_call, "forward", forward)
    monkeypatch.setattr(cudnn_call, "backward", backward)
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
