"""Flash attention with every option on an NVIDIA GPU: the binding of ops/cuda/attention.cu."""

import jax
import jax.numpy as jnp

from sunformer.ops import cuda
from sunformer.ops.attention import binding
from sunformer.ops.attention.problem import Operands, Options
from sunformer.ops.attention.tiling import AttentionPlan
from sunformer.ops.dispatch import CUDA
from sunformer.ops.sharding import Arrays

TILE = 64  # of queries and of keys, as in ops/cuda/tiles.cuh
_PLAN = AttentionPlan("cuda", "fine", TILE, TILE)


def refusal(operands: Operands, _: Options, fusion: str) -> str | None:
    """Returns why the CUDA kernels cannot run a call, or None. The reasons hold for cuDNN too."""
    E = operands.q.shape[3]
    if fusion not in ("auto", "fine"):
        return f"its fusion is fine, not {fusion!r}"
    if operands.has_mods:
        return "it takes no mask_mod or score_mod"
    if operands.q.dtype == jnp.float32:
        return "it takes only bfloat16 and float16"
    if (gpu := cuda.gpu()) and gpu.largest_head < E:
        return f"its head size is at most {gpu.largest_head} on this GPU"
    return f"its head size is a multiple of 8, not {E}" if E % 8 else None


def _bounds(segments: jax.Array | None) -> jax.Array | None:
    """Returns the least and greatest segment id of each tile, (B, tiles, 2).

    Tiles whose ranges do not meet are skipped. Any order of the ids is right. This one puts 0 last,
    where packed rows have their padding.
    """
    if segments is None:
        return None
    ranks = jnp.pad(segments, ((0, 0), (0, -segments.shape[1] % TILE)), "edge") + (2**31 - 1)
    tiles = ranks.reshape(len(ranks), -1, TILE)
    return jnp.stack([tiles.min(2), tiles.max(2)], axis=2)


def _inputs(arrays: Arrays, names: tuple[str, ...]) -> list[jax.Array | None]:
    bounds = [_bounds(arrays.get(name)) for name in ("q_segments", "k_segments")]
    return [*bounds, *map(arrays.get, names)]


def _forward(arrays: Arrays, options: Options, _: AttentionPlan) -> Arrays:
    inputs, results = _inputs(arrays, binding.FORWARD_OPERANDS), binding.forward_results(arrays)
    attributes = binding.attributes(options)
    return cuda.call("SunformerCudaAttentionForward", inputs, results, None, **attributes)


def _backward(arrays: Arrays, options: Options, _: AttentionPlan) -> Arrays:
    inputs = _inputs(arrays, binding.BACKWARD_OPERANDS)
    scratch = jax.ShapeDtypeStruct((*arrays["peak"].shape, 4), jnp.float32)
    results = cuda.call(
        "SunformerCudaAttentionBackward",
        inputs,
        binding.backward_results(arrays) | {"queries": scratch},
        {len(inputs) - 1: 3},
        **binding.attributes(options),
    )
    del results["queries"]
    return results


_KERNELS = binding.per_example(_forward, _backward, lambda *_: _PLAN)
CUDA.register("attention", _KERNELS, refusal=refusal)
