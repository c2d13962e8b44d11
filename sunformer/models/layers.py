"""The layers that every model shares: linear, embedding, residual, norm and MLP.

Shapes: B batch, T positions, D width, H query heads, K key heads, E head size, V vocabulary.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Integer

from sunformer.config.fields import KernelConfig
from sunformer.models.architecture import Architecture
from sunformer.ops import cuda, int8
from sunformer.ops.activation import activate
from sunformer.ops.backends import Backend, backend_for, matmul_options
from sunformer.ops.derivatives import like
from sunformer.ops.dispatch import CUBLASLT
from sunformer.ops.frozen_weights import FrozenWeight, Int8Blocks, with_dequantized
from sunformer.ops.gelu_mlp import gelu_mlp
from sunformer.ops.norm import add_norm
from sunformer.ops.quantized import Quantized, Weight, look_up
from sunformer.ops.recompute import recomputed
from sunformer.parallel import axes
from sunformer.parallel.axes import TENSOR
from sunformer.precision.formats import Format
from sunformer.precision.master import upcast
from sunformer.precision.observers import Observer, Observers, RangeObserver, Scale, observer_for
from sunformer.trees import Function, Tree

INIT_STD = 0.02
_LEAST_DRAWS = 1 << 16


def output_std(a: Architecture) -> float:
    """Returns the initial std of a branch's last layer. It keeps the stream's size with depth."""
    return 0.0 if a.zero_init else INIT_STD / math.sqrt(2 * a.layers)


class ShapesOnly(nnx.Rngs):
    """The random streams of a model whose weights nobody reads. Tracing each draw is slow."""


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float = INIT_STD) -> nnx.Param:
    if isinstance(rngs, ShapesOnly) or not std:
        return zeros(*shape)
    # A longer draw starts with the same numbers, so small weights share one compiled program.
    size = math.prod(shape)
    draws = jax.random.normal(rngs.params(), (max(size, _LEAST_DRAWS),), jnp.float32)
    return nnx.Param(_scaled_start(draws, std, shape))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _scaled_start(draws: Array, std: float, shape: tuple[int, ...]) -> Array:
    return std * draws[: math.prod(shape)].reshape(shape)


def zeros(*shape: int) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape, jnp.float32))


def value_of(param: nnx.Param | None) -> Array | None:
    return None if param is None else param[...]


class Layer(nnx.Module):
    """A module that a precision policy gives a format to, and whose results are so rounded."""

    path = ""
    format = Format()
    kernels = KernelConfig()
    probes: Observers = None  # for callers that pass no `scales`: the code of a user's block
    frozen: tuple[str, ...] = ()  # its parameters that take no gradient, even under a loss scale

    def probe(self, scales: Observers) -> Scale | RangeObserver | None:
        """Returns this layer's observer or loss scale, if it has one."""
        return observer_for(scales or self.probes, self.path)

    def output(self, y: Array, scales: Observers, source: Array | None = None) -> Array:
        """Rounds a result to the layer's format, and reports it to any observer."""
        return self.format.output(y, self.probe(scales), source=source)

    def product(
        self, x: Array, kernel: Weight, bias: Array | None, scales: Observers, **form: Tree
    ) -> Array:
        """Computes the matmul `x @ kernel + bias` in the layer's format."""
        probe, options = self.probe(scales), matmul_options(self.kernels)
        return self.format.linear(x, kernel, bias, probe, **form, **options)

    def is_plain(self, scales: Observers) -> bool:
        """Whether `output` would do nothing, so that a fused op may pass it by."""
        return self.format == Format() and not isinstance(self.probe(scales), RangeObserver)


_Self = TypeVar("_Self", bound=Layer)
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


def scoped(
    method: Callable[Concatenate[_Self, _Rest], _Result],
) -> Callable[Concatenate[_Self, _Rest], _Result]:
    """Names a layer's operations by its path, in profiles."""

    @functools.wraps(method)
    def in_scope(self: _Self, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _Result:
        with jax.named_scope(self.path or type(self).__name__):
            return method(self, *args, **kwargs)

    return in_scope


class StandIn(Layer):
    """Holds the format and the observer of a plain module in a user's block, under its path."""


class StandIns(nnx.Module):
    """A block's stand-ins, each under its module's path from the block."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = tuple(dict.fromkeys(paths))
        self.layers = nnx.List([StandIn() for _ in self.paths])


def named_layers(module: nnx.Module, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """Yields the path and the layer of each `Layer` below a module, in order of creation."""
    children = enumerate(module) if isinstance(module, nnx.List) else vars(module).items()
    for name, child in children:
        if isinstance(child, Layer):
            yield f"{prefix}{name}", child
        elif isinstance(child, StandIns):
            yield from zip((prefix + path for path in child.paths), child.layers, strict=True)
        elif isinstance(child, nnx.Module):
            yield from named_layers(child, f"{prefix}{name}/")


class Linear(Layer):
    """A dense layer, `x @ kernel + bias`. On a tensor axis it is column- or row-parallel.

    `stack` gives it a leading axis of experts. To call it then, map over that or set `groups`.
    """

    groups: Array | None = None  # the number of consecutive rows for each of the stack
    row_parallel = False  # its inputs are sharded on a tensor axis, so it gives a partial sum

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool,
        std: float = INIT_STD,
        stack: tuple[int, ...] = (),
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel = normal(rngs, (*stack, inputs, outputs), std)
        self.bias = zeros(*stack, outputs) if bias else None

    @scoped
    def __call__(
        self, x: Float[Array, "B T inputs"], scales: Observers = None
    ) -> Float[Array, "B T outputs"]:
        return self._affine(x, scales)

    def is_bare_bfloat16(self, scales: Observers) -> bool:
        """Returns whether it is just a trained matmul in bfloat16, which may be split or fused."""
        if type(self) is not Linear or self.groups is not None or self.frozen:
            return False
        is_dense = not isinstance(self.kernel.get_value(), Quantized)
        is_bfloat16 = self.format.is_bfloat16 and set(self.format.operands) == {"bfloat16"}
        return is_dense and is_bfloat16 and self.probe(scales) is None

    @scoped
    def in_parts(self, x: Array, cuts: Sequence[int], backward_too: bool) -> list[Array]:
        """Returns a bare layer's result, split before those columns, by a matmul for each part.

        The backward pass is the whole layer's, unless `backward_too`.
        """

        def whole(x: Array, kernel: Array, bias: Array | None) -> list[Array]:
            return jnp.split(self.product(x, kernel, bias, None), cuts, axis=-1)

        def apart(x: Array, kernel: Array, bias: Array | None) -> list[Array]:
            kernels = jnp.split(kernel, cuts, axis=1)
            biases = [None] * len(kernels) if bias is None else jnp.split(bias, cuts)
            return [self.product(x, *part, None) for part in zip(kernels, biases, strict=True)]

        arguments = x, self.kernel[...], self.local_bias()
        return apart(*arguments) if backward_too else like(whole, apart, *arguments)

    def local_bias(self) -> Array | None:
        """Returns the bias that this device adds. Of row-parallel ones, only the first adds it."""
        bias = value_of(self.bias)
        if bias is not None and self.row_parallel and axes.size(TENSOR) > 1:
            return jnp.where(axes.index(TENSOR) == 0, axes.copy_to_tensor_axis(bias), 0)
        return bias

    def _affine(self, x: Array, scales: Observers) -> Array:
        bias = self.local_bias()
        if "kernel" not in self.frozen:
            return self.product(x, self.kernel.get_value(), bias, scales, groups=self.groups)

        constants = jax.lax.stop_gradient((self.kernel.get_value(), bias))
        y = self._frozen_matmul(x, *constants, self.probe(scales))
        if bias is None or "bias" in self.frozen:
            return y
        # The matmul sums a bias's gradient as it forms the kernel's, so this one goes around it.
        return y + (bias - jax.lax.stop_gradient(bias)).astype(y.dtype)[None, None]

    def _frozen_matmul(
        self, x: Array, kernel: FrozenWeight, bias: Array | None, probe: Observer | None
    ) -> Array:
        """Multiplies by a frozen kernel, dequantizing it if the matmul cannot read it as stored."""
        format, options = self.format, matmul_options(self.kernels)
        matmul: Function = functools.partial(format.linear, **options)
        reads = {x or format.compute for x in format.products[:2]} - {*int8.FORMATS}
        dtype = "bfloat16" if reads <= {"bfloat16"} else "float32"
        if not isinstance(kernel, Int8Blocks) and kernel.dtype in ("float32", dtype):
            return matmul(x, kernel, bias, probe)
        return with_dequantized(
            matmul, dtype, Backend.named(self.kernels.backend), x, kernel, bias, probe
        )


class Embedding(Layer):
    def __init__(self, count: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.table = normal(rngs, (count, width))

    @scoped
    def __call__(
        self, ids: Integer[Array, "B T"], scales: Observers = None
    ) -> Float[Array, "B T D"]:
        table: Weight = self.table.get_value()
        rows = look_up(table, ids) if isinstance(table, Quantized) else table[ids]
        return self.output(rows, scales, source=ids)


class TokenEmbedding(Embedding):
    """The token embedding, which is vocabulary-parallel on a tensor axis."""

    def __call__(
        self, ids: Integer[Array, "B T"], scales: Observers = None
    ) -> Float[Array, "B T D"]:
        if axes.size(TENSOR) == 1:
            return super().__call__(ids, scales)
        local, is_here = local_rows(ids, len(self.table[...]))
        return axes.reduce_from_tensor_axis(
            jnp.where(is_here[..., None], super().__call__(local, scales), 0)
        )


def local_rows(ids: Array, rows: int) -> tuple[Array, Array]:
    """Returns each id's index in this device's `rows` of a sharded table, and if it is there."""
    local = ids - rows * axes.index(TENSOR)
    return local.clip(0, rows - 1), (local >= 0) & (local < rows)


class Stream(NamedTuple):
    """The residual stream, `x + pending`. The next norm does the sum in its own pass."""

    x: Array
    pending: Array | None = None

    def summed(self) -> Array:
        return self.x if self.pending is None else self.x + self.pending

    def plus(self, y: Array) -> "Stream":
        return Stream(self.summed(), y)


class Residual(Layer):
    """A residual connection: adds a branch's output to the stream."""

    @scoped
    def __call__(
        self, x: Float[Array, "B T D"], y: Float[Array, "B T D"], scales: Observers = None
    ) -> Stream:
        if self.is_plain(scales):
            return Stream(x, y)
        return Stream(self.output(x + y, scales, source=jnp.maximum(abs(x), abs(y))))


class Norm(Layer):
    """LayerNorm or RMSNorm."""

    def __init__(self, a: Architecture) -> None:
        self.rms, self.epsilon, self.offset = a.rms, a.epsilon, a.gain_offset
        self.width = a.width
        initial = 1.0 - a.gain_offset
        self.gain = nnx.Param(jnp.full(a.width, initial, jnp.float32)) if a.norm_gain else None
        self.bias = zeros(a.width) if a.norm_bias else None

    def __call__(self, x: Float[Array, "B T D"], scales: Observers = None) -> Float[Array, "B T D"]:
        return self.add_and_norm(Stream(x), scales)[1]

    @scoped
    def add_and_norm(
        self, stream: Stream, scales: Observers = None, read_as: str = "float32"
    ) -> tuple[Array, Array]:
        """Fuses the residual add with the norm, and returns both the sum and its norm.

        If the next layers will round the norm to `read_as`, it is written in that dtype at once.
        """
        plain = self.is_plain(scales)
        x, y = add_norm(
            *stream,
            self._gain(),
            value_of(self.bias),
            rms=self.rms,
            epsilon=self.epsilon,
            out_dtype=read_as if plain else "float32",
            backend=backend_for(self.kernels, "add_norm"),
        )
        return x, y if plain else self.output(y, scales, source=x)

    def _gain(self) -> Array:
        if self.gain is None:
            return jnp.ones(self.width, jnp.float32)
        return 1 + upcast(self.gain[...]) if self.offset else self.gain[...]


class Identity(nnx.Module):
    """Takes the place of a norm that a block lacks."""

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        return x


class HeadNorm(Norm):
    """QK norm: a norm of each head by itself. The heads may be sharded over the tensor axis."""

    def __init__(self, a: Architecture) -> None:
        super().__init__(dataclasses.replace(a, width=a.head_size, norm_bias=False))

    def __call__(self, x: Float[Array, "B T H E"], scales: Observers = None) -> Array:
        B, T, H, E = x.shape
        return super().__call__(x.reshape(B, T * H, E), scales).reshape(x.shape)

    def _gain(self) -> Array:
        return axes.copy_to_tensor_axis(super()._gain())


class FeedForward(nnx.Module):
    """The block's MLP: `out(act(hidden(x)))`, or if gated `out(act(gate(x)) * up(x))`.

    Gated, it is SwiGLU with SiLU and GeGLU with GELU. On a tensor axis, `out` is row-parallel and
    the others are column-parallel. With `fused_gate`, `gate_up` is `gate` and `up` side by side.
    """

    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        stack = (a.experts,) if a.experts else ()
        linear = functools.partial(Linear, bias=a.mlp_bias, stack=stack, rngs=rngs)
        self.activation = a.activation
        self.gated = a.gated
        self.fused_gate = a.gated and a.fused_gate
        if self.fused_gate:
            self.gate_up = linear(a.width, 2 * a.feed_forward)
        elif a.gated:
            self.gate = linear(a.width, a.feed_forward)
            self.up = linear(a.width, a.feed_forward)
        else:
            self.hidden = linear(a.width, a.feed_forward)
        self.out = linear(a.feed_forward, a.width, std=output_std(a))
        self.out.row_parallel = True

    def linears(self) -> tuple[Linear, Linear | None, Linear]:
        """Returns the layer before the activation, any layer that multiplies it, and the last."""
        if self.fused_gate:
            return self.gate_up, None, self.out
        return (self.gate, self.up, self.out) if self.gated else (self.hidden, None, self.out)

    def __call__(self, x: Float[Array, "B T D"], scales: Observers = None) -> Float[Array, "B T D"]:
        return feed_forward(*self.linears(), x, self.activation, scales, self.fused_gate)


def feed_forward(
    first: Linear,
    up: Linear | None,
    out: Linear,
    x: Array,
    activation: str,
    scales: Observers,
    fused_gate: bool,
) -> Array:
    """Computes `out(activation(first(x)) * up(x))`, without the factor if `up` is None.

    With `fused_gate`, the factor is the second half of `first(x)`.
    """
    is_gated = fused_gate or up is not None
    can_fuse = first.kernels.backend == CUBLASLT.name and activation == "gelu_tanh" and not is_gated
    if can_fuse and first.is_bare_bfloat16(scales) and out.is_bare_bfloat16(scales):
        weights = first.kernel[...], first.local_bias(), out.kernel[...], out.local_bias()
        with jax.named_scope(first.path):
            return gelu_mlp(x, *weights)

    stored = first.format.activation_dtype
    backend = backend_for(first.kernels, "activate")
    scope = re.sub(r"\w+$", "", first.path) + "activation"
    hidden = first(x, scales)
    factor = None if up is None else up(x, scales)
    if fused_gate:
        hidden, factor = jnp.split(hidden, 2, axis=-1)
    formats = {first.format, (up or first).format, out.format}
    if factor is not None and len(formats) > 1 and not all(x.is_bfloat16 for x in formats):
        # Their product may be the very thing that `out` was widened for.
        stored = "float32"
        hidden, factor = upcast((hidden, factor))

    def second_half(x: Array, factor: Array | None, out: Linear, scales: Observers) -> Array:
        with jax.named_scope(scope):
            x = activate(x, activation, gate=factor, dtype=stored, backend=backend)
        return out(x, scales)

    if backend == "xla" or cuda.gpu():
        return second_half(hidden, factor, out, scales)
    # The activation is a quarter of what a block would save, and natively it is cheap to redo.
    return recomputed(second_half, stored, Backend.named(backend), hidden, factor, out, scales)
