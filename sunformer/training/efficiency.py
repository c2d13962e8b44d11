"""The model's FLOPs and a measured peak, for MFU, and for HFU, which adds recomputation."""

import time
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from sunformer.data.batches import Work
from sunformer.models.architecture import Architecture
from sunformer.ops import int8, native


class Recomputed(NamedTuple):
    """What the backward pass computes a second time."""

    scores: bool = False
    blocks: bool = False
    logits: bool = False


def forward_flops(a: Architecture, work: Work) -> dict[str, float]:
    """Of each product in a forward pass, by layer. Padding and masked scores are not counted."""
    inner, key_width = a.heads * a.head_size, a.kv_heads * a.head_size
    flops: dict[str, float] = {}
    stacks = (
        ("encoder/blocks", a.encoder_layers, work.source_tokens, work.source_pairs),
        ("blocks", a.layers, work.tokens, work.pairs),
    )
    for stack, layers, tokens, pairs in stacks:
        each = tokens * a.width
        block = {"attention/qkv": each * (inner + 2 * key_width), "attention/out": each * inner}
        block["attention/core"] = 2 * pairs * inner
        block |= {
            f"mlp/{x}": each * a.feed_forward for x in ("hidden", "out", "gate")[: 2 + a.gated]
        }
        if a.experts:
            block |= {k: x * a.experts_per_token for k, x in block.items() if k.startswith("mlp/")}
            block["mlp/router_logits"] = each * a.experts
        if a.encoder_layers and stack == "blocks":
            block |= {"cross_attention/q": each * inner, "cross_attention/out": each * inner}
            block["cross_attention/kv"] = work.source_tokens * a.width * 2 * key_width
            block["cross_attention/core"] = 2 * work.cross_pairs * inner
        flops |= {f"{stack}/{n}/{k}": 2 * x for n in range(layers) for k, x in block.items()}
    if a.gathers_early:
        last = [name for name in flops if name.startswith(f"blocks/{a.layers - 1}/mlp/")]
        flops |= {name: flops[name] * work.predictions / work.tokens for name in last}
    if a.reads_images:
        flops["patch_embedding"] = 2 * work.tokens * a.width * a.channels * a.patch_size**2
    if a.head_activation:
        flops["head/dense"] = 2 * work.predictions * a.width**2
    return flops | {
        "head/projection": 2 * work.predictions * a.width * (len(a.labels) or a.vocab_size)
    }


def step_flops(a: Architecture, work: Work, recomputed: Recomputed | None = None) -> float:
    """Forward and backward."""
    scores, blocks, logits = recomputed or Recomputed()

    def passes(layer: str) -> float:
        if layer.startswith("head/"):
            return 3 + (logits and layer == "head/projection")
        return 3 + blocks + (scores and layer.endswith("/core")) / 2

    return sum(passes(layer) * flops for layer, flops in forward_flops(a, work).items())


def measure_peak(mesh: Mesh, dtype: str) -> tuple[float, str]:
    """FLOP/s of the whole mesh, and how they were measured. Simulated devices share their cores."""
    peak, method = local_peak(dtype)
    return peak * (jax.process_count() if jax.default_backend() == "cpu" else mesh.size), method


def local_peak(dtype: str) -> tuple[float, str]:
    in_int8 = dtype in int8.FORMATS
    if jax.default_backend() == "cpu" and native.library():
        isa = native.instruction_set()
        used = "int8" if in_int8 else dtype if native.is_paired(isa, dtype) else "float32"
        return native.multiply_add_peak(used), f"{used} multiply-add loop on {isa}"
    dtype = "bfloat16" if in_int8 else dtype
    size = 1024 if jax.default_backend() == "cpu" else 8192
    # Random values, since a GPU multiplies constant ones faster than any real ones.
    x, seconds = jax.random.normal(jax.random.key(0), (size, size), dtype), []
    for _ in range(5):
        start = time.perf_counter()
        (x @ x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds), f"{dtype} matrix product on XLA"
