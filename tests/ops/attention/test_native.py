"""What the kernels promise beyond right values."""

import functools

import jax
import numpy as np
import pytest

import sunformer
from sunformer.checks.oracle import assert_close, computed, expected, make_inputs
from sunformer.ops import native
from sunformer.ops.attention.problem import Wanted, describe
from sunformer.ops.dispatch import NATIVE

KERNELS = NATIVE.kernels("attention")
needs_kernels = pytest.mark.skipif(not native.library(), reason=native.NOT_BUILT)


def tiles(queries, keys):
    return sunformer.AttentionPlan("native", "fine", queries, keys, native.instruction_set())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sizes", [{"B": 1, "H": 1, "T": 900}, {"B": 3, "H": 4, "K": 2, "T": 300}])
@pytest.mark.sampled
def test_every_run_gives_the_same_bits(bind, dtype, sizes):
    inputs = make_inputs(**sizes, dtype=dtype)
    bias = np.random.default_rng(0).normal(size=(sizes["T"],) * 2).astype(np.float32)
    first, *others = (computed(bind("native-fine"), *inputs, bias=bias) for _ in range(4))
    for other in others:
        np.testing.assert_equal(*(jax.tree.map(np.ndarray.tobytes, x) for x in (first, other)))


@needs_kernels
def test_the_tiles_that_threads_share_out_change_no_bit():
    *qkv, d_out = make_inputs(B=8, T=300, H=4)
    problem = describe(*qkv, causal=True)
    saved, other = (KERNELS.forward(*problem, tiles(n, 128)) for n in (16, 256))
    np.testing.assert_array_equal(saved.out, other.out)
    few, many = (
        KERNELS.backward((problem[0], saved, d_out, None), problem[1], tiles(16, n), Wanted())
        for n in (64, 320)
    )
    np.testing.assert_array_equal(few[:3], many[:3])


@pytest.mark.parametrize("fusion", ["coarse", "fine"])
@pytest.mark.parametrize(
    ("backend", "by"),
    [("native", by) for by in ("causal", "window", "segment_ids", "mask")]
    + [("xla", by) for by in ("causal", "window")],
)
@pytest.mark.sampled
def test_hidden_tiles_are_never_multiplied(bind, backend, fusion, by):
    """A weight of 0 times a NaN value is NaN, so only skipping keeps the first rows finite."""
    q, k, v, d_out = make_inputs(B=1, T=256)
    v[:, 192:] = np.nan
    first_half = np.arange(256) < 128
    value = {"causal": True, "window": 20, "segment_ids": first_half[None] * 1, "mask": first_half}
    got = computed(bind(f"{backend}-{fusion}"), q, k, v, d_out, **{by: value[by]})
    assert np.isfinite(got["out"][:, :64]).all()
    assert np.isfinite(got["dq"][:, :64]).all()


@needs_kernels
def test_the_handler_checks_its_buffers():
    operands, options = describe(*make_inputs()[:3])
    wrong = operands._replace(v=operands.v[:, :5])
    with pytest.raises(Exception, match="sunformer kernel: v has the wrong shape"):
        KERNELS.forward(wrong, options, tiles(16, 64)).out.block_until_ready()


@needs_kernels
def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("SUNFORMER_ISA", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'.*baseline"):
        sunformer.attention(*make_inputs()[:3])


def test_without_kernels_auto_falls_back_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(native, "library", lambda: None)
    native._report_fallback.cache_clear()
    qkv = make_inputs()[:3]
    assert [sunformer.attention_plan(*qkv).backend for _ in range(2)] == ["xla", "xla"]
    assert caplog.text.count("without its native kernels") == 1
    with pytest.raises(ValueError, match="without its native kernels"):
        sunformer.attention(*qkv, backend="native")


@pytest.mark.parametrize("isa", native.INSTRUCTION_SETS)
@pytest.mark.parametrize(("dtype", "E"), [("float32", 21), ("bfloat16", 64)])
def test_a_single_query_on_native(bind, isa, dtype, E):
    """Without a backward pass it has a kernel of its own. The first example sees no key."""
    inputs, rng = make_inputs(B=3, T=1, S=203, H=4, K=2, E=E, dtype=dtype), np.random.default_rng(0)
    everything = {
        "causal": True,
        "q_offset": np.array([-1, 70, 202]),
        "window": 130,
        "softcap": 3.0,
    }
    everything |= {"mask": rng.random((3, 1, 1, 203)) < 0.7, "bias": rng.random((4, 1, 203), "f")}
    for options in ({}, everything):
        got = bind(f"native-fine-{isa}")(*inputs[:3], **options)
        assert_close({"out": got}, expected(*inputs, **options), dtype)


@needs_kernels
def test_a_mask_whose_rows_are_runs_of_keys_or_not_equals_a_bias():
    rng, keys = np.random.default_rng(0), np.arange(150)
    first, end = rng.integers(-20, 170, (2, 2, 2, 150, 1))
    mask = (first <= keys) & (keys < end)
    mask[:, :, ::5, 70] ^= True  # which breaks some runs in two
    inputs = make_inputs(T=150)
    attend = functools.partial(sunformer.attention, backend="native")
    masked = computed(attend, *inputs, mask=mask)
    biased = computed(attend, *inputs, bias=np.where(mask, np.float32(0), np.float32(-np.inf)))
    for name, x in masked.items():
        np.testing.assert_allclose(x, biased[name], atol=1e-5)
