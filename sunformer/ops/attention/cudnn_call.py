"""XLA's two custom calls for cuDNN's flash attention, made as JAX's own function makes them.

That function gives the log-sum-exp only in 16 bits, takes none back, and always asks for a bias's
gradient. The calls are no public API, so tests/gpu compares their lowering with that function's.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sunformer.trees import Tree

_HEADS_INSIDE = 0, 2, 1, 3  # a result is shaped (B, H, T, E), and lies in memory as (B, T, H, E)
_WORKSPACE = jax.ShapeDtypeStruct((0,), jnp.uint8)  # XLA sizes it

# Each matmul's operands and its summed axis. Query and key heads are both "H".
_FORWARD_MATMULS = {"bmm1": ("BTHE", "BSHE", "E"), "bmm2": ("BHTS", "BSHE", "S")}
_BACKWARD_MATMULS = {
    "bmm1_grad_gemm1": ("BHTS", "BTHE", "T"),
    "bmm1_grad_gemm2": ("BHTS", "BSHE", "S"),
    "bmm2_grad_gemm1": ("BHTS", "BTHE", "T"),
    "bmm2_grad_gemm2": ("BTHE", "BSHE", "E"),
}


class Call(NamedTuple):
    """The inputs of cuDNN's attention, which lines up the first query with the first key."""

    q: jax.Array  # (B, T, H, E)
    k: jax.Array  # (B, S, K, E), as is v
    v: jax.Array
    bias: jax.Array | None  # (B, H or 1, T, S), in q's dtype
    scale: float
    causal: bool = False
    window: int = 0  # how many keys a causal query sees, or 0 for all


def forward(call: Call) -> tuple[jax.Array, jax.Array]:
    """Returns the output (B, T, H, E), and the float32 log-sum-exp (B, H, T)."""
    B, T, H, _ = call.q.shape
    operands = call.q, call.k, call.v, call.bias
    lse = jax.ShapeDtypeStruct((B, H, T), jnp.float32)
    out, lse_values = _run(call, "", _FORWARD_MATMULS, operands, [call.q], [lse])
    return out, lse_values


def backward(
    call: Call, out: jax.Array, lse: jax.Array, d_out: jax.Array, with_d_bias: bool
) -> list[jax.Array]:
    """Returns dq, dk, dv and perhaps d_bias. `out` and `lse` may be over more keys than these."""
    operands = call.q, call.k, call.v, lse, d_out, call.bias, out
    bias = call.bias if with_d_bias else None
    d_bias = [] if bias is None else [jax.ShapeDtypeStruct(bias.shape, bias.dtype)]
    return _run(call, "Backward", _BACKWARD_MATMULS, operands, call[:3], d_bias)


def _run(
    call: Call,
    suffix: str,
    matmuls: dict[str, tuple[str, str, str]],
    operands: Sequence[jax.Array | None],
    like: Sequence[jax.Array],
    others: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Makes a custom call, whose results are one like each of `like` and then the `others`."""
    by_head = [jax.ShapeDtypeStruct([x.shape[n] for n in _HEADS_INSIDE], x.dtype) for x in like]
    target = "__cudnn$fmhaSoftmax" if call.bias is None else "__cudnn$fmhaScaleBiasSoftmax"
    run = jax.ffi.ffi_call(
        target + suffix,
        [*by_head, *others, _WORKSPACE],
        output_layouts=[*[_HEADS_INSIDE] * len(like), *[None] * (len(others) + 1)],
        custom_call_api_version=2,
        legacy_backend_config=json.dumps(_backend_config(call, matmuls)),
        vmap_method="sequential",
    )
    results = run(*(x for x in operands if x is not None))
    return [*(x.transpose(_HEADS_INSIDE) for x in results[: len(like)]), *results[len(like) : -1]]


def _backend_config(call: Call, matmuls: dict[str, tuple[str, str, str]]) -> Tree:
    """Returns XLA's `GpuBackendConfig` as JSON, without the fields that have their defaults."""
    (B, T, H, _), S = call.q.shape, call.k.shape[1]
    config = {
        "algorithm": {
            "math_type": "TENSOR_OP_MATH",
            "tuning_knobs": {"17": "1", "24": "0"},
            "is_cudnn_frontend": True,
            "workspace_size": "0",
        },
        "fmha_scale": call.scale,
        "intermediate_tensor_shape": {
            "element_type": "BF16" if call.q.dtype == jnp.bfloat16 else "F16",
            "dimensions": list(map(str, (B, H, T, S))),
            "layout": {"minor_to_major": ["3", "2", "1", "0"]},
            "is_dynamic_dimension": [False] * 4,
        },
        "is_flash_attention": True,
        "mask_type": "CAUSAL" if call.causal else "NO_MASK",
        "seed": 42,  # of dropout, which is off
        "sliding_window_length": call.window,
        "max_seg_per_batch": 1,
    }
    for name, (left, right, summed) in matmuls.items():
        numbers = {}
        for side, axes in (("lhs", left), ("rhs", right)):
            numbers[f"{side}_contracting_dimensions"] = [str(axes.index(summed))]
            numbers[f"{side}_batch_dimensions"] = [str(axes.index(x)) for x in "BH"]
        config[f"{name}_dot_dimension_numbers"] = numbers
    return {"cudnn_fmha_backend_config": config}
