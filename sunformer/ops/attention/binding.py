"""The FFI layout of an attention call, for kernels that treat each example and head alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.ops import dropout, ffi
from sunformer.ops.attention.problem import Backward, Gradients, Operands, Options, Softmax, Wanted
from sunformer.ops.attention.tiling import PANEL, AttentionPlan
from sunformer.ops.dispatch import Kernels
from sunformer.ops.sharding import Arrays, Given, call_per_example, present
from sunformer.trees import Function

_AXES = {
    **dict.fromkeys(("q", "out", "d_out", "dq"), "BTHE"),
    **dict.fromkeys(("k", "v", "dk", "dv"), "BSHE"),
    **dict.fromkeys(("bias", "mask", "d_bias"), "BHTS*"),
    **dict.fromkeys(("peak", "logsum", "d_lse"), "BHT"),
    **{"offsets": "B2", "q_segments": "BT", "k_segments": "BS", "seeds": "BH"},
}
# In the order of ops/native/attention_call.h.
FORWARD_OPERANDS = Operands._fields[:-2]  # no kernel takes the mods
BACKWARD_OPERANDS = (*FORWARD_OPERANDS, *Softmax._fields, "d_out", "d_lse", "d_bias")


Pass = Callable[[Arrays, Options, AttentionPlan], Arrays]


def attributes(options: Options) -> dict[str, ffi.Attribute]:
    """Returns the FFI attributes that the CPU and CUDA handlers share."""
    return {
        "behind": np.int64(options.behind),
        "ahead": np.int64(options.ahead),
        "scale": np.float32(options.scale),
        "softcap": np.float32(options.softcap or 0),
        "drop_below": dropout.drop_below(options.dropout_rate),
        "keep_scale": np.float32(1 / (1 - options.dropout_rate)),
    }


def forward_results(arrays: Arrays) -> ffi.Results:
    """Returns the shapes and dtypes of the forward handler's results."""
    B, T, H, _ = arrays["q"].shape
    per_row = jax.ShapeDtypeStruct((B, H, T), jnp.float32)
    return {"out": arrays["q"], "peak": per_row, "logsum": per_row}


def backward_results(arrays: Arrays) -> ffi.Results:
    """Returns the shapes and dtypes of the backward handler's results."""
    return {"dq": arrays["q"], "dk": arrays["k"], "dv": arrays["v"], "d_bias": arrays.get("d_bias")}


def per_example(forward: Pass, backward: Pass, plan: Function) -> Kernels:
    """Wraps a forward and a backward pass as `Kernels` that can be mapped and sharded.

    The backward pass gets zeros as `d_bias`, to add to, if that gradient is wanted.
    """

    def call(kernel: Pass, arrays: Given, options: Options, plan: AttentionPlan) -> Arrays:
        return call_per_example(lambda a: kernel(a, options, plan), present(arrays), _AXES, "q")

    def run_forward(operands: Operands, options: Options, plan: AttentionPlan) -> Softmax:
        return Softmax(**call(forward, operands._asdict(), options, plan))

    def run_backward(
        given: Backward, options: Options, plan: AttentionPlan, wanted: Wanted
    ) -> Gradients:
        operands, saved, d_out, d_lse = given
        arrays = operands._asdict() | saved._asdict() | {"d_out": d_out, "d_lse": d_lse}
        if wanted.bias and operands.bias is not None:
            (B, T, H, _), S = operands.q.shape, operands.k.shape[1]
            b, h, t, _ = operands.bias.shape
            # The CPU's tasks take turns on a shared gradient by groups of queries. A bias that is
            # the same for all queries leaves no turns to take, so each head gets a row of its own.
            shape = (b, h, T, S) if t == T else (B, H, 1, S)
            if options.diagonal is not None:  # and so does each tile of keys, in whole panels
                key_tile = -(-plan.tiling.key_tile // PANEL) * PANEL
                shape = B, H, -(-S // key_tile), T + S - 1
            arrays["d_bias"] = jnp.zeros(shape, jnp.float32)
        found = call(backward, arrays, options, plan)
        return Gradients(found["dq"], found["dk"], found["dv"], found.get("d_bias"))

    return Kernels(run_forward, run_backward, plan)
