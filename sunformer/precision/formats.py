"""A layer's formats, and the operations that compute in them.

Arrays pass between layers typed as float32 and holding values of the narrow format. Their
cotangents are then float32 too, and each gradient is rounded in one place, where the loss can be
measured. Products take narrow operands and sum in float32, and what is saved is narrow.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sunformer.ops.sharding import vary_like
from sunformer.precision.probes import Gauge, Probe, Scale

STORAGE = ("float32", "bfloat16", "float16")
FLOAT8 = ("float8_e4m3", "float8_e5m2")
SHORT_RANGE = ("float16", *FLOAT8)  # gradients in these need scaling
CHOICES = {"compute": STORAGE, "weights": STORAGE, "gradients": STORAGE + FLOAT8}


def dtype_of(name: str) -> Any:
    """e4m3 is the variant that hardware has, which reaches 448 and has no infinity."""
    return jnp.dtype(jnp.float8_e4m3fn if name == "float8_e4m3" else name)


def narrow(x: Any, name: str) -> jax.Array:
    """`x.astype(name)`, in a form whose rounding the compiler cannot skip."""
    x = jnp.asarray(x)
    if x.dtype == dtype_of(name) or name == "float32":
        return x.astype(dtype_of(name))
    if name == "bfloat16":  # XLA may keep excess precision between two conversions
        x = jax.lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)
        return x.astype(jnp.bfloat16)
    return jax.lax.optimization_barrier(x.astype(dtype_of(name)))  # keeps subnormals, unlike that


def _rounded(x: jax.Array, name: str) -> jax.Array:
    return narrow(x, name).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Format:
    """The formats of one layer, by name."""

    compute: str = "float32"  # of its operands and its output
    weights: str = "float32"  # of the working copy
    gradients: str = "float32"  # of the gradient of its output

    def __post_init__(self) -> None:
        for field, choices in CHOICES.items():
            if (value := getattr(self, field)) not in choices:
                raise ValueError(f"{field} must be one of {', '.join(choices)}; got {value!r}")

    def output(
        self, y: jax.Array, scale: Probe | None = None, *, source: jax.Array | None = None
    ) -> jax.Array:
        """Rounds a layer's output, and in the backward pass its gradient. Returns float32.

        The gradient's range is reported to `scale`, which is that of the branch around the layer.
        `source` is the layer's input, which calibration measures too.
        """
        y = rounded = y.astype(jnp.float32)
        if (self.compute, self.gradients) != ("float32", "float32"):
            reports = isinstance(scale, Scale) and self.gradients in SHORT_RANGE
            rounded = _round_both_ways(y, vary_like(scale, y) if reports else None, self)
        if isinstance(scale, Gauge):
            return scale.watch(y if source is None else source, rounded)
        return rounded

    def linear(
        self,
        x: jax.Array,
        kernel: jax.Array,
        bias: jax.Array | None = None,
        scale: Probe | None = None,
    ) -> jax.Array:
        """`x @ kernel + bias` in these formats, through `output`. `kernel` has two axes."""
        operands = x.astype(jnp.float32), kernel.astype(jnp.float32)
        if self.compute == "float32":
            y = jnp.matmul(*operands)
        else:
            y = _product(*vary_like(operands, operands), self)
        if bias is not None:
            y += jax.lax.broadcast_to_rank(bias, y.ndim)
        return self.output(y, scale, source=x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _round_both_ways(y: jax.Array, scale: Scale | None, format: Format) -> jax.Array:
    return _rounded(y, format.compute)


def _round_gradient(format: Format, scale: Scale | None, g: jax.Array) -> tuple[Any, Any]:
    report = None if scale is None else scale.observe(g, dtype_of(format.gradients))
    return _rounded(g, format.gradients), report


_round_both_ways.defvjp(
    lambda y, scale, format: (_rounded(y, format.compute), scale), _round_gradient
)

_dot = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(x: jax.Array, kernel: jax.Array, format: Format) -> jax.Array:
    return _product_forward(x, kernel, format)[0]


def _product_forward(x: jax.Array, kernel: jax.Array, format: Format) -> tuple[jax.Array, Any]:
    operands = narrow(x, format.compute), narrow(kernel, format.compute)
    return _dot(*operands), operands


def _product_backward(format: Format, operands: Any, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    # g is rounded already. Where the compute format holds it exactly, the products stay narrow.
    dtype = format.compute if format.gradients in (format.compute, *FLOAT8) else "float32"
    x, kernel, g = (a.astype(dtype) for a in (*operands, g))
    return _dot(g, kernel.T), _dot(x.reshape(-1, x.shape[-1]).T, g.reshape(-1, g.shape[-1]))


_product.defvjp(_product_forward, _product_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 2))
def recomputed(function: Callable[[jax.Array], jax.Array], x: jax.Array, stored: str) -> jax.Array:
    """`function(x)`, saving only `x` for the backward pass, in a format that holds it exactly."""
    return function(x)


recomputed.defvjp(
    lambda function, x, stored: (function(x), x.astype(stored)),
    lambda function, _, x, g: jax.vjp(function, x.astype(jnp.float32))[1](g),
)
