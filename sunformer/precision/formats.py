"""A layer's formats, and the operations that compute in them.

Arrays pass between layers typed as float32 and holding values of the narrow format. Their
cotangents are then float32 too, and each gradient is rounded in one place, where underflow can be
measured. A matmul that is bfloat16 both ways has nothing to measure, and returns bfloat16. Matmuls
take narrow operands and accumulate in float32, and their residuals are narrow.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from sunformer.ops import number_formats, quantized, wire
from sunformer.ops.dtypes import STORAGE, downcast, dtype_of
from sunformer.ops.linear import linear
from sunformer.ops.matmul import Products
from sunformer.ops.sharding import vary_like
from sunformer.precision.error_observers import ErrorObserver
from sunformer.precision.observers import Observer, RangeObserver, Scale

FLOAT8 = ("float8_e4m3", "float8_e5m2")
SHORT_RANGE = ("float16", *FLOAT8)  # gradients in these need scaling
PRODUCTS = Products._fields
CHOICES: dict[str, tuple[str | None, ...]] = {
    "compute": STORAGE,
    "weights": STORAGE,
    "gradients": STORAGE + FLOAT8,
    **dict.fromkeys(PRODUCTS, (*number_formats.BUILT_IN, None)),
    "activations": (*STORAGE, None),
    **dict.fromkeys(("transport", "weight_transport"), (*wire.FORMATS, None)),
    "stored": (*quantized.FORMATS, None),
}


@dataclasses.dataclass(frozen=True)
class Format:
    """The formats of one layer, by name.

    Attributes:
      compute: the default for `activations` and the three matmuls, and nothing else.
      weights: of the working copy.
      gradients: of the gradient of the layer's output.
      forward, input_gradient, weight_gradient: of the operands of that matmul of a linear layer.
        Where `gradients` does not fit in `compute`, the backward two default to float32.
      activations: of the layer's output, and of attention's queries, keys and values.
      transport, weight_transport: of its gradients and its updates between devices. By default,
        the optimizer's.
      stored: "int8" or "int4", of its weights in a model that is loaded to run. For attention's
        core, either makes its KV cache int8. Training takes no notice.
    """

    compute: str = "float32"
    weights: str = "float32"
    gradients: str = "float32"
    forward: str | None = None
    input_gradient: str | None = None
    weight_gradient: str | None = None
    activations: str | None = None
    # Formats that compute alike are equal.
    transport: str | None = dataclasses.field(default=None, compare=False)
    weight_transport: str | None = dataclasses.field(default=None, compare=False)
    stored: str | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        for field, choices in CHOICES.items():
            value = getattr(self, field)
            if value in choices or (field in PRODUCTS and number_formats.is_custom(value)):
                continue
            names = ", ".join(name or "null" for name in choices)
            custom = ", or one that register_format has added" if field in PRODUCTS else ""
            raise ValueError(f"{field} must be one of {names}{custom}; got {value!r}")

    @property
    def products(self) -> Products:
        """Returns the formats that are set for the three matmuls. None is the default."""
        return Products(self.forward, self.input_gradient, self.weight_gradient)

    @property
    def operands(self) -> tuple[str, str, str]:
        """Returns the formats that the three matmuls run in, with the defaults filled in."""
        backward = self._holding_gradients(self.compute)
        forward, of_input, of_weights = self.products
        return forward or self.compute, of_input or backward, of_weights or backward

    @property
    def computes_in_float32(self) -> bool:
        """Returns whether a linear layer in these formats rounds nothing but its stored weights."""
        return {*self.operands, self.compute, self.activation_dtype, self.gradients} == {"float32"}

    def of_input_gradient(self) -> "Format":
        """Returns formats whose forward matmul runs as this one's input gradient does."""
        return Format(forward=self.operands[1])

    @property
    def operand_dtype(self) -> str:
        """Returns the dtype of the forward matmul's operands, before any quantization to 8 bits."""
        return self.forward if self.forward in STORAGE else self.compute

    @property
    def activation_dtype(self) -> str:
        """Returns the dtype that the output and attention's operands are rounded to."""
        return self.activations or self.compute

    @property
    def cache_dtype(self) -> str:
        """Returns the dtype of attention's KV cache."""
        return "int8" if self.stored else self.activation_dtype

    @property
    def scaled_dtype(self) -> str | None:
        """Returns the short-range format that loss scaling must keep the gradient in, if any."""
        backward = (self.gradients, self.input_gradient, self.weight_gradient)
        return next((name for name in backward if name in SHORT_RANGE), None)

    @property
    def is_bfloat16(self) -> bool:
        """Returns whether the input, the output and their gradients are all rounded to bfloat16."""
        used = {self.compute, self.activation_dtype, self.gradients}
        return used | {name for name in self.products if name in STORAGE} == {"bfloat16"}

    def output(
        self, y: jax.Array, scale: Observer | None = None, *, source: jax.Array | None = None
    ) -> jax.Array:
        """Rounds a layer's output, and in the backward pass its gradient.

        The gradient's range is reported to `scale`, which is that of the branch around the layer.
        `source` is the layer's input, which calibration measures too. The result is float32, unless
        `y` and both formats are bfloat16.
        """
        no_matmuls = Format(self.activation_dtype, gradients=self.gradients)
        return no_matmuls._round(y, scale, y if source is None else source)

    def linear(
        self,
        x: jax.Array,
        kernel: quantized.Weight,
        bias: jax.Array | None = None,
        scale: Observer | None = None,
        *,
        wide_output: bool = False,
        **options: Any,
    ) -> jax.Array:
        """Computes `sunformer.linear` in these formats, and rounds the result as `output` does.

        `wide_output` leaves the result in float32, which logits need.
        """
        if isinstance(kernel, quantized.Quantized):
            return quantized.multiply(x, kernel, bias, options.get("backend", "auto"))
        result = dataclasses.replace(self, activations="float32") if wide_output else self
        options["out_dtype"] = self._holding_gradients(result.activation_dtype)
        options["gradient_dtype"] = self._holding_gradients(self.compute)
        y = linear(x, kernel, bias, dtype=self.compute, products=self.products, **options)
        if isinstance(scale, ErrorObserver):
            y = scale.watch_matmuls(x, kernel, y, options.get("transposed", False), wide_output)
        return result._round(y, scale, x)

    def _round(self, y: jax.Array, scale: Observer | None, source: jax.Array) -> jax.Array:
        if y.dtype == jnp.bfloat16 and self.is_bfloat16 and not isinstance(scale, RangeObserver):
            return y
        if y.dtype != self._holding_gradients(self.activation_dtype):
            y = y.astype(jnp.float32)
        if isinstance(scale, Scale) and self.scaled_dtype:
            return _round_with_grad(y, vary_like(Scale(scale.slots), y), self, y.dtype.name)
        if {self.activation_dtype, self.gradients} != {"float32"}:
            y = _round_with_grad(y, None, self, y.dtype.name)
        return scale.watch(source, y) if isinstance(scale, RangeObserver) else y

    def _holding_gradients(self, dtype: str) -> str:
        """Returns `dtype` if it can hold the rounded gradient too, and otherwise float32."""
        return dtype if self.gradients in (dtype, *FLOAT8) else "float32"


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _round_with_grad(y: jax.Array, scale: Scale | None, format: Format, y_dtype: str) -> jax.Array:
    return downcast(y, format.activation_dtype).astype(jnp.float32)


def _round_gradient(
    format: Format, y_dtype: str, scale: Scale | None, g: jax.Array
) -> tuple[jax.Array, Scale | None]:
    limited_by = format.scaled_dtype
    report = scale.observe(g, dtype_of(limited_by)) if scale is not None and limited_by else None
    return downcast(g, format.gradients).astype(y_dtype), report


_round_with_grad.defvjp(
    lambda y, scale, *how: (_round_with_grad(y, scale, *how), scale), _round_gradient
)
