"""Errors, plans and tiling."""

import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sunformer
from sunformer.checks.oracle import check, make_inputs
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
        ({"fusion": "flash"}, "fusion must be one of"),
        ({"backend": "gpu"}, "backend must be one of"),
        ({"backend": "native", "fusion": "none"}, "its kernels are fused"),
        ({"backend": "cudnn"}, "only bfloat16 and float16"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        sunformer.attention(**({"q": Q, "k": K, "v": V} | arguments))


def test_the_plan_needs_only_shapes():
    x = jax.ShapeDtypeStruct((1, 10**6, 8, 64), np.float32)
    assert sunformer.attention_plan(x, x, x, causal=True).fusion == "fine"
    assert sunformer.attention_plan(x, x, x, fusion="none") == sunformer.AttentionPlan(
        "xla", "none"
    )


def test_tiling_for_the_sw26010_pro():
    local_memory = 256 * 1024
    assert sunformer.choose_tiling(128, 128, 64, local_memory) == ("coarse", 128, 128)
    assert sunformer.choose_tiling(8192, 8192, 64, local_memory) == ("fine", 256, 128)


@given(st.integers(1, 10**5), st.integers(1, 10**5), st.integers(1, 256), st.integers(18, 24))
def test_chosen_tiles_fit(queries, keys, head_size, log_memory):
    fusion, query_tile, key_tile = sunformer.choose_tiling(queries, keys, head_size, 2**log_memory)
    smallest = (query_tile, key_tile) == (16, 64)
    assert smallest or working_set(query_tile, key_tile, head_size) <= 2**log_memory
    assert fusion == "fine" or key_tile >= keys


def test_cudnn_runs_or_says_why_not():
    inputs = make_inputs(dtype="bfloat16")
    if jax.default_backend() == "gpu":
        check(sunformer.attention, *inputs, causal=True, backend="cudnn")
    else:
        with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
            sunformer.attention(*inputs[:3], backend="cudnn")
