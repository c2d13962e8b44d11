"""Model FLOP utilisation: the model's own FLOPs over a measured peak."""

import time

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from sunformer.models.gpt import ModelConfig
from sunformer.ops import native


def flops_per_token(model: ModelConfig) -> float:
    """Of the products, forward and backward. Recomputation and masked scores are not counted."""
    width, key_width = model.width, model.width * (model.kv_heads or model.heads) // model.heads
    projections = 2 * width * (width + key_width) + 8 * width * width
    attention = 2 * width * (model.seq_len + 1) / 2
    return 6 * (model.layers * (projections + attention) + width * (model.vocab_size or 0))


def measure_peak(mesh: Mesh, bfloat16: bool) -> tuple[float, str]:
    """FLOP/s of the whole mesh, and how they were measured. Simulated devices share their cores."""
    peak, method = _local_peak(bfloat16)
    return peak * (jax.process_count() if jax.default_backend() == "cpu" else mesh.size), method


def _local_peak(bfloat16: bool) -> tuple[float, str]:
    dtype = "bfloat16" if bfloat16 else "float32"
    if jax.default_backend() == "cpu" and native.library():
        return native.multiply_add_peak(bfloat16=bfloat16), f"{dtype} multiply-add loop"
    size = 1024 if jax.default_backend() == "cpu" else 8192
    x, seconds = jnp.ones((size, size), dtype), []
    for _ in range(5):
        start = time.perf_counter()
        (x @ x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds), f"{dtype} matrix product on XLA"
