"""A linear layer: three matrix products that sum in float32, with the bias in the same passes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sunformer.ops import native, quantized
from sunformer.ops.dispatch import NATIVE, XLA, Choice, Kernels, choose, default_if, delegate
from sunformer.ops.dtypes import STORAGE, floats, narrow, narrow_product, storage_name
from sunformer.ops.sharding import Arrays, Given, as_rows, present, sharded_like, vary_like
from sunformer.ops.tiles import Tiles, given_tiles, product_tiles
from sunformer.trees import Tree

PRODUCT_FORMATS = (*STORAGE, *quantized.FORMATS)
_AXES = {"x": "BK", "dx": "BK", "y": "BN", "dy": "BN", "kernel": "KN", "d_kernel": "KN"}
_AXES |= {"bias": "N", "d_bias": "N"}

Multiply = Callable[..., Arrays]  # one of the next two, with its tiles bound


def multiply_on_xla(
    _: tuple[int, int],
    spec: str,
    a: jax.Array,
    b: jax.Array,
    dtype: DTypeLike = jnp.float32,
    *,
    bias: jax.Array | None = None,
    addend: jax.Array | None = None,
    sums: bool = False,
) -> Arrays:
    """`out = einsum(spec + "->MN", a, b) + bias + addend`, and `sums`, of b's K axis."""
    added = bias if addend is None else addend if bias is None else addend + bias[None]
    out = narrow_product(spec, a, b, dtype, added)
    total = b.sum(spec.split(",")[1].index("K"), jnp.float32) if sums else None
    return present({"out": out, "sums": total})


def multiply_on_native(
    tiles: tuple[int, int],
    spec: str,
    a: jax.Array,
    b: jax.Array,
    dtype: DTypeLike = jnp.float32,
    *,
    bias: jax.Array | None = None,
    addend: jax.Array | None = None,
    sums: bool = False,
) -> Arrays:
    left, right = spec.split(",")
    M, N = a.shape[left.index("M")], b.shape[right.index("N")]
    results = {
        "out": jax.ShapeDtypeStruct((M, N), dtype),
        "sums": jax.ShapeDtypeStruct((N,), jnp.float32) if sums else None,
    }
    return native.call(
        "SunformerMultiply",
        [a, b, bias, addend],
        results,
        None if addend is None else {3: 0},
        a_transposed=left == "KM",
        b_transposed=right == "NK",
        rows=np.int64(tiles[0]),
        depth=np.int64(tiles[1]),
    )


XLA.register("linear", Kernels(multiply_on_xla))
NATIVE.register("linear", Kernels(multiply_on_native))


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
    choice: Choice
    tiles: tuple[int, int]

    def run(self, product: Callable[[Multiply, Arrays], Arrays], arrays: Given) -> Arrays:
        def call(kernels: Kernels, a: Arrays) -> Arrays:
            return product(functools.partial(kernels.forward, self.tiles), a)

        return self.choice.run_per_row(call, arrays, _AXES)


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
      backend: "xla", "native", your own, or "auto" for native on a CPU.
      tiles: the most rows and depth that the native kernel holds in cache.
    """
    x = floats("x", x)
    kernel = floats("kernel", kernel, ("N", x.shape[-1]) if transposed else (x.shape[-1], "N"))
    bias = None if bias is None else floats("bias", bias, (kernel.shape[0 if transposed else 1],))
    operands = storage_name("dtype", dtype or x.dtype)
    if len(products) != 3 or not set(products) <= {None, *PRODUCT_FORMATS}:
        raise ValueError(f"products must be three of {(None, *PRODUCT_FORMATS)}; got {products!r}")
    backward = storage_name("gradient_dtype", gradient_dtype or operands)
    y = storage_name("out_dtype", out_dtype or operands)
    if run := delegate("linear", backend):
        like = jax.ShapeDtypeStruct((*x.shape[:-1], kernel.shape[0 if transposed else 1]), y)
        options = {
            "transposed": bool(transposed),
            "dtype": default_if(x.dtype == kernel.dtype == operands, operands),
            "out_dtype": default_if(y == operands, y),
            "gradient_dtype": default_if(backward == operands, backward),
            "products": default_if({*products} <= {None, operands} & {None, backward}, products),
            "tiles": given_tiles(tiles),
        }
        return run(like, x, kernel, bias, **options)
    choice = choose("linear", backend)
    how = Products(*products), choice, product_tiles(tiles, native.is_paired(choice.isa, operands))
    return _run(x, kernel, bias, _Form(operands, backward, x.dtype.name, y, bool(transposed), *how))


@functools.partial(jax.jit, static_argnums=3)  # so that like layers share one trace
def _run(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, form: _Form) -> jax.Array:
    def run(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        # The float32 view takes the gradient, and the product reads the kernel as it is stored.
        wide = jax.tree.map(lambda w: w.astype(jnp.float32), (kernel, bias))
        arrays = as_rows(x), *wide, jax.lax.stop_gradient(kernel)
        y = _linear(*vary_like(arrays, arrays), form)
        return y.reshape(*x.shape[:-1], y.shape[1])

    return sharded_like(run, x)(x, kernel, bias)


def _forward(
    x: jax.Array, _: jax.Array, bias: jax.Array | None, kernel: jax.Array, form: _Form
) -> tuple[jax.Array, Tree]:
    def product(multiply: Multiply, a: Arrays) -> Arrays:
        spec = "MK,NK" if form.transposed else "MK,KN"
        y = multiply(spec, a["x"], a["kernel"], form.y, bias=a.get("bias"))
        return {"y": y["out"]}

    def operand(name: str, format: str | None, axis: int) -> Tree:
        if format in quantized.FORMATS:
            return quantized.quantize(rounded(name, form.operands), format, axis)
        return rounded(name, format or form.operands)

    rounded = functools.cache(lambda name, dtype: narrow({"x": x, "kernel": kernel}[name], dtype))
    formats, inputs = form.products, int(form.transposed)  # the kernel's axis of inputs
    a, b = operand("x", formats.forward, 1), operand("kernel", formats.forward, inputs)
    if formats.forward in quantized.FORMATS:
        y = quantized.multiply(a, b, form.y, bias)
    else:
        y = form.run(product, {"x": a, "kernel": b, "bias": bias})["y"]
    saved = {
        "x": operand("x", formats.weight_gradient, 0),
        "kernel": operand("kernel", formats.input_gradient, 1 - inputs),
    }
    return y, (saved, None if bias is None else ())


def _backward(form: _Form, residuals: Tree, dy: jax.Array) -> tuple[jax.Array | None, ...]:
    saved, has_bias = residuals[0], residuals[1] is not None
    dy_in = functools.cache(functools.partial(narrow, dy))

    def by_input(multiply: Multiply, a: Arrays) -> Arrays:
        spec = "MK,KN" if form.transposed else "MK,NK"
        return {"dx": multiply(spec, a["dy"], a["kernel"], form.x)["out"]}

    def by_weights(multiply: Multiply, a: Arrays) -> Arrays:
        if form.transposed:
            found = multiply("KM,KN", a["dy"], a["x"])
            found |= {"sums": a["dy"].sum(0, jnp.float32)} if has_bias else {}
        else:
            found = multiply("KM,KN", a["x"], a["dy"], sums=has_bias)
        return present({"d_kernel": found["out"], "d_bias": found.get("sums")})

    def wide(function: Callable[[Multiply, Arrays], Arrays], name: str, dtype: str) -> Arrays:
        return form.run(function, {"dy": dy_in(dtype), name: narrow(saved[name], dtype)})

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


_linear = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(4,))
_linear.defvjp(_forward, _backward)
