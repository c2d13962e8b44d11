"""Self-attention and cross-attention layers, with GQA, RoPE, ALiBi and sliding windows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from sunformer.models.architecture import Architecture
from sunformer.models.layers import (
    INIT_STD,
    HeadNorm,
    Layer,
    Linear,
    named_layers,
    output_std,
    scoped,
)
from sunformer.models.positions import alibi, apply_rope
from sunformer.ops import cuda, kv_cache
from sunformer.ops.attention import attention
from sunformer.ops.attention.api import attend
from sunformer.ops.attention.mods import Mod
from sunformer.ops.attention.problem import ByDistance, describe
from sunformer.ops.backends import Backend, attention_options, backend_for
from sunformer.ops.dtypes import downcast
from sunformer.ops.kv_cache import BlockTable, KVCache
from sunformer.ops.tiles import Tiles
from sunformer.parallel import axes
from sunformer.parallel.axes import SEQUENCE, TENSOR
from sunformer.parallel.sequence import local_columns, ring_attention
from sunformer.precision.formats import Format
from sunformer.precision.observers import Observers

Ids = Array | np.ndarray  # integers or flags, which may still be on the host
# From so many tokens for each input feature, a copy of q, k and v far outweighs one of the kernel.
_SPLIT_FROM = 8


class Positions(NamedTuple):
    """The token positions that RoPE, ALiBi and learned position embeddings read."""

    queries: Array  # (B or 1, T)
    keys: Array  # (B or 1, S); with a cache, how far ahead of its query each key is


class SharedPrefix(NamedTuple):
    """The attention mask of examples that have two continuations, as in `Packing.branches`."""

    branches: Array  # (B, T), of whole rows
    positions: Array  # (B, T): both continuations count on from the prefix

    def visible(self, window: int | None) -> Array:
        """Returns the mask (B, 1, T, S), from this device's queries to a whole row's keys."""
        queries = SharedPrefix(*(local_columns(x)[:, None, :, None] for x in self))
        keys = SharedPrefix(*(x[:, None, None, :] for x in self))
        visible = (keys.branches == 0) | (keys.branches == queries.branches)
        if window is None:
            return visible
        return visible & (queries.positions - keys.positions < window)


class Mask(NamedTuple):
    """An attention mask and bias, as the arguments of `sunformer.attention` with these names."""

    segment_ids: Ids | None = None
    kv_segment_ids: Ids | None = None
    mask: Ids | None = None
    bias: Array | ByDistance | None = None
    view: BlockTable | None = None  # with a cache, in place of the first three
    mask_mod: Mod | None = None
    score_mod: Mod | None = None
    shared_prefix: SharedPrefix | None = None  # in place of `mask`


def _sharded_attention(
    q: Array, k: Array, v: Array, *, fusion: str, backend: str, tiles: Tiles, **options: Any
) -> Array:
    """Computes attention for this device's heads, by ring attention if the sequence is sharded."""
    options["head_offset"] = q.shape[2] * axes.index(TENSOR)
    if axes.size(SEQUENCE) == 1:
        return attend(*describe(q, k, v, **options), fusion, backend, tiles)
    mask = options.pop("mask", None)  # which has the keys of all devices
    operands, static = describe(q, k, v, **options)
    return ring_attention(operands._replace(mask=mask), static, fusion, backend, tiles)


class AttentionCore(Layer):
    """Scaled dot-product attention. The softmax between its matmuls is float32 in every format."""

    on_mesh = False

    @scoped
    def __call__(self, q: Array, k: Array, v: Array, scales: Observers, **options: Any) -> Array:
        """Attends from queries (B, T, H, E) to keys and values (B, S, K, E), giving (B, T, H · E).

        With `dropout_key=None` there is no dropout.
        """
        if options["dropout_key"] is None:
            options["dropout_rate"] = 0.0
        operands = (downcast(x, self.format.activation_dtype) for x in (q, k, v))
        run = _sharded_attention if self.on_mesh else attention
        y = run(*operands, **(attention_options(self.kernels) | options))
        source = None if scales is None else jnp.concatenate([x.ravel() for x in (q, k, v)])
        return self.output(y, scales, source=source).reshape(*y.shape[:2], -1)

    def store(self, cache: KVCache, k: Array, v: Array, table: BlockTable) -> KVCache:
        """Returns the KV cache with keys and values (1, T, K, E) written to their slots."""
        return kv_cache.store(cache, k[0], v[0], table, self.kernels)

    @scoped
    def from_cache(
        self, q: Array, cache: KVCache, mask: Mask, scale: float, window: int | None = None
    ) -> Array:
        """Attends from queries (1, T, H, E) to the KV cache, giving (1, T, H · E)."""
        assert mask.view is not None
        assert not isinstance(mask.bias, ByDistance)
        bias = None if mask.bias is None else mask.bias[0, :, 0]
        mods = mask.mask_mod, mask.score_mod
        y = kv_cache.attend(
            q[0], cache, mask.view, self.kernels, scale=scale, window=window, bias=bias, mods=mods
        )
        return self.output(y, None).reshape(*q.shape[:2], -1)


class MultiHeadAttention(nnx.Module):
    """Self-attention: one projection to q, k and v, `sunformer.attention`, and a projection back.

    Args:
      width: of the input and the output.
      heads: query heads.
      kv_heads: key heads, which must divide `heads` and default to it. Fewer gives GQA.
      head_size: defaults to `width / heads`.
      use_bias: whether the projections have biases.
      dropout_rate: of the attention weights, in calls that pass a `dropout_key`.
      out_std: of the output projection's initial weights.
      format: of the projections and the attention. Results are float32 arrays, or bfloat16 ones
        if both its compute and gradient formats are.
    """

    rewrites_qk = False  # by RoPE or a norm, between `project` and attention

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        use_bias: bool = True,
        dropout_rate: float = 0.0,
        out_std: float = INIT_STD,
        format: Format | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        kv_heads = heads if kv_heads is None else kv_heads
        if min(heads, kv_heads) < 1 or heads % kv_heads:
            raise ValueError(f"kv_heads={kv_heads} must be positive and divide heads={heads}")
        if head_size is None and width % heads:
            raise ValueError(f"heads={heads} must divide width={width}, or pass head_size")
        self.width, self.heads, self.kv_heads = width, heads, kv_heads
        self.head_size = head_size or width // heads
        self.dropout_rate = dropout_rate
        self.qkv = Linear(width, (heads + 2 * kv_heads) * self.head_size, bias=use_bias, rngs=rngs)
        self.core = AttentionCore()
        self.out = Linear(heads * self.head_size, width, bias=use_bias, std=out_std, rngs=rngs)
        for _, layer in named_layers(self):
            layer.format = format or Format()

    def __call__(
        self,
        x: Array | np.ndarray,
        *,
        dropout_key: Array | None = None,
        scales: Observers = None,
        **options: Any,
    ) -> Array:
        """Applies self-attention to (B, T, width). `options` go to `sunformer.attention`."""
        if x.ndim != 3 or x.shape[-1] != self.width:
            raise ValueError(f"x must have shape (batch, length, {self.width}), got {x.shape}")
        q, k, v = self.project(jnp.asarray(x), scales)
        y = self.core(
            q, k, v, scales, dropout_rate=self.dropout_rate, dropout_key=dropout_key, **options
        )
        return self.out(y, scales)

    def project(self, x: Array, scales: Observers) -> tuple[Array, Array, Array]:
        """Projects `x` to queries (B, T, H, E), and keys and values (B, T, K, E), before RoPE."""
        if (passes := self._split_passes(x, scales)) != "none":
            width = self.qkv.kernel.shape[1]  # this device's
            kv_width = width * self.kv_heads // (self.heads + 2 * self.kv_heads)
            cuts = [width - 2 * kv_width, width - kv_width]
            parts = self.qkv.in_parts(x, cuts, backward_too=passes == "both")
            q, k, v = (y.reshape(*x.shape[:2], -1, self.head_size) for y in parts)
            return q, k, v
        qkv = self.qkv(x, scales).reshape(*x.shape[:2], -1, self.head_size)
        kv_heads = qkv.shape[2] * self.kv_heads // (self.heads + 2 * self.kv_heads)  # this device's
        q, k, v = jnp.split(qkv, [qkv.shape[2] - 2 * kv_heads, qkv.shape[2] - kv_heads], axis=2)
        return q, k, v

    def _split_passes(self, x: Array, scales: Observers) -> str:
        """Returns the passes in which q, k and v get a matmul each, as `kernels.split_qkv` does.

        A GPU's attention reads each from a buffer of its own. So XLA copies them out of one
        matmul's result, unless RoPE or a norm rewrites them anyway.
        """
        if not (isinstance(self.qkv, Linear) and self.qkv.is_bare_bfloat16(scales)):
            return "none"
        kernels, tokens = self.qkv.kernels, x.shape[0] * x.shape[1]
        if kernels.split_qkv != "auto":
            return kernels.split_qkv
        if not cuda.gpu() or self.rewrites_qk or jax.export.is_symbolic_dim(tokens):
            return "none"
        is_ours = backend_for(kernels, "linear") in ("auto", "cublaslt")
        return "forward" if is_ours and tokens >= _SPLIT_FROM * self.width else "none"


class SelfAttention(MultiHeadAttention):
    """The block's self-attention, with any QK norm, RoPE, ALiBi, sliding window and KV cache.

    Subclasses override `project`. On a tensor axis, `qkv` is column-parallel and `out` is
    row-parallel.
    """

    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        super().__init__(
            a.width,
            a.heads,
            kv_heads=a.kv_heads,
            head_size=a.head_size,
            use_bias=a.attention_bias,
            dropout_rate=a.dropout,
            out_std=output_std(a),
            rngs=rngs,
        )
        self.architecture = a
        self.core.on_mesh = self.out.row_parallel = True
        self.rewrites_qk = a.head_norm or a.positions == "rotary"
        if not a.attention_out_bias:
            self.out.bias = nnx.data(None)
        if a.head_norm:
            self.query_norm, self.key_norm = HeadNorm(a), HeadNorm(a)

    def __call__(  # type: ignore[override]
        self,
        x: Array,
        positions: Positions,
        mask: Mask,
        cache: KVCache | None,
        key: Array | None,
        scales: Observers,
    ) -> tuple[Array, KVCache | None]:
        """Returns the output (B, T, D), and the KV cache with x's keys and values in it."""
        a = self.architecture
        q, k, v = self.project(x, scales)
        if a.head_norm:
            q, k = self.query_norm(q, scales), self.key_norm(k, scales)
        if a.positions == "rotary":
            rope = a.frequencies, a.interleaved, Backend.named(self.core.kernels.backend)
            q, k = (apply_rope(y, positions.queries, *rope) for y in (q, k))
        if a.positions == "alibi":
            heads = q.shape[2] * axes.index(TENSOR) + jnp.arange(q.shape[2])
            mask = mask._replace(bias=alibi(a.heads, positions.keys)[:, heads])
        if cache is not None and mask.view is not None:
            cache = self.core.store(cache, k, v, mask.view)
            y = self.core.from_cache(q, cache, mask, _softmax_scale(a), a.window)
        else:
            options = _options(a, mask) | {"causal": a.causal, "window": a.window}
            if mask.shared_prefix:  # whose window is over positions, and not columns
                options |= {"mask": mask.shared_prefix.visible(a.window), "window": None}
            y = self.core(q, k, v, scales, dropout_key=key, **options)
        return self.out(y, scales), cache


class CrossAttention(nnx.Module):
    """Cross-attention: queries from a decoder, and keys and values from an encoder's output."""

    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = a
        inner, bias = a.heads * a.head_size, a.attention_bias
        self.q = Linear(a.width, inner, bias=bias, rngs=rngs)
        self.kv = Linear(a.width, 2 * a.kv_heads * a.head_size, bias=bias, rngs=rngs)
        self.core = AttentionCore()
        self.out = Linear(inner, a.width, bias=bias, std=output_std(a), rngs=rngs)
        self.core.on_mesh = self.out.row_parallel = True

    def project_kv(self, memory: Array, scales: Observers = None) -> tuple[Array, Array]:
        """Projects the encoder's output (B, S, D) to keys and values (B, S, K, E)."""
        kv = self.kv(memory, scales).reshape(*memory.shape[:2], -1, self.architecture.head_size)
        k, v = jnp.split(kv, 2, axis=2)
        return k, v

    def __call__(
        self, x: Array, memory: Array | KVCache, mask: Mask, key: Array | None, scales: Observers
    ) -> Array:
        a = self.architecture
        q = self.q(x, scales).reshape(*x.shape[:2], -1, a.head_size)
        if isinstance(memory, KVCache):
            return self.out(self.core.from_cache(q, memory, mask, _softmax_scale(a)), scales)
        k, v = self.project_kv(memory, scales)
        return self.out(self.core(q, k, v, scales, dropout_key=key, **_options(a, mask)), scales)


def _softmax_scale(a: Architecture) -> float:
    """Returns the softmax scale, which multiplies the attention scores."""
    return (a.score_width or a.head_size) ** -0.5 if a.scaled_scores else 1.0


def _options(a: Architecture, mask: Mask) -> dict[str, object]:
    """Returns the mask, dropout rate and scale as keywords of `sunformer.attention`."""
    masks = {k: x for k, x in mask._asdict().items() if k not in ("view", "shared_prefix")}
    return masks | {"dropout_rate": a.dropout, "scale": _softmax_scale(a)}
