"""The one count of a model's FLOPs, and the measured peak: MFU, and HFU with recomputation."""

from typing import NamedTuple

import jax
from jax.sharding import Mesh

from sunformer.data.batches import Work
from sunformer.models.architecture import Architecture
from sunformer.ops import int8, native
from sunformer.perf.timing import best_seconds

STEP_PASSES = 3  # a step's FLOPs over its forward pass's: each matmul has two more going backward


class Recomputed(NamedTuple):
    """What the backward pass computes a second time."""

    scores: bool = False  # by flash attention
    blocks: bool = False  # under gradient checkpointing
    logits: bool = False  # by the chunked cross-entropy

    def passes(self, layer: str) -> float:
        """Returns a layer's FLOPs in a training step, as a multiple of its forward pass's."""
        if layer.startswith("head/"):
            return STEP_PASSES + (self.logits and layer == "head/projection")
        # The scores are one of attention's two matmuls.
        return STEP_PASSES + self.blocks + (self.scores and layer.endswith("/core")) / 2


def attention_pairs(T: int, S: int, causal: bool) -> float:
    """Returns how many query-key pairs of a full row the mask leaves visible."""
    return T * ((S + 1) / 2 if causal else S)


def attention_flops(pairs: float, width: int) -> float:
    """Returns the forward FLOPs of QK^T and PV, for query-key pairs of `width` features."""
    return 4 * pairs * width


def forward_flops(a: Architecture, work: Work) -> dict[str, float]:
    """Returns the matmul FLOPs of a forward pass by layer, without padding and masked scores.

    A gated MLP's two input layers have one shape, and are counted together as `mlp/gate`.
    """
    query_width, key_width = a.heads * a.head_size, a.kv_heads * a.head_size
    flops: dict[str, float] = {}
    gate = "mlp/gate_up" if a.fused_gate else "mlp/gate"
    stacks = (
        ("encoder/blocks", a.encoder_layers, work.source_tokens, work.source_pairs),
        ("blocks", a.layers, work.tokens, work.pairs),
    )
    for stack, layers, tokens, pairs in stacks:
        per_feature = 2 * tokens * a.width  # of a matmul from or to the residual stream
        mlp = per_feature * a.feed_forward * (a.experts_per_token if a.experts else 1)
        block = {
            "attention/qkv": per_feature * (query_width + 2 * key_width),
            "attention/out": per_feature * query_width,
            "attention/core": attention_flops(pairs, query_width),
            **({gate: 2 * mlp} if a.gated else {"mlp/hidden": mlp}),
            "mlp/out": mlp,
        }
        if a.experts:
            block["mlp/router_logits"] = per_feature * a.experts
        if a.encoder_layers and stack == "blocks":
            block["cross_attention/q"] = block["cross_attention/out"] = per_feature * query_width
            block["cross_attention/kv"] = 2 * work.source_tokens * a.width * 2 * key_width
            block["cross_attention/core"] = attention_flops(work.cross_pairs, query_width)
        flops |= {f"{stack}/{n}/{k}": x for n in range(layers) for k, x in block.items()}
    if a.gathers_early:
        last = [name for name in flops if name.startswith(f"blocks/{a.layers - 1}/mlp/")]
        flops |= {name: flops[name] * work.predictions / work.tokens for name in last}
    if a.reads_images:
        flops["patch_embedding"] = 2 * work.tokens * a.width * a.channels * a.patch_size**2
    if a.head_activation:
        flops["head/dense"] = 2 * work.predictions * a.width**2
    if not a.embeds:
        flops["head/projection"] = 2 * work.predictions * a.width * (len(a.labels) or a.vocab_size)
    return flops


def step_flops(a: Architecture, work: Work, recomputed: Recomputed | None = None) -> float:
    """Returns a step's forward and backward FLOPs: those of MFU, or with `recomputed` of HFU."""
    passes = (recomputed or Recomputed()).passes
    return sum(passes(layer) * flops for layer, flops in forward_flops(a, work).items())


def measure_peak(mesh: Mesh, dtype: str) -> tuple[float, str]:
    """Returns the whole mesh's peak FLOP/s and its method. Simulated devices share their cores."""
    peak, method = local_peak(dtype)
    return peak * (jax.process_count() if jax.default_backend() == "cpu" else mesh.size), method


def local_peak(dtype: str) -> tuple[float, str]:
    """Measures the peak FLOP/s of this process's cores or of one accelerator, and says how."""
    in_int8 = dtype in int8.FORMATS
    if jax.default_backend() == "cpu" and native.library():
        isa = native.instruction_set()
        if in_int8:
            dtype = "int8"
        elif not native.is_paired(isa, dtype):
            dtype = "float32"
        return native.multiply_add_peak(dtype), f"{dtype} multiply-add loop on {isa}"
    dtype = "bfloat16" if in_int8 else dtype
    size = 1024 if jax.default_backend() == "cpu" else 8192
    # Random values, since a GPU multiplies constant ones faster than any real ones.
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    seconds = best_seconds(lambda: (x @ x).block_until_ready(), 5)
    return 2 * size**3 / seconds, f"{dtype} matrix product on XLA"
