"""A linear layer: three matrix products that sum in float32, with the bias in the same passes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sunformer.ops import native, quantized
from sunformer.ops.backends import Backend, as_rows, present
from sunformer.ops.dtypes import STORAGE, floats, narrow, narrow_product, storage_name
from sunformer.ops.sharding import Arrays, sharded_like, vary_like
from sunformer.ops.tiles import Tiles, product_tiles

PRODUCT_FORMATS = (*STORAGE, *quantized.FORMATS)
_AXES = {"x": "BK", "dx": "BK", "y": "BN", "dy": "BN", "kernel": "KN", "d_kernel": "KN"}
_AXES |= {"bias": "N", "d_bias": "N"}


@dataclasses.dataclass(frozen=True)
class Multiplier:
    """Matrix products on one back end."""

    backend: Backend
    tiles: tuple[int, int]

    @classmethod
    def choose(cls, backend: str, tiles: Tiles | None, dtype: str) -> "Multiplier":
        chosen = Backend.named(backend)
        return cls(chosen, product_tiles(tiles, native.is_paired(chosen.isa, dtype)))

    def __call__(
        self,
        on_native: bool,
        spec: str,
        a: jax.Array,
        b: jax.Array,
        dtype: Any = jnp.float32,
        *,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
        sums: bool = False,
    ) -> Arrays:
        """`out = einsum(spec + "->MN", a, b) + bias + addend`, and `sums`, of b's K axis."""
        left, right = spec.split(",")
        if not on_native:
            added = bias if addend is None else addend if bias is None else addend + bias[None]
            out = narrow_product(spec, a, b, dtype, added)
            total = b.sum(right.index("K"), jnp.float32) if sums else None
            return present({"out": out, "sums": total})
        M, N = a.shape[left.index("M")], b.shape[right.index("N")]
        results = {
            "out": jax.ShapeDtypeStruct((M, N), dtype),
            "sums": jax.ShapeDtypeStruct((N,), jnp.float32) if sums else None,
        }
        return self.backend.call(
            "SunformerMultiply",
            [a, b, bias, addend],
            results,
            None if addend is None else {3: 0},
            a_transposed=left == "KM",
            b_transposed=right == "NK",
            rows=np.int64(self.tiles[0]),
            depth=np.int64(self.tiles[1]),
        )


class Products(NamedTuple):
    """For each of a layer's products, one of `PRODUCT_FORMATS`, or None for the default."""

    forward: str | None = None
    input_gradient: str | None = None
    weight_gradient: str | None = None


class _Form(NamedTuple):
    operands: str  # this and the next three are dtypes
    backward: str  # the operands of the two backward products
    x: str
    y: str
    transposed: bool
    products: Products


def linear(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    transposed: bool = False,
    dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    gradient_dtype: DTypeLike | None = None,
    products: tuple[str | None, str | None, str | None] = (None, None, None),
    backend: str = "auto",
    tiles: Tiles | None = None,
) -> jax.Array:
    """`x @ kernel + bias`, summed in float32. Each gradient has the dtype of its argument.

    Args:
      x: (..., K), in float32, bfloat16 or float16.
      kernel, bias: (K, N) and (N,), in any of those.
      transposed: the kernel is stored as (N, K), as an embedding is. It is not copied.
      dtype: x and the kernel are rounded to this, and saved in it. Defaults to x's.
      out_dtype: of the result (..., N). Defaults to `dtype`.
      gradient_dtype: of the operands of the two backward products. Defaults to `dtype`.
      products: a format, or None, for each of the forward product, the input's gradient and the
        kernel's. "float32", "bfloat16" or "float16" takes the place of `dtype` and `gradient_dtype`
        for that product. "int8" or "float8" scales its operands and rounds them again, to 8 bits.
      backend: "xla", "native", or "auto" for native on a CPU.
      tiles: the most rows and depth that the native kernel holds in cache.
    """
    x = floats("x", x)
    kernel = floats("kernel", kernel, ("N", x.shape[-1]) if transposed else (x.shape[-1], "N"))
    bias = None if bias is None else floats("bias", bias, (kernel.shape[0 if transposed else 1],))
    operands = storage_name("dtype", dtype or x.dtype)
    if len(products) != 3 or not set(products) <= {None, *PRODUCT_FORMATS}:
        raise ValueError(f"products must be three of {(None, *PRODUCT_FORMATS)}; got {products!r}")
    form = _Form(
        operands,
        storage_name("gradient_dtype", gradient_dtype or operands),
        x.dtype.name,
        storage_name("out_dtype", out_dtype or operands),
        bool(transposed),
        Products(*products),
    )
    return _run(x, kernel, bias, form, Multiplier.choose(backend, tiles, operands))


@functools.partial(jax.jit, static_argnums=(3, 4))  # so that like layers share one trace
def _run(x: jax.Array, kernel: Any, bias: Any, form: _Form, multiply: Multiplier) -> jax.Array:
    def run(x: jax.Array, kernel: Any, bias: Any) -> jax.Array:
        # The float32 view takes the gradient, and the product reads the kernel as it is stored.
        wide = jax.tree.map(lambda w: w.astype(jnp.float32), (kernel, bias))
        arrays = as_rows(x), *wide, jax.lax.stop_gradient(kernel)
        y = _linear(*vary_like(arrays, arrays), form, multiply)
        return y.reshape(*x.shape[:-1], y.shape[1])

    return sharded_like(run, x)(x, kernel, bias)


def _forward(x: Any, _: Any, bias: Any, kernel: Any, form: _Form, multiply: Multiplier) -> Any:
    def product(on_native: bool, a: Arrays) -> Arrays:
        spec = "MK,NK" if form.transposed else "MK,KN"
        y = multiply(on_native, spec, a["x"], a["kernel"], form.y, bias=a.get("bias"))
        return {"y": y["out"]}

    def operand(name: str, format: str | None, axis: int) -> Any:
        if format in quantized.FORMATS:
            return quantized.quantize(rounded(name, form.operands), format, axis)
        return rounded(name, format or form.operands)

    rounded = functools.cache(lambda name, dtype: narrow({"x": x, "kernel": kernel}[name], dtype))
    formats, inputs = form.products, int(form.transposed)  # the kernel's axis of inputs
    a, b = operand("x", formats.forward, 1), operand("kernel", formats.forward, inputs)
    if formats.forward in quantized.FORMATS:
        y = quantized.multiply(a, b, form.y, bias)
    else:
        y = _on_backend(multiply, product, {"x": a, "kernel": b, "bias": bias})["y"]
    saved = {
        "x": operand("x", formats.weight_gradient, 0),
        "kernel": operand("kernel", formats.input_gradient, 1 - inputs),
    }
    return y, (saved, None if bias is None else ())


def _backward(form: _Form, multiply: Multiplier, residuals: Any, dy: jax.Array) -> Any:
    saved, has_bias = residuals[0], residuals[1] is not None
    dy_in = functools.cache(functools.partial(narrow, dy))

    def by_input(on_native: bool, a: Arrays) -> Arrays:
        spec = "MK,KN" if form.transposed else "MK,NK"
        return {"dx": multiply(on_native, spec, a["dy"], a["kernel"], form.x)["out"]}

    def by_weights(on_native: bool, a: Arrays) -> Arrays:
        if form.transposed:
            found = multiply(on_native, "KM,KN", a["dy"], a["x"])
            found |= {"sums": a["dy"].sum(0, jnp.float32)} if has_bias else {}
        else:
            found = multiply(on_native, "KM,KN", a["x"], a["dy"], sums=has_bias)
        return present({"d_kernel": found["out"], "d_bias": found.get("sums")})

    def wide(function: Callable[[bool, Arrays], Arrays], name: str, dtype: str) -> Arrays:
        operands = {"dy": dy_in(dtype), name: narrow(saved[name], dtype)}
        return _on_backend(multiply, function, operands)

    def in_8_bits(format: str, axis: int) -> quantized.Quantized:
        return quantized.quantize(dy_in(form.backward), format, axis, gradient=True)

    if (format := form.products.input_gradient or form.backward) in quantized.FORMATS:
        dx = quantized.multiply(in_8_bits(format, 1), saved["kernel"], form.x)
    else:
        dx = wide(by_input, "kernel", format)["dx"]
    if (format := form.products.weight_gradient or form.backward) in quantized.FORMATS:
        both = [saved["x"], in_8_bits(format, 0)][:: -1 if form.transposed else 1]
        d_kernel = quantized.multiply(both[0], both[1], jnp.float32)
        return dx, d_kernel, dy_in(form.backward).sum(0, jnp.float32) if has_bias else None, None
    found = wide(by_weights, "x", format)
    return dx, found["d_kernel"], found.get("d_bias"), None


def _on_backend(multiply: Multiplier, function: Any, arrays: dict[str, Any]) -> Arrays:
    on_xla, on_native = (functools.partial(function, x) for x in (False, True))
    return multiply.backend.run(on_xla, on_native, arrays, _AXES)


_linear = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(4, 5))
_linear.defvjp(_forward, _backward)
