"""Errors, plans and tiling."""

import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sunformer
from sunformer.checks.oracle import make_inputs
from sunformer.ops.attention.tiling import working_set

Q, K, V, _ = make_inputs(B=2, T=4, S=6, H=4, K=2, E=8)
IDS = np.zeros((2, 4), int)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": Q[0]}, "got q (4, 4, 8)"),
        ({"v": V[:, :5]}, "v (2, 5, 2, 8)"),
        ({"q": Q[..., :4]}, "same batch and head size"),
        ({"q": Q[:, :, :3]}, "k's 2 heads must divide q's 3"),
        ({"k": K.astype(np.float16)}, "got float32, float16 and float32"),
        ({"q": Q.astype(int), "k": K.astype(int), "v": V.astype(int)}, "got int32"),
        ({"mask": np.ones((4, 6))}, "mask must be boolean"),
        ({"mask": np.ones((2, 6), bool)}, "(2, 4, 4, 6), got shape (2, 6)"),
        ({"bias": np.ones(6, bool)}, "bias must be floating-point, got bool"),
        ({"bias": np.ones((1, 1, 1, 1, 6))}, "bias must broadcast"),
        ({"segment_ids": IDS}, "kv_segment_ids is required"),
        ({"kv_segment_ids": IDS}, "without segment_ids"),
        ({"segment_ids": IDS, "kv_segment_ids": IDS}, "kv_segment_ids must have shape (2, 6)"),
        ({"segment_ids": IDS + 2**40, "kv_segment_ids": IDS}, "segment_ids must fit in int32"),
        ({"q_offset": 0.5}, "q_offset must hold integers"),
        ({"q_offset": np.arange(3)}, "shape (2,), got (3,)"),
        ({"window": 0}, "window must be a positive"),
        ({"causal": "no"}, "causal must be True or False"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"scale": np.nan}, "scale must be finite"),
        ({"dropout_rate": 1.0}, "below 1, got 1.0"),
        ({"dropout_rate": 0.1}, "dropout_key is required"),
        ({"dropout_rate": 0.1, "dropout_key": 3}, "made by jax.random.key"),
        ({"dropout_rate": 0.1, "dropout_key": np.zeros((3, 2), np.uint32)}, "each of 2 examples"),
        ({"tiles": (0, 64)}, "tiles must be positive integers or None, got (0, 64)"),
        ({"tiles": 64}, "tiles must be a pair of sizes, got 64"),
        ({"fusion": "flash"}, "'coarse', 'fine'), got 'flash'"),
        ({"backend": "gpu"}, "or module:name for attention; got 'gpu'"),
        ({"backend": "native", "fusion": "none"}, "its kernels are fused"),
        ({"backend": "cudnn"}, "only bfloat16 and float16"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        sunformer.attention(**({"q": Q, "k": K, "v": V} | arguments))


def test_the_plan_needs_only_shapes_and_follows_the_length(backend):
    def plan(length, **options):
        x = jax.ShapeDtypeStruct((1, length, 8, 64), np.float32)
        found = sunformer.attention_plan(x, x, x, causal=True, backend=backend, **options)
        assert (found.backend, bool(found.instruction_set)) == (backend, backend == "native")
        return found.fusion, found.query_tile, found.key_tile

    assert plan(64) == ("coarse", 64, 64)
    assert plan(10**6)[0] == "fine"
    assert plan(10**6, tiles=(48, 192)) == ("fine", 48, 192)
    assert plan(10**6, tiles=(48, 192), fusion="coarse") == ("coarse", 48, 10**6)


@pytest.mark.parametrize(
    ("how", "name"),
    [({}, "native"), ({"backend": "xla"}, "xla"), ({"fusion": "none"}, "xla")],
)
def test_the_program_holds_what_the_plan_says(use, how, name):
    use(name)
    plan = sunformer.attention_plan(Q, K, V, **how, tiles=(16, 64))
    attend = functools.partial(sunformer.attention, **how, tiles=(16, 64))
    text = jax.jit(attend).lower(Q, K, V).as_text()
    assert plan.backend == name
    assert ("SunformerAttentionForward" in text) == (name == "native")
    assert (f"query_tile = {plan.query_tile} " in text) == (name == "native")
    assert ("stablehlo.while" in text) == (name == "xla" and plan.fusion != "none")


def test_tiling_for_the_sw26010_pro():
    local_memory = 256 * 1024
    assert sunformer.choose_tiling(128, 128, 64, local_memory) == ("coarse", 128, 128)
    assert sunformer.choose_tiling(8192, 8192, 64, local_memory) == ("fine", 256, 128)


@given(st.integers(1, 10**5), st.integers(1, 10**5), st.integers(1, 256), st.integers(18, 24))
def test_chosen_tiles_are_the_largest_that_fit(queries, keys, head_size, log_memory):
    def fits(query_tile, key_tile):
        return working_set(query_tile, key_tile, head_size) <= 2**log_memory

    fusion, query_tile, key_tile = sunformer.choose_tiling(queries, keys, head_size, 2**log_memory)
    assert (query_tile % 16, key_tile % 64) == (0, 0)
    assert fits(query_tile, key_tile) or (query_tile, key_tile) == (16, 64)
    all_keys = -(-keys // 64) * 64
    assert fusion == ("coarse" if fits(16, all_keys) else "fine")
    if fusion == "coarse":
        assert key_tile == all_keys
    else:
        assert 2 * key_tile >= keys or not fits(16, 2 * key_tile)
        assert key_tile < keys or keys <= 64
    widest = max(n for n in 64 << np.arange(20) if n == 64 or fits(16, n))
    assert query_tile >= queries or not fits(2 * query_tile, widest)


def test_the_working_set_counts_what_each_pass_holds():
    """At 64 numbers a row. Each sum is the hungrier pass's arrays, in bytes."""
    row, half_row = 4 * 64, 2 * 64
    queries_and_outputs, keys_and_values, scores = 2 * 4096 * row, 2 * 64 * row, 16 * 64 * 4
    assert working_set(4096, 64, 64) == queries_and_outputs + keys_and_values + scores
    panel = 3 * 64 * row + 2 * 64 * 64 * 4
    assert working_set(16, 512, 64) == 5 * 512 * row + panel
    assert working_set(16, 512, 64, operand_bytes=2) == 512 * (3 * half_row + 2 * row) + panel


@pytest.mark.parametrize("name", ["cuda", "cudnn"])
def test_a_gpus_back_end_is_refused_on_a_cpu(name):
    """tests/gpu has what they run, and their other refusals."""
    with pytest.raises(sunformer.UserError, match=f"'{name}'.*NVIDIA GPU.*running on cpu"):
        sunformer.attention(*make_inputs(dtype="bfloat16")[:3], backend=name)
