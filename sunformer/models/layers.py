"""The layers that every model shares.

Shapes: B batch, T positions, D width, H query heads, K key heads, E head size, V vocabulary.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Integer

from sunformer.ops import cross_entropy
from sunformer.ops.activation import activate
from sunformer.ops.attention import attention
from sunformer.ops.backends import Backend, KernelConfig, as_rows
from sunformer.ops.dtypes import narrow
from sunformer.ops.norm import add_norm
from sunformer.ops.recompute import recomputed
from sunformer.precision.formats import Format
from sunformer.precision.probes import Gauge, Probes, probe_for

INIT_STD = 0.02


def _normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape, jnp.float32))


class Layer(nnx.Module):
    """What a policy gives a format to. Its results are rounded to that format."""

    path = ""
    format = Format()
    kernels = KernelConfig()

    def output(self, y: Array, scales: Probes, source: Array | None = None) -> Array:
        return self.format.output(y, probe_for(scales, self.path), source=source)

    def product(
        self, x: Array, kernel: Array, bias: Array | None, scales: Probes, wide: bool = False
    ) -> Array:
        probe, options = probe_for(scales, self.path), self.kernels.for_products()
        return self.format.linear(x, kernel, bias, probe, wide_output=wide, **options)

    def is_plain(self, scales: Probes) -> bool:
        """Whether `output` would do nothing, so that a fused op may pass it by."""
        return self.format == Format() and not isinstance(probe_for(scales, self.path), Gauge)


def _scoped(method: Callable[..., Any]) -> Callable[..., Any]:
    """Names a layer's operations by its path, in profiles."""

    @functools.wraps(method)
    def scoped(self: Layer, *args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(self.path or type(self).__name__):
            return method(self, *args, **kwargs)

    return scoped


def named_layers(module: nnx.Module, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """The layers below a module by path, in the order that they were made."""
    children = enumerate(module) if isinstance(module, nnx.List) else vars(module).items()
    for name, child in children:
        if isinstance(child, Layer):
            yield f"{prefix}{name}", child
        elif isinstance(child, nnx.Module):
            yield from named_layers(child, f"{prefix}{name}/")


class Linear(Layer):
    def __init__(
        self, inputs: int, outputs: int, *, bias: bool, std: float = INIT_STD, rngs: nnx.Rngs
    ) -> None:
        self.kernel = _normal(rngs, (inputs, outputs), std)
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias else None

    @_scoped
    def __call__(
        self, x: Float[Array, "B T inputs"], scales: Probes = None
    ) -> Float[Array, "B T outputs"]:
        bias = None if self.bias is None else self.bias[...]
        return self.product(x, self.kernel[...], bias, scales)


class Embedding(Layer):
    def __init__(self, count: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.table = _normal(rngs, (count, width), INIT_STD)

    @_scoped
    def __call__(self, ids: Integer[Array, "B T"], scales: Probes = None) -> Float[Array, "B T D"]:
        return self.output(self.table[...][ids], scales, source=ids)


class TiedHead(nnx.Module):
    """The projection onto the embedding's rows, and the loss of its logits."""

    def __init__(self) -> None:
        self.projection, self.logits = Layer(), Layer()

    def __call__(self, x: Array, table: Array, scales: Probes = None) -> Array:
        y = self.projection.product(x, table.T, None, scales, wide=True)
        return self.logits.output(y, scales)

    def loss(
        self, x: Array, table: Array, targets: Array, weights: Array, scales: Probes = None
    ) -> Array:
        """The weighted sum of cross-entropy. Only one chunk's logits exist at a time."""
        chunk, format = self._chunk(len(table)), self.projection.format
        if self._is_fused(scales):
            options = self.projection.kernels.for_products()
            options.update(dtype=format.compute, chunk=chunk)
            return cross_entropy.linear_cross_entropy(x, table, targets, weights, **options)

        # A gradient that needs a loss scale cannot be formed early, so logits are recomputed.
        def of_chunk(rows: tuple[Array, Array, Array]) -> Array:
            return cross_entropy.reference(self(rows[0], table, scales), *rows[1:]).sum()

        rows = as_rows(x), targets.ravel(), weights.ravel()
        if targets.size <= chunk:
            return of_chunk(rows)
        return jax.lax.map(jax.checkpoint(of_chunk), cross_entropy.in_chunks(rows, chunk)).sum()

    def recomputes(self, tokens: int, vocab_size: Any) -> bool:
        return not self._is_fused(None) and tokens > self._chunk(vocab_size)

    def _is_fused(self, scales: Probes) -> bool:
        format = self.projection.format
        return self.logits.is_plain(scales) and format.compute == format.gradients != "float16"

    def _chunk(self, vocab_size: int) -> int:
        return self.projection.kernels.loss_chunk or cross_entropy.default_chunk(vocab_size)


class Stream(NamedTuple):
    """The residual stream, `x + pending`. The next norm does the sum in its own pass."""

    x: Array
    pending: Array | None = None

    def summed(self) -> Array:
        return self.x if self.pending is None else self.x + self.pending


class Residual(Layer):
    """The stream after a branch is added to it."""

    @_scoped
    def __call__(
        self, x: Float[Array, "B T D"], y: Float[Array, "B T D"], scales: Probes = None
    ) -> Stream:
        if self.is_plain(scales):
            return Stream(x, y)
        return Stream(self.output(x + y, scales, source=jnp.maximum(abs(x), abs(y))))


class LayerNorm(Layer):
    def __init__(self, width: int, *, bias: bool, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon
        self.gain = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32)) if bias else None

    @_scoped
    def __call__(self, stream: Stream, scales: Probes = None) -> tuple[Array, Array]:
        """The stream's value, and its norm."""
        affine = self.gain[...], None if self.bias is None else self.bias[...]
        x, y = add_norm(*stream, *affine, epsilon=self.epsilon, backend=self.kernels.backend)
        return x, self.output(y, scales, source=x)


class FeedForward(nnx.Module):
    def __init__(self, width: int, *, bias: bool, out_std: float, rngs: nnx.Rngs) -> None:
        self.hidden = Linear(width, 4 * width, bias=bias, rngs=rngs)
        self.out = Linear(4 * width, width, bias=bias, std=out_std, rngs=rngs)

    def __call__(self, x: Float[Array, "B T D"], scales: Probes = None) -> Float[Array, "B T D"]:
        stored, backend = self.hidden.format.compute, self.hidden.kernels.backend
        scope = f"{self.hidden.path.removesuffix('hidden')}activation"

        def second_half(x: Array, out: Linear, scales: Probes) -> Array:
            with jax.named_scope(scope):
                x = activate(x, dtype=stored, backend=backend)
            return out(x, scales)

        x = self.hidden(x, scales)
        if backend == "xla":
            return second_half(x, self.out, scales)
        # The activation is a quarter of what a block would save, and natively it is cheap to redo.
        return recomputed(second_half, stored, Backend.named(backend), x, self.out, scales)


class AttentionCore(Layer):
    """The two products of attention. The softmax between them is float32 in every format."""

    @_scoped
    def __call__(self, qkv: Array, heads: int, scales: Probes, **options: Any) -> Array:
        key_heads = (qkv.shape[2] - heads) // 2
        q, k, v = jnp.split(narrow(qkv, self.format.compute), [heads, heads + key_heads], axis=2)
        y = attention(q, k, v, **(self.kernels.for_attention() | options))
        return self.output(y, scales, source=qkv)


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
      format: of the projections and the attention. Results are float32 arrays, or bfloat16 ones
        if both its compute and gradient formats are.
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
        self, x: Any, *, dropout_key: Array | None = None, scales: Probes = None, **options: Any
    ) -> Array:
        """From (B, T, width) to the same. `options` are those of `sunformer.attention`."""
        if x.ndim != 3 or x.shape[-1] != self.width:
            raise ValueError(f"x must have shape (batch, length, {self.width}), got {x.shape}")
        B, T, _ = x.shape
        qkv = self.qkv(jnp.asarray(x), scales).reshape(B, T, -1, self.head_size)
        rate = 0.0 if dropout_key is None else self.dropout_rate
        y = self.core(
            qkv, self.heads, scales, dropout_rate=rate, dropout_key=dropout_key, **options
        )
        return self.out(y.reshape(B, T, -1), scales)
