"""The suite that every back end and fusion passes, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sunformer
from sunformer.checks.oracle import assert_close, check, computed, expected, make_inputs
from sunformer.ops.attention import fused, reference
from sunformer.ops.attention.plan import plan_by_platform
from sunformer.ops.attention.problem import ByDistance, describe

DTYPES = ["float32", "bfloat16", "float16"]


def option_values(B, H, T, S, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "causal": {"causal": True},
        "q_offset": {"causal": True, "q_offset": rng.integers(-3, S + 2, B)},
        "window": {"window": 1 + S // 3},
        "segments": {
            "segment_ids": np.sort(rng.choice([-5, 0, 9], (B, T)))[:, ::-1],
            "kv_segment_ids": np.sort(rng.choice([-5, 0, 9], (B, S)))[:, ::-1],
        },
        "mask": {"mask": rng.random((B, H, T, S)) < 0.8},
        "bias": {"bias": rng.normal(size=(1, H, T, S)).astype(np.float32)},
        "softcap": {"softcap": 1.5},
        "scale": {"scale": -0.3},
        "dropout": {"dropout_rate": 0.25, "dropout_key": jax.random.key(seed)},
    }


@pytest.mark.parametrize("name", list(option_values(1, 1, 1, 1)))
@pytest.mark.sampled
def test_each_option_alone(attend, name):
    inputs, options = make_inputs(T=100), option_values(2, 2, 100, 100)[name]
    got = check(attend, *inputs, **options)
    assert not np.allclose(got["out"], expected(*inputs)["out"], atol=1e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sampled
def test_all_options_together(attend_each_isa, dtype):
    options = functools.reduce(dict.__or__, option_values(2, 4, 150, 170).values())
    check(attend_each_isa, *make_inputs(T=150, S=170, H=4, K=2, E=19, dtype=dtype), **options)


@pytest.mark.parametrize("length", [1, 63, 64, 65, 96, 129])
@pytest.mark.sampled
def test_lengths_around_a_tile(attend, length):
    check(attend, *make_inputs(B=1, T=length), causal=True)


@pytest.mark.parametrize("backend", ["xla", "native"])
def test_either_side_of_the_switch(bind, backend):
    for length, fusion in ((64, "coarse"), (65, "fine")):
        inputs = make_inputs(T=length)
        check(bind(f"{backend}-auto"), *inputs, causal=True)
        assert sunformer.attention_plan(*inputs[:3], backend=backend).fusion == fusion


@pytest.mark.parametrize("dtype", DTYPES)
def test_default_tiles_and_the_largest_head(dtype):
    check(sunformer.attention, *make_inputs(B=1, T=400, E=256, dtype=dtype), causal=True)


@st.composite
def problems(draw):
    B, K, group = (draw(st.integers(1, 3)) for _ in range(3))
    T, S = draw(st.integers(1, 200)), draw(st.integers(1, 200))
    E, H = draw(st.sampled_from([1, 3, 8, 17, 32, 48, 80, 130])), K * group
    seed = draw(st.integers(0, 999))
    known = option_values(B, H, T, S, seed)
    options = functools.reduce(
        dict.__or__, map(known.get, draw(st.lists(st.sampled_from(list(known)), unique=True))), {}
    )
    options.pop("scale", None)  # a large one only makes the problem ill-conditioned
    for name in options.keys() & {"mask", "bias"}:
        whole = np.broadcast_to(options[name], (B, H, T, S))
        options[name] = whole[tuple(slice(draw(st.sampled_from([1, None]))) for _ in range(4))]
    return make_inputs(B, T, S, H, K, E, draw(st.sampled_from(DTYPES)), seed), options


def check_random_problems(attend, examples):
    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(problems())
    def run(problem):
        inputs, options = problem
        got, want = computed(attend, *inputs, **options), expected(*inputs, **options)
        if "bias" in options:  # a sum over its shared axes, in which rounding errors add up
            terms = inputs[0][..., 0].size * inputs[1].shape[1] / options["bias"].size
            got["d_bias"], want["d_bias"] = (x["d_bias"] / terms**0.5 for x in (got, want))
        assert_close(got, want, inputs[0].dtype)

    run()


@pytest.mark.parametrize(
    "attend",
    [
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("xla-none", "xla-coarse", "xla-fine")),
        pytest.param("native-coarse", marks=pytest.mark.slow),
        "native-fine",
    ],
    indirect=True,
)
def test_random_problems(attend):
    check_random_problems(attend, 20 if attend.keywords["backend"] == "native" else 4)


@pytest.mark.slow
def test_many_random_problems(attend_each_isa, is_full):
    check_random_problems(attend_each_isa, 60 if is_full else 8)


@pytest.mark.parametrize(("length", "hidden"), [(8, 3), (150, 80)])
@pytest.mark.parametrize("by", ["mask", "bias"])
@pytest.mark.sampled
def test_rows_that_see_nothing_give_zero(attend, length, hidden, by):
    shown = np.arange(length) >= hidden
    option = shown if by == "mask" else np.where(shown, 0, -np.inf).astype(np.float32)
    got = check(attend, *make_inputs(T=length), causal=True, **{by: option})
    assert not got["out"][:, :hidden].any()
    assert not got["dv"][:, :hidden].any()


@pytest.mark.parametrize(("T", "S"), [(1, 8), (2, 5), (5, 2)])
@pytest.mark.sampled
def test_last_query_lines_up_with_last_key(attend, T, S):
    inputs = make_inputs(T=T, S=S)
    got = check(attend, *inputs, causal=True)
    assert_close({"out": got["out"][:, -1]}, {"out": expected(*inputs)["out"][:, -1]})


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": 2**31 - 40}, {"window": 2**31 + 9}]
)
@pytest.mark.sampled
def test_offsets_at_the_ends_of_int32(attend, options):
    offsets = np.array([2**31 - 3, -(2**31) + 2, 0])
    check(attend, *make_inputs(B=3), q_offset=offsets, **options)


def test_decoding_in_chunks_equals_one_pass(attend_any_fusion):
    q, k, v, d_out = make_inputs(T=90)
    chunk = jax.jit(lambda q, start: attend_any_fusion(q, k, v, causal=True, q_offset=start))
    out = np.concatenate([chunk(q[:, start : start + 30], start) for start in (0, 30, 60)], 1)
    assert_close({"out": out}, expected(q, k, v, d_out, causal=True))


def test_neither_the_future_nor_another_document_changes_a_bit(attend):
    first, other = make_inputs(T=150), make_inputs(T=150, seed=1)
    ids = np.tile(np.repeat([4, 0, 4], 50), (2, 1))
    changed = (ids == 0) | (np.arange(150) >= 120)
    second = [np.where(changed[..., None, None], y, x) for x, y in zip(first, other, strict=True)]
    before, after = (
        np.array(attend(*x[:3], causal=True, segment_ids=ids)) for x in (first, second)
    )
    np.testing.assert_array_equal(before[~changed], after[~changed])
    assert (before[changed] != after[changed]).any()


@pytest.mark.parametrize("shape", [(1, 2, 70, 70), (2, 1, 1, 70), (2, 2, 70, 70), (70, 70)])
@pytest.mark.sampled
def test_float32_bias_with_bfloat16_inputs(attend, shape):
    bias = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    got = check(attend, *make_inputs(dtype="bfloat16"), bias=bias)
    assert (got["d_bias"].shape, got["d_bias"].dtype) == (shape, np.float32)


def test_huge_scores_of_either_sign(attend_each_isa):
    q, k, v, d_out = make_inputs(T=100, E=5)
    mask = np.arange(100) % 3 > 0
    v[:, ~mask] = 1e30  # any weight at all on a masked key would show
    for sign in (1, -1):
        inputs = (abs(q) * 1e15, sign * abs(k) * 1e15, v, d_out)
        got = computed(attend_each_isa, *inputs, mask=mask)
        want = expected(*inputs, mask=mask)
        assert_close({name: got[name] for name in ("out", "dv")}, want)
        assert all(np.isfinite(x).all() for x in got.values())


def test_a_row_under_a_huge_bias_keeps_its_gradient(attend_any_fusion):
    q, k, v, d_out = make_inputs(T=100)
    got = computed(attend_any_fusion, q, k, v, d_out, bias=np.full((100,), -1e30, np.float32))
    uniform = expected(0 * q, k, v, d_out)
    assert_close({name: got[name] for name in ("out", "dv")}, uniform)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.sampled
def test_narrow_values_pass_through_exactly(attend_each_isa, dtype):
    """Every finite normal number, and float16's subnormals, as the value of a single key."""
    values = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    size = np.arange(2**16) % 2**15
    usable = (size < 0x7C00) if dtype == "float16" else (size >= 0x80) & (size < 0x7F80)
    v = np.resize(values[usable], (16, 1, 32, 128))
    out = attend_each_isa(np.zeros_like(v), np.zeros_like(v), v)
    np.testing.assert_array_equal(np.asarray(out, np.float32), v.astype(np.float32))


def test_a_nan_reaches_the_rows_that_see_it(attend_each_isa):
    q, k, v, _ = make_inputs(B=1, T=100, H=1, dtype="float16")
    k[0, 70, 0, 3] = np.nan
    bad = np.isnan(attend_each_isa(q, k, v, causal=True)).all(axis=(0, 2, 3))
    np.testing.assert_array_equal(bad, np.arange(100) >= 70)


def test_dropout_follows_the_example_and_not_the_batch(attend_any_fusion):
    q, k, v, d_out = make_inputs(B=3)
    keys = jax.random.split(jax.random.key(0), 3)
    whole = check(attend_any_fusion, q, k, v, d_out, dropout_rate=0.5, dropout_key=keys)["out"]
    raw = jax.random.key_data(keys[2:])
    alone = attend_any_fusion(q[2:, 40:], k[2:], v[2:], dropout_rate=0.5, dropout_key=raw)
    assert_close({"out": alone}, {"out": whole[2:, 40:]})


def test_dropout_is_independent_and_at_its_rate():
    q = np.zeros((2, 256, 2, 256), np.float32)
    v = np.broadcast_to(np.eye(256, dtype=np.float32)[None, :, None], q.shape)
    out = sunformer.attention(q, q, v, dropout_rate=0.3, dropout_key=jax.random.key(0))
    dropped = np.asarray(out) == 0
    assert dropped.mean() == pytest.approx(0.3, abs=0.005)
    for axis in range(4):
        assert (dropped & np.roll(dropped, 1, axis)).mean() == pytest.approx(0.09, abs=0.004)


def test_shards_of_keys_and_heads_merge_through_the_log_sum_exp(attend_any_fusion):
    q, k, v, d_out = make_inputs(T=100, H=2)
    options = {"causal": True, "q_offset": 5, "dropout_rate": 0.2, "dropout_key": jax.random.key(1)}

    def inner(q, k, v, **where):
        problem = describe(q, k, v, **options, **where)
        if attend_any_fusion.keywords["fusion"] == "none":
            return reference.attend(*problem)
        return fused.attend(
            *problem, tuple(plan_by_platform(*problem, **attend_any_fusion.keywords).items())
        )

    def merged(q, k, v, bias):
        def head(h):
            qh, kh, vh = (x[:, :, h : h + 1] for x in (q, k, v))
            (a, lse_a), (b, lse_b) = (
                inner(qh, kh[:, s : s + 50], vh[:, s : s + 50], k_offset=s, head_offset=h)
                for s in (0, 50)
            )
            share = jax.nn.sigmoid(lse_a - lse_b).swapaxes(1, 2)[..., None]
            return share * a + (1 - share) * b

        return jnp.concatenate([head(0), head(1)], axis=2)

    assert_close(computed(merged, q, k, v, d_out), expected(q, k, v, d_out, **options))


@pytest.mark.parametrize("sizes", [{"B": 0}, {"T": 0, "S": 4}, {"T": 3, "S": 0}])
def test_empty_inputs(attend, sizes):
    q, k, v, _ = make_inputs(**sizes)
    np.testing.assert_array_equal(attend(q, k, v, causal=True), np.zeros_like(q), strict=True)


@pytest.mark.parametrize(("T", "S", "causal"), [(150, 150, True), (70, 131, False), (1, 5, False)])
@pytest.mark.sampled
def test_a_bias_by_distance_equals_the_same_one_written_out(attend, T, S, causal):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, n, h, 16), "f") for n, h in ((T, 4), (S, 2), (S, 2)))
    bias, entries = (
        rng.standard_normal((1, 4, T + S - 1), "f"),
        T - 1 - np.subtract(*np.ogrid[:T, :S]),
    )

    def gradients(make, **how):
        def loss(q, k, bias):
            return (attend(q, k, v, bias=make(bias), causal=causal, **how) ** 2).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(q, k, bias)

    want = gradients(lambda x: x[:, :, entries], backend="xla", fusion="none")
    for got, x in zip(*map(jax.tree.leaves, (gradients(ByDistance), want)), strict=True):
        np.testing.assert_allclose(got, x, atol=1e-5 * abs(x).max())
