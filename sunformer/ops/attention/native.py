"""Flash attention as C++ kernels for the CPU: the binding of ops/native/attention_ffi.cc."""

import numpy as np

from sunformer.ops import ffi, native
from sunformer.ops.attention import binding
from sunformer.ops.attention.problem import Operands, Options
from sunformer.ops.attention.tiling import AttentionPlan, choose_tiling, with_tiles
from sunformer.ops.dispatch import NATIVE
from sunformer.ops.sharding import Arrays
from sunformer.ops.tiles import Tiles
from sunformer.perf.machine import fast_memory_bytes

_MOST_BYTES = 1 << 20  # larger tiles save nothing, and two threads may share a core's cache


def _refusal(operands: Operands, _: Options, fusion: str) -> str | None:
    if operands.score_mod and not operands.score_mod.is_additive:
        return "it takes a score_mod only if that is `score + term`, with no score in the term"
    return "its kernels are fused, and fusion='none' runs on XLA" if fusion == "none" else None


def _plan(operands: Operands, fusion: str, tiles: Tiles | None) -> AttentionPlan:
    (_, T, _, E), S = operands.q.shape, operands.k.shape[1]
    isa = native.instruction_set()
    size = 2 if native.is_paired(isa, operands.q.dtype.name) else 4
    tiling = choose_tiling(
        T, S, E, min(fast_memory_bytes(), _MOST_BYTES), fusion=fusion, operand_bytes=size
    )
    return AttentionPlan("native", *with_tiles(tiling, tiles), isa)


def _attributes(options: Options, plan: AttentionPlan) -> dict[str, ffi.Attribute]:
    return binding.attributes(options) | {
        "by_distance": options.diagonal is not None,
        "isa": plan.instruction_set,
        "forward_only": options.forward_only,
        "query_tile": np.int64(plan.tiling.query_tile),
        "key_tile": np.int64(plan.tiling.key_tile),
    }


def _forward(arrays: Arrays, options: Options, plan: AttentionPlan) -> Arrays:
    inputs = [arrays.get(name) for name in binding.FORWARD_OPERANDS]
    target, results = native.target("SunformerAttentionForward"), binding.forward_results(arrays)
    return ffi.call(target, inputs, results, None, **_attributes(options, plan))


def _backward(arrays: Arrays, options: Options, plan: AttentionPlan) -> Arrays:
    inputs = [arrays.get(name) for name in binding.BACKWARD_OPERANDS]
    target, results = native.target("SunformerAttentionBackward"), binding.backward_results(arrays)
    return ffi.call(target, inputs, results, {len(inputs) - 1: 3}, **_attributes(options, plan))


NATIVE.register("attention", binding.per_example(_forward, _backward, _plan), refusal=_refusal)
