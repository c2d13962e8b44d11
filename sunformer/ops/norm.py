"""A residual sum and its layer norm or RMS norm, in one pass each way."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike, DTypeLike

from sunformer.ops import cuda, ffi
from sunformer.ops.backends import Backend, as_rows, present
from sunformer.ops.dtypes import floats, narrow, storage_name
from sunformer.ops.sharding import Arrays, Kernel, sharded_like, vary_like

_AXES = dict.fromkeys(("x", "y", "sum", "out", "d_out", "d_sum", "dx", "dy"), "BD")
_AXES |= {"gain": "D", "bias": "D", "d_affine": "2D"}
_MOST_CUDA_WIDTH = 8192  # a block holds a row in its registers
_MOST_CUDA_BLOCKS = 2048  # of the backward pass, each with its own sums


class _Norm(NamedTuple):
    rms: bool
    epsilon: float
    y_dtype: str | None
    out_dtype: str
    has_bias: bool
    backend: Backend

    @property
    def attributes(self) -> dict[str, Any]:
        return {"centred": not self.rms, "epsilon": np.float32(self.epsilon)}

    def run(
        self, on_xla: Kernel, on_native: Kernel, on_cuda: Kernel, arrays: dict[str, Any]
    ) -> Arrays:
        width = len(arrays["gain"])
        fits = width % 4 == 0 and width <= _MOST_CUDA_WIDTH
        return self.backend.run(on_xla, on_native, arrays, _AXES, on_cuda if fits else None)


def add_norm(
    x: ArrayLike,
    y: ArrayLike | None,
    gain: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    rms: bool = False,
    epsilon: float = 1e-5,
    out_dtype: DTypeLike = jnp.float32,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """`x + y`, and its norm over the last axis, both computed in float32.

    Args:
      x, y: (..., D), in float32, bfloat16 or float16. With `y=None` it is a plain norm.
      gain, bias: (D,).
      rms: divides by the root mean square, and leaves the mean in.
      out_dtype: the norm is rounded to this. The sum is float32.
      backend: "xla", "native", or "auto" for our own kernels on a CPU or a GPU.
    """
    x = floats("x", x)
    y = None if y is None else floats("y", y, x.shape)
    gain = floats("gain", gain, x.shape[-1:])
    bias = None if bias is None else floats("bias", bias, x.shape[-1:])
    if not epsilon >= 0:
        raise ValueError(f"epsilon must not be negative, got {epsilon}")
    y_dtype = None if y is None else y.dtype.name
    rounded = storage_name("out_dtype", out_dtype)
    norm = _Norm(rms, float(epsilon), y_dtype, rounded, bias is not None, Backend.named(backend))
    return _run(x, y, gain, bias, norm)


def reference(x: jax.Array, gain: jax.Array, rms: bool, epsilon: float) -> jax.Array:
    x = x if rms else x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * gain[None]


@functools.partial(jax.jit, static_argnums=4)
def _run(x: jax.Array, y: Any, gain: Any, bias: Any, norm: _Norm) -> Any:
    def run(x: jax.Array, y: Any, *weights: Any) -> Any:
        rows, *wide = jax.tree.map(lambda a: a.astype(jnp.float32), (as_rows(x), *weights))
        arrays = rows, as_rows(y), *wide
        return tuple(z.reshape(x.shape) for z in _add_norm(*vary_like(arrays, arrays), norm))

    return sharded_like(run, x)(x, y, gain, bias)


def _compute(x: Any, y: Any, gain: Any, bias: Any, norm: _Norm) -> tuple[jax.Array, jax.Array]:
    def on_xla(a: Arrays) -> Arrays:
        total = a["x"] + a["y"] if "y" in a else None
        out = reference(a["x"] if total is None else total, a["gain"], norm.rms, norm.epsilon)
        out = narrow(out + a["bias"][None] if "bias" in a else out, norm.out_dtype)
        return present({"out": out, "sum": total})

    def call(handler: Callable[..., Arrays], symbol: str, a: Arrays, dtype: str) -> Arrays:
        operands = [a.get(name) for name in ("x", "gain", "bias", "y")]
        out = jax.ShapeDtypeStruct(a["x"].shape, dtype)
        results = {"out": out, "sum": a["x"] if "y" in a else None}
        found = handler(symbol, operands, results, **norm.attributes)
        return found | {"out": narrow(found["out"], norm.out_dtype)}

    on_native = functools.partial(call, norm.backend.call, "SunformerNormForward", dtype="float32")
    on_cuda = functools.partial(call, cuda.call, "SunformerCudaNormForward", dtype=norm.out_dtype)
    results = norm.run(on_xla, on_native, on_cuda, {"x": x, "y": y, "gain": gain, "bias": bias})
    return results.get("sum", x), results["out"]


def _forward(*arguments: Any) -> Any:
    x, y, gain, bias = custom_vjp_primal_tree_values(arguments[:4])
    total, out = _compute(x, y, gain, bias, arguments[4])
    return (total, out), (total, gain)


def _backward(norm: _Norm, saved: Any, cotangents: Any) -> Any:
    def with_dy(found: Arrays) -> Arrays:
        return found | ({"dy": narrow(found["dx"], narrow_y)} if narrow_y else {})

    def on_xla(a: Arrays) -> Arrays:
        normalize = functools.partial(reference, rms=norm.rms, epsilon=norm.epsilon)
        d_out = a["d_out"].astype(jnp.float32)
        dx, d_gain = jax.vjp(normalize, a["x"], a["gain"])[1](d_out)
        return with_dy(
            {"dx": dx + a.get("d_sum", 0), "d_affine": jnp.stack([d_gain, d_out.sum(0)])}
        )

    def on_native(a: Arrays) -> Arrays:
        operands = [a["x"], a["gain"], a["d_out"].astype(jnp.float32), a.get("d_sum")]
        results: ffi.Results = {"dx": a["x"], "d_affine": affine}
        return with_dy(
            norm.backend.call("SunformerNormBackward", operands, results, **norm.attributes)
        )

    def on_cuda(a: Arrays) -> Arrays:
        operands, rows = [a.get(name) for name in ("x", "gain", "d_out", "d_sum")], len(a["x"])
        results: ffi.Results = {
            "dx": a["x"],
            "d_affine": affine,
            "dy": jax.ShapeDtypeStruct(a["x"].shape, narrow_y) if narrow_y else None,
            "parts": jax.ShapeDtypeStruct((min(rows, _MOST_CUDA_BLOCKS), affine.size), jnp.float32),
        }
        found = cuda.call("SunformerCudaNormBackward", operands, results, **norm.attributes)
        del found["parts"]
        return found

    total, gain = saved
    affine = jax.ShapeDtypeStruct((2, len(gain)), jnp.float32)
    narrow_y = None if norm.y_dtype == "float32" else norm.y_dtype
    d_sum, d_out = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    d_out = jnp.zeros_like(total) if d_out is None else d_out
    arrays = {"x": total, "gain": gain, "d_out": d_out, "d_sum": d_sum}
    results = norm.run(on_xla, on_native, on_cuda, arrays)
    dx, (d_gain, d_bias) = results["dx"], results["d_affine"]
    dy = None if norm.y_dtype is None else results.get("dy", dx)
    return dx, dy, d_gain, d_bias if norm.has_bias else None


_add_norm = jax.custom_vjp(_compute, nondiff_argnums=(4,))
_add_norm.defvjp(_forward, _backward, symbolic_zeros=True)
