"""Both fusions as C++ kernels for the CPU: the binding of ops/native/attention_ffi.cc."""

import jax
import numpy as np

from sunformer.ops import ffi, native
from sunformer.ops.attention import binding
from sunformer.ops.attention.problem import Gradients, Operands, Options, Softmax
from sunformer.ops.attention.tiling import Tiling
from sunformer.ops.sharding import Arrays


def _attributes(options: Options, tiling: Tiling, isa: str) -> dict[str, ffi.Attribute]:
    return binding.attributes(options) | {
        "isa": isa,
        "forward_only": options.forward_only,
        "query_tile": np.int64(tiling.query_tile),
        "key_tile": np.int64(tiling.key_tile),
    }


def forward(operands: Operands, options: Options, tiling: Tiling, isa: str) -> Softmax:
    def kernel(arrays: Arrays) -> Arrays:
        return ffi.call(
            native.target("SunformerAttentionForward"),
            [arrays.get(name) for name in binding.FORWARD_OPERANDS],
            binding.forward_results(arrays),
            None,
            **_attributes(options, tiling, isa),
        )

    return Softmax(**binding.per_example(kernel, operands._asdict()))


def backward(
    operands: Operands,
    saved: Softmax,
    d_out: jax.Array,
    d_lse: jax.Array | None,
    options: Options,
    tiling: Tiling,
    wants_bias: bool,
    isa: str,
) -> Gradients:
    def kernel(arrays: Arrays) -> Arrays:
        inputs = [arrays.get(name) for name in binding.BACKWARD_OPERANDS]
        return ffi.call(
            native.target("SunformerAttentionBackward"),
            inputs,
            binding.backward_results(arrays),
            {len(inputs) - 1: 3},
            **_attributes(options, tiling, isa),
        )

    arrays = binding.backward_arrays(operands, saved, d_out, d_lse, wants_bias)
    return Gradients(**binding.per_example(kernel, arrays))
