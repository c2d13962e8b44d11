"""The layers that every model shares.

Shapes: B batch, T positions, D width, H query heads, K key heads, E head size, V vocabulary.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Integer

from sunformer.ops.attention import attention

INIT_STD = 0.02


def _normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape, jnp.float32))


def _per_feature(vector: nnx.Param, x: Array) -> Array:
    return jax.lax.broadcast_to_rank(vector[...], x.ndim)


class Linear(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, *, bias: bool, std: float = INIT_STD, rngs: nnx.Rngs
    ) -> None:
        self.kernel = _normal(rngs, (inputs, outputs), std)
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias else None

    def __call__(self, x: Float[Array, "B T inputs"]) -> Float[Array, "B T outputs"]:
        y = x @ self.kernel[...]
        return y if self.bias is None else y + _per_feature(self.bias, y)


class Embedding(nnx.Module):
    def __init__(self, count: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.table = _normal(rngs, (count, width), INIT_STD)

    def __call__(self, ids: Integer[Array, "B T"]) -> Float[Array, "B T D"]:
        return self.table[...][ids]


class LayerNorm(nnx.Module):
    def __init__(self, width: int, *, bias: bool, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon
        self.gain = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32)) if bias else None

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        y = jax.nn.standardize(x, epsilon=self.epsilon, algorithm="stable")
        y *= _per_feature(self.gain, y)
        return y if self.bias is None else y + _per_feature(self.bias, y)


class FeedForward(nnx.Module):
    def __init__(self, width: int, *, bias: bool, out_std: float, rngs: nnx.Rngs) -> None:
        self.hidden = Linear(width, 4 * width, bias=bias, rngs=rngs)
        self.out = Linear(4 * width, width, bias=bias, std=out_std, rngs=rngs)

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        return self.out(jax.nn.gelu(self.hidden(x), approximate=False))


class MultiHeadAttention(nnx.Module):
    """Self-attention: one projection to q, k and v, `sunformer.attention`, and a projection back.

    Args:
      width: of the input and the output.
      heads: query heads.
      kv_heads: key heads, which must divide `heads`. Defaults to `heads`.
      head_size: defaults to `width / heads`.
      use_bias: whether the projections have biases.
      dropout_rate: of the attention weights, in calls that pass a `dropout_key`.
      out_std: of the output projection's initial weights.
    """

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
        self.out = Linear(heads * self.head_size, width, bias=use_bias, std=out_std, rngs=rngs)

    def __call__(self, x: Array, *, dropout_key: Array | None = None, **options: Any) -> Array:
        """From (B, T, width) to the same. `options` are those of `sunformer.attention`."""
        if x.ndim != 3 or x.shape[-1] != self.width:
            raise ValueError(f"x must have shape (batch, length, {self.width}), got {x.shape}")
        B, T, _ = x.shape
        H, K, E = self.heads, self.kv_heads, self.head_size
        q, k, v = jnp.split(self.qkv(x).reshape(B, T, H + 2 * K, E), [H, H + K], axis=2)
        rate = 0.0 if dropout_key is None else self.dropout_rate
        y = attention(q, k, v, dropout_rate=rate, dropout_key=dropout_key, **options)
        return self.out(y.reshape(B, T, H * E))
