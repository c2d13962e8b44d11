"""Both fusions as C++ kernels for the CPU: the binding of ops/native/attention_ffi.cc."""

import jax
import numpy as np

from sunformer.ops import ffi, native
from sunformer.ops.attention import binding
from sunformer.ops.attention.problem import Gradients, Operands, Options, Softmax
from sunformer.ops.attention.tiling import AttentionPlan, choose_tiling, with_tiles
from sunformer.ops.dispatch import NATIVE, Kernels
from sunformer.ops.sharding import Arrays
from sunformer.ops.tiles import Tiles
from sunformer.perf.machine import fast_memory_bytes


def _refusal(_: Operands, __: Options, fusion: str) -> str | None:
    return "its kernels are fused, and fusion='none' runs on XLA" if fusion == "none" else None


def plan(operands: Operands, fusion: str, tiles: Tiles | None) -> AttentionPlan:
    (_, T, _, E), S, isa = operands.q.shape, operands.k.shape[1], native.instruction_set()
    size = 2 if native.is_paired(isa, operands.q.dtype.name) else 4
    tiling = choose_tiling(T, S, E, fast_memory_bytes(), fusion=fusion, operand_bytes=size)
    return AttentionPlan("native", *with_tiles(tiling, tiles), isa)


def _attributes(options: Options, plan: AttentionPlan) -> dict[str, ffi.Attribute]:
    return binding.attributes(options) | {
        "isa": plan.instruction_set,
        "forward_only": options.forward_only,
        "query_tile": np.int64(plan.tiling.query_tile),
        "key_tile": np.int64(plan.tiling.key_tile),
    }


def forward(operands: Operands, options: Options, plan: AttentionPlan) -> Softmax:
    def kernel(arrays: Arrays) -> Arrays:
        return ffi.call(
            native.target("SunformerAttentionForward"),
            [arrays.get(name) for name in binding.FORWARD_OPERANDS],
            binding.forward_results(arrays),
            None,
            **_attributes(options, plan),
        )

    return Softmax(**binding.per_example(kernel, operands._asdict()))


def backward(
    operands: Operands,
    saved: Softmax,
    d_out: jax.Array,
    d_lse: jax.Array | None,
    options: Options,
    plan: AttentionPlan,
    wants_bias: bool,
) -> Gradients:
    def kernel(arrays: Arrays) -> Arrays:
        inputs = [arrays.get(name) for name in binding.BACKWARD_OPERANDS]
        return ffi.call(
            native.target("SunformerAttentionBackward"),
            inputs,
            binding.backward_results(arrays),
            {len(inputs) - 1: 3},
            **_attributes(options, plan),
        )

    arrays = binding.backward_arrays(operands, saved, d_out, d_lse, wants_bias)
    return Gradients(**binding.per_example(kernel, arrays))


NATIVE.register("attention", Kernels(forward, backward, plan), refusal=_refusal)
