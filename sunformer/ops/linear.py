"""A linear layer: three matmuls that accumulate in float32, with the bias in the same passes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sunformer.ops import float8, int8, matmul, number_formats
from sunformer.ops.derivatives import differentiable
from sunformer.ops.dispatch import (
    CUBLASLT,
    NATIVE,
    XLA,
    Choice,
    Kernels,
    choose,
    default_if,
    delegate,
)
from sunformer.ops.dtypes import STORAGE, downcast, floats, storage_name
from sunformer.ops.matmul import BindMatmul, BoundMatmul, Products
from sunformer.ops.number_formats import custom_among, is_custom, is_quantized, round_operands
from sunformer.ops.sharding import Arrays, Given, as_rows, present, sharded_like, vary_like
from sunformer.ops.tiles import Tiles, given_tiles
from sunformer.trees import Tree

_AXES = {"x": "BK", "dx": "BK", "y": "BN", "dy": "BN", "kernel": "KN", "d_kernel": "KN"}
_AXES |= {"bias": "N", "d_bias": "N"}
# Groups are counted over all the rows, so the compiler must not split those.
_GROUPED_AXES = {name: x.replace("B", "M") if "B" in x else f"G{x}" for name, x in _AXES.items()}
_GROUPED_AXES |= {"groups": "G"}

XLA.register("linear", Kernels(matmul.on_xla))
NATIVE.register("linear", Kernels(matmul.on_native))
CUBLASLT.register("linear", Kernels(matmul.on_cublaslt))


class _Spec(NamedTuple):
    """The static settings of one call of `linear`."""

    operands: str  # this and the next three are dtypes
    backward: str  # the operands of the two backward products
    x: str
    y: str
    transposed: bool
    products: Products
    choice: Choice
    tiles: Tiles | None

    def run(
        self,
        function: Callable[[BindMatmul, Arrays], Arrays],
        arrays: Given,
        by_shard: bool = False,
    ) -> Arrays:
        """Returns `function(matmul, arrays)` on the chosen back end, with float32 derivatives."""

        def call(kernels: Kernels, a: Arrays) -> Arrays:
            bind = functools.partial(kernels.forward, self.tiles, groups=a.get("groups"))
            return function(bind, a)

        def reference(a: Arrays) -> Arrays:
            def unrounded(spec: str, b: jax.Array, _: str, sums: bool = False) -> BoundMatmul:
                return matmul.on_xla(None, spec, b, "float32", sums, a.get("groups"))

            return function(unrounded, a)

        axes = _AXES if arrays["groups"] is None else _GROUPED_AXES
        return self.choice.run_per_row(call, arrays, axes, by_shard, reference)


def linear(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    transposed: bool = False,
    groups: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    gradient_dtype: DTypeLike | None = None,
    products: tuple[str | None, str | None, str | None] = (None, None, None),
    backend: str = "auto",
    tiles: Tiles | None = None,
) -> jax.Array:
    """Returns `x @ kernel + bias`, summed in float32. Each gradient has its argument's dtype.

    Args:
      x: (..., K), in float32, bfloat16 or float16.
      kernel, bias: (K, N) and (N,), in any of those.
      transposed: the kernel is stored as (N, K), as an embedding is. It is not copied.
      groups: (G,) integers that count consecutive rows of x, and may be traced. Each group has
        its own weights, in a kernel (G, K, N) and a bias (G, N). Rows after the last give 0.
        Traced sizes that are negative, or count too many rows, are refused only by "native".
      dtype: x and the kernel are rounded to this, and saved in it. Defaults to x's.
      out_dtype: of the result (..., N). Defaults to `dtype`.
      gradient_dtype: of the operands of the two backward products. Defaults to `dtype`.
      products: a format, or None, for each of the forward product, the input's gradient and the
        kernel's. "float32", "bfloat16" or "float16" takes the place of `dtype` and `gradient_dtype`
        for that product. "int8", "int8_hadamard" or "float8" scales its operands and rounds them
        again, to 8 bits. The first two read the kernel as it is given, and so does a format of
        your own.
      backend: "xla", "native", "cublaslt", your own, or "auto" for native on a CPU.
      tiles: the most rows and depth that the native kernel holds in cache.
    """
    x = floats("x", x)
    formats = Products.among((*number_formats.BUILT_IN, *custom_among(products)), products)
    groups = None if groups is None else _group_sizes(groups, x, transposed, formats)
    stack = () if groups is None else groups.shape
    K = x.shape[-1]
    kernel = floats("kernel", kernel, ("N", K) if transposed else (*stack, K, "N"))
    N = kernel.shape[0 if transposed else -1]
    bias = None if bias is None else floats("bias", bias, (*stack, N))
    operands = storage_name("dtype", dtype or x.dtype)
    backward = storage_name("gradient_dtype", gradient_dtype or operands)
    y = storage_name("out_dtype", out_dtype or operands)
    if groups is not None and 0 in x.shape[:-1]:
        return jnp.zeros((*x.shape[:-1], N), y)
    if run := delegate("linear", backend):
        like = jax.ShapeDtypeStruct((*x.shape[:-1], N), y)
        options = {
            "transposed": bool(transposed),
            "groups": groups,
            "dtype": default_if(x.dtype == kernel.dtype == operands, operands),
            "out_dtype": default_if(y == operands, y),
            "gradient_dtype": default_if(backward == operands, backward),
            "products": default_if({*products} <= {None, operands} & {None, backward}, products),
            "tiles": given_tiles(tiles),
        }
        return run(like, x, kernel, bias, **options)
    choice, tiles = choose("linear", backend), given_tiles(tiles)
    settings = _Spec(operands, backward, x.dtype.name, y, bool(transposed), formats, choice, tiles)
    return sunformer_linear(x, kernel, bias, groups, settings)


def _group_sizes(groups: ArrayLike, x: jax.Array, transposed: bool, formats: Products) -> jax.Array:
    """Validates the group sizes of a grouped matmul, and returns them as int32 (G,)."""
    is_traced = any(isinstance(size, jax.core.Tracer) for size in jax.tree.leaves(groups))
    sizes = jnp.asarray(groups) if is_traced else np.asarray(groups)
    if sizes.ndim != 1 or not sizes.size or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ValueError(f"groups must be integers of shape (G,), got {sizes.dtype}{sizes.shape}")
    rows = math.prod(x.shape[:-1])
    if not is_traced and (sizes.min() < 0 or sum(sizes.tolist()) > rows):
        raise ValueError(f"groups must be counts of the rows, of which x has {rows}")
    if transposed or not set(formats) <= {None, *matmul.FORMATS}:
        raise ValueError("groups goes with neither transposed, float8 nor a format of your own")
    return jnp.asarray(sizes, jnp.int32)


@functools.partial(jax.jit, static_argnums=4)  # so that like layers share one trace
def sunformer_linear(  # `accelerate` leaves a function of this name alone
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    groups: jax.Array | None,
    settings: _Spec,
) -> jax.Array:
    def run(x: jax.Array, kernel: jax.Array, bias: Tree, groups: Tree) -> jax.Array:
        # The float32 view takes the gradient, and the product reads the kernel as it is stored.
        upcast = jax.tree.map(lambda w: w.astype(jnp.float32), (kernel, bias))
        arrays = as_rows(x), *upcast, kernel, groups
        y = _linear(settings, *vary_like(arrays, arrays))
        return y.reshape(*x.shape[:-1], y.shape[1])

    return sharded_like(run, x)(x, kernel, bias, groups)


def _forward(
    settings: _Spec,
    x: jax.Array,
    _: jax.Array,
    bias: jax.Array | None,
    kernel: jax.Array,
    groups: jax.Array | None,
) -> tuple[jax.Array, Tree]:
    """Returns y, and the residuals: x and the kernel in their backward matmuls' formats."""

    def forward(bind: BindMatmul, a: Arrays) -> Arrays:
        multiply = bind("MK,NK" if settings.transposed else "MK,KN", a["kernel"], format)
        return {"y": multiply(a["x"], settings.y, bias=a.get("bias"))[0]}

    def operand(name: str, format: str | None, axis: int) -> Tree:
        if format == "float8":
            return float8.quantize(rounded(name, settings.operands), axis)
        if is_quantized(format):  # the product quantizes as it packs
            return kernel if name == "kernel" else rounded(name, settings.operands)
        return rounded(name, format or settings.operands)

    rounded = functools.cache(lambda name, dtype: downcast({"x": x, "kernel": kernel}[name], dtype))
    formats, inputs = settings.products, int(settings.transposed)  # the kernel's axis of inputs
    a, b = operand("x", formats.forward, 1), operand("kernel", formats.forward, inputs)
    format = formats.forward or settings.operands
    if is_custom(format):
        (a, b), format = round_operands(format, (a, b), (1, inputs)), "float32"
    if format == "float8":
        y = float8.multiply(a, b, settings.y, bias)
    else:
        y = settings.run(forward, {"x": a, "kernel": b, "bias": bias, "groups": groups})["y"]
    saved = {
        "x": operand("x", formats.weight_gradient, 0),
        "kernel": operand("kernel", formats.input_gradient, 1 - inputs),
        "groups": groups,
    }
    return y, (saved, None if bias is None else ())


def _backward(
    settings: _Spec, residuals: Tree, dy: jax.Array, _: object
) -> tuple[jax.Array | None, ...]:
    """Returns the gradients of x, the kernel and the bias."""
    saved, has_bias = residuals[0], residuals[1] is not None
    groups = {"groups": saved["groups"]}
    rounded = functools.cache(functools.partial(downcast, dy))
    of_input, of_weights = (format or settings.backward for format in settings.products[1:])

    def dy_for(format: str) -> jax.Array:
        return rounded(format if format in STORAGE else settings.backward)

    def input_gradient(bind: BindMatmul, a: Arrays) -> Arrays:
        multiply = bind("MK,KN" if settings.transposed else "MK,NK", a["kernel"], of_input)
        return {"dx": multiply(a["dy"], settings.x)[0]}

    def weight_gradient(bind: BindMatmul, a: Arrays) -> Arrays:
        if settings.transposed:
            d_kernel, _ = bind("KM,KN", a["x"], of_weights)(a["dy"])
            d_bias = a["dy"].sum(0, jnp.float32) if has_bias else None
        else:
            d_kernel, d_bias = bind("KM,KN", a["dy"], of_weights, sums=has_bias)(a["x"])
        return present({"d_kernel": d_kernel, "d_bias": d_bias})

    if of_input == "float8":
        dy_8 = float8.quantize(dy_for(of_input), 1, gradient=True)
        dx = float8.multiply(dy_8, saved["kernel"], settings.x)
    else:
        dy_in, kernel = dy_for(of_input), saved["kernel"]
        if is_custom(of_input):
            dy_in, kernel = round_operands(of_input, (dy_in, kernel), (1, 1 - settings.transposed))
            of_input = "float32"
        dx = settings.run(input_gradient, {"dy": dy_in, "kernel": kernel} | groups)["dx"]
    if of_weights == "float8":
        dy_8 = float8.quantize(dy_for(of_weights), 0, gradient=True)
        left, right = (dy_8, saved["x"]) if settings.transposed else (saved["x"], dy_8)
        d_kernel = float8.multiply(left, right, jnp.float32)
        d_bias = dy_for(of_weights).sum(0, jnp.float32) if has_bias else None
        return dx, d_kernel, d_bias, None, None
    if is_custom(of_weights):
        d_bias = dy_for(of_weights).sum(0, jnp.float32) if has_bias else None
        pair = round_operands(of_weights, (dy_for(of_weights), saved["x"]), (0, 0))
        of_weights, has_bias = "float32", False
        grads = settings.run(weight_gradient, {"dy": pair[0], "x": pair[1]} | groups)
        return dx, grads["d_kernel"], d_bias, None, None
    # int8's blocks are cut from each device's own rows, or the rows would be gathered.
    by_shard = of_weights in int8.FORMATS
    arrays = {"dy": dy_for(of_weights), "x": saved["x"]} | groups
    grads = settings.run(weight_gradient, arrays, by_shard)
    return dx, grads["d_kernel"], grads.get("d_bias"), None, None


_linear = differentiable(lambda *arguments: _forward(*arguments)[0], _forward, _backward)
