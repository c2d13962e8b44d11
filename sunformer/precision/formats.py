"""A layer's formats, and the operations that compute in them.

Arrays pass between layers typed as float32 and holding values of the narrow format. Their
cotangents are then float32 too, and each gradient is rounded in one place, where the loss can be
measured. A product that is bfloat16 both ways has nothing to measure, and returns bfloat16.
Products take narrow operands and sum in float32, and what is saved is narrow.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from sunformer.ops import quantized
from sunformer.ops.dtypes import STORAGE, dtype_of, narrow
from sunformer.ops.linear import Products, linear
from sunformer.ops.sharding import vary_like
from sunformer.precision.probes import Gauge, Probe, Scale

FLOAT8 = ("float8_e4m3", "float8_e5m2")
SHORT_RANGE = ("float16", *FLOAT8)  # gradients in these need scaling
CHOICES = {"compute": STORAGE, "weights": STORAGE, "gradients": STORAGE + FLOAT8}
PRODUCTS = Products._fields


@dataclasses.dataclass(frozen=True)
class Format:
    """The formats of one layer, by name."""

    compute: str = "float32"  # of its operands and its output
    weights: str = "float32"  # of the working copy
    gradients: str = "float32"  # of the gradient of its output
    # "int8" or "float8" scales and rounds the operands of that product of a linear layer.
    forward: str | None = None
    input_gradient: str | None = None
    weight_gradient: str | None = None

    def __post_init__(self) -> None:
        for field, choices in CHOICES.items():
            if (value := getattr(self, field)) not in choices:
                raise ValueError(f"{field} must be one of {', '.join(choices)}; got {value!r}")
        for field, value in self.products._asdict().items():
            if value not in (None, *quantized.FORMATS):
                raise ValueError(f"{field} must be int8, float8 or null; got {value!r}")

    @property
    def products(self) -> Products:
        return Products(self.forward, self.input_gradient, self.weight_gradient)

    @property
    def is_bfloat16(self) -> bool:
        """Whether it rounds its input, its output and their gradients to bfloat16."""
        return self.compute == self.gradients == "bfloat16"

    def output(
        self, y: jax.Array, scale: Probe | None = None, *, source: jax.Array | None = None
    ) -> jax.Array:
        """Rounds a layer's output, and in the backward pass its gradient.

        The gradient's range is reported to `scale`, which is that of the branch around the layer.
        `source` is the layer's input, which calibration measures too. The result is float32, unless
        `y` and both formats are bfloat16.
        """
        if y.dtype == jnp.bfloat16 and self.is_bfloat16 and not isinstance(scale, Gauge):
            return y
        y = rounded = y if y.dtype == self._backward else y.astype(jnp.float32)
        if (self.compute, self.gradients) != ("float32", "float32"):
            short = self.gradients in SHORT_RANGE
            reported = (
                vary_like(Scale(scale.slots), y) if isinstance(scale, Scale) and short else None
            )
            rounded = _round_both_ways(y, reported, self, y.dtype.name)
        if isinstance(scale, Gauge):
            return scale.watch(y if source is None else source, rounded)
        return rounded

    def linear(
        self,
        x: jax.Array,
        kernel: jax.Array,
        bias: jax.Array | None = None,
        scale: Probe | None = None,
        *,
        wide_output: bool = False,
        **options: Any,
    ) -> jax.Array:
        """`sunformer.linear` in these formats, through `output`. Logits need `wide_output`."""
        result = dataclasses.replace(self, compute="float32") if wide_output else self
        options |= {"out_dtype": result._backward, "gradient_dtype": self._backward}
        y = linear(x, kernel, bias, dtype=self.compute, products=self.products, **options)
        return result.output(y, scale, source=x)

    @property
    def _backward(self) -> str:
        """The narrowest dtype that holds both the rounded output and its rounded gradient."""
        return self.compute if self.gradients in (self.compute, *FLOAT8) else "float32"


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _round_both_ways(y: jax.Array, scale: Scale | None, format: Format, y_dtype: str) -> jax.Array:
    return narrow(y, format.compute).astype(jnp.float32)


def _round_gradient(format: Format, y_dtype: str, scale: Scale | None, g: jax.Array) -> Any:
    report = None if scale is None else scale.observe(g, dtype_of(format.gradients))
    return narrow(g, format.gradients).astype(y_dtype), report


_round_both_ways.defvjp(
    lambda y, scale, *how: (_round_both_ways(y, scale, *how), scale), _round_gradient
)
