"""The model's FLOPs and a measured peak, for MFU, and for HFU, which adds recomputation."""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from sunformer.models.gpt import ModelConfig
from sunformer.ops import native


class Recomputed(NamedTuple):
    """What the backward pass computes a second time."""

    scores: bool = False
    blocks: bool = False
    logits: bool = False


def flops_per_token(model: ModelConfig, recomputed: Recomputed | None = None) -> float:
    """Of the products, forward and backward. Masked scores are not counted."""
    scores, blocks, logits = recomputed or Recomputed()
    width, key_width = model.width, model.width * (model.kv_heads or model.heads) // model.heads
    projections = 2 * width * (width + key_width) + 8 * width * width
    one_side = width * (model.seq_len + 1) / 2  # of attention: the scores, or the values
    block = (3 + blocks) * (projections + 2 * one_side) + scores * one_side
    return 2 * (model.layers * block + (3 + logits) * width * (model.vocab_size or 0))


def measure_peak(mesh: Mesh, dtype: str) -> tuple[float, str]:
    """FLOP/s of the whole mesh, and how they were measured. Simulated devices share their cores."""
    peak, method = _local_peak(dtype)
    return peak * (jax.process_count() if jax.default_backend() == "cpu" else mesh.size), method


def _local_peak(dtype: str) -> tuple[float, str]:
    if jax.default_backend() == "cpu" and native.library():
        paired = native.is_paired(native.instruction_set(), dtype)
        method = f"{dtype if paired else 'float32'} multiply-add loop on {native.instruction_set()}"
        return native.multiply_add_peak(bfloat16=paired), method
    size = 1024 if jax.default_backend() == "cpu" else 8192
    x, seconds = jnp.ones((size, size), dtype), []
    for _ in range(5):
        start = time.perf_counter()
        (x @ x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds), f"{dtype} matrix product on XLA"
