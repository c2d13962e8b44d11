"""A residual sum fused with its LayerNorm or RMSNorm, in one pass each way."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sunformer.ops import cuda, ffi, native
from sunformer.ops.derivatives import differentiable
from sunformer.ops.dispatch import (
    CUDA,
    NATIVE,
    XLA,
    Choice,
    Kernels,
    choose,
    default_if,
    delegate,
    for_dtypes,
)
from sunformer.ops.dtypes import downcast, floats, storage_name
from sunformer.ops.sharding import Arrays, as_rows, present, sharded_like, vary_like
from sunformer.trees import Tree

_AXES = dict.fromkeys(("x", "y", "sum", "out", "d_out", "d_sum", "dx", "dy"), "BD")
_AXES |= {"gain": "D", "bias": "D", "d_affine": "2D"}
_MAX_CUDA_WIDTH = 8192  # a block holds a row in its registers
_MAX_CUDA_BLOCKS = 2048  # of the backward pass, each with its own sums

Pair = tuple[jax.Array, jax.Array]


class _Norm(NamedTuple):
    rms: bool
    epsilon: float
    y_dtype: str | None
    out_dtype: str
    has_bias: bool
    choice: Choice

    @property
    def attributes(self) -> dict[str, ffi.Attribute]:
        return {"centred": not self.rms, "epsilon": np.float32(self.epsilon)}

    @property
    def dy_dtype(self) -> str | None:
        """Returns y's dtype if its gradient needs a downcast, or else None."""
        return None if self.y_dtype == "float32" else self.y_dtype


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
    """Returns `x + y` and its LayerNorm or RMSNorm over the last axis, computed in float32.

    Args:
      x, y: (..., D), in float32, bfloat16 or float16. With `y=None` it is a plain norm.
      gain, bias: (D,).
      rms: divides by the root mean square, and leaves the mean in.
      out_dtype: the norm is rounded to this. The sum is float32.
      backend: "xla", "native", "cuda", your own, or "auto" for our own kernels on a CPU, and
        on a GPU in bfloat16.
    """
    x = floats("x", x)
    y = None if y is None else floats("y", y, x.shape)
    gain = floats("gain", gain, x.shape[-1:])
    bias = None if bias is None else floats("bias", bias, x.shape[-1:])
    if not epsilon >= 0:
        raise ValueError(f"epsilon must not be negative, got {epsilon}")
    y_dtype = None if y is None else y.dtype.name
    rounded = storage_name("out_dtype", out_dtype)
    if run := delegate("add_norm", backend):
        like = tuple(jax.ShapeDtypeStruct(x.shape, dtype) for dtype in ("float32", rounded))
        options = {
            "epsilon": default_if(epsilon == 1e-5, epsilon),
            "out_dtype": default_if(rounded == "float32", rounded),
        }
        return run(like, x, y, gain, bias, rms=bool(rms), **options)
    choice = choose("add_norm", backend, len(gain), among=for_dtypes(y_dtype, rounded))
    norm = _Norm(rms, float(epsilon), y_dtype, rounded, bias is not None, choice)
    return _run(x, y, (gain, bias), norm)


def reference(x: jax.Array, gain: jax.Array, rms: bool, epsilon: float) -> jax.Array:
    """Returns the LayerNorm or RMSNorm of rows (B, D) in plain JAX, without the bias."""
    x = x if rms else x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * gain[None]


@functools.partial(jax.jit, static_argnums=3)
def _run(x: jax.Array, y: jax.Array | None, affine: Tree, norm: _Norm) -> Pair:
    def run(x: jax.Array, y: jax.Array | None, affine: Tree) -> tuple[jax.Array, ...]:
        rows, *upcast = jax.tree.map(lambda a: a.astype(jnp.float32), (as_rows(x), *affine))
        arrays = rows, as_rows(y), *upcast
        return tuple(z.reshape(x.shape) for z in _add_norm(norm, *vary_like(arrays, arrays)))

    return sharded_like(run, x)(x, y, affine)


def _xla_forward(a: Arrays, norm: _Norm) -> Arrays:
    total = a["x"] + a["y"] if "y" in a else None
    out = reference(a["x"] if total is None else total, a["gain"], norm.rms, norm.epsilon)
    out = downcast(out + a["bias"][None] if "bias" in a else out, norm.out_dtype)
    return present({"out": out, "sum": total})


def _kernel_forward(call: Callable[..., Arrays], symbol: str, a: Arrays, norm: _Norm) -> Arrays:
    operands = [a.get(name) for name in ("x", "gain", "bias", "y")]
    out = jax.ShapeDtypeStruct(a["x"].shape, norm.out_dtype)
    results = {"out": out, "sum": a["x"] if "y" in a else None}
    return call(symbol, operands, results, **norm.attributes)


def _affine(a: Arrays) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((2, len(a["gain"])), jnp.float32)


def _xla_backward(a: Arrays, norm: _Norm) -> Arrays:
    normalize = functools.partial(reference, rms=norm.rms, epsilon=norm.epsilon)
    d_out = a["d_out"].astype(jnp.float32)
    dx, d_gain = jax.vjp(normalize, a["x"], a["gain"])[1](d_out)
    grads = {"dx": dx + a.get("d_sum", 0), "d_affine": jnp.stack([d_gain, d_out.sum(0)])}
    return grads | ({"dy": downcast(grads["dx"], norm.dy_dtype)} if norm.dy_dtype else {})


def _kernel_backward(
    call: Callable[..., Arrays], symbol: str, a: Arrays, norm: _Norm, **scratch: ffi.Shaped
) -> Arrays:
    operands = [a.get(name) for name in ("x", "gain", "d_out", "d_sum")]
    dy = jax.ShapeDtypeStruct(a["x"].shape, norm.dy_dtype) if norm.dy_dtype else None
    results = {"dx": a["x"], "d_affine": _affine(a), "dy": dy, **scratch}
    return call(symbol, operands, results, **norm.attributes)


def _cuda_backward(a: Arrays, norm: _Norm) -> Arrays:
    blocks = min(len(a["x"]), _MAX_CUDA_BLOCKS)
    parts = jax.ShapeDtypeStruct((blocks, _affine(a).size), jnp.float32)
    grads = _kernel_backward(cuda.call, "SunformerCudaNormBackward", a, norm, parts=parts)
    del grads["parts"]
    return grads


def _cuda_refusal(width: int) -> str | None:
    fits = width % 4 == 0 and width <= _MAX_CUDA_WIDTH
    return None if fits else f"its width is a multiple of 4 up to {_MAX_CUDA_WIDTH}, not {width}"


_native_forward = functools.partial(_kernel_forward, native.call, "SunformerNormForward")
_native_backward = functools.partial(_kernel_backward, native.call, "SunformerNormBackward")
_cuda_forward = functools.partial(_kernel_forward, cuda.call, "SunformerCudaNormForward")
XLA.register("add_norm", Kernels(_xla_forward, _xla_backward))
NATIVE.register("add_norm", Kernels(_native_forward, _native_backward))
CUDA.register("add_norm", Kernels(_cuda_forward, _cuda_backward), refusal=_cuda_refusal)


def _compute(
    norm: _Norm, x: jax.Array, y: jax.Array | None, gain: jax.Array, bias: jax.Array | None
) -> Pair:
    arrays = {"x": x, "y": y, "gain": gain, "bias": bias}
    results = norm.choice.run_per_row(lambda kernels, a: kernels.forward(a, norm), arrays, _AXES)
    return results.get("sum", x), results["out"]


def _forward(norm: _Norm, *arrays: Tree) -> tuple[Pair, Pair]:
    total, out = _compute(norm, *arrays)
    return (total, out), (total, arrays[2])


def _backward(norm: _Norm, saved: Pair, g: Tree, _: object) -> tuple[jax.Array | None, ...]:
    total, gain = saved
    d_sum, d_out = g
    d_out = jnp.zeros_like(total) if d_out is None else d_out
    arrays = {"x": total, "gain": gain, "d_out": d_out, "d_sum": d_sum}
    results = norm.choice.run_per_row(lambda kernels, a: kernels.backward(a, norm), arrays, _AXES)
    dx, (d_gain, d_bias) = results["dx"], results["d_affine"]
    dy = None if norm.y_dtype is None else results.get("dy", dx)
    return dx, dy, d_gain, d_bias if norm.has_bias else None


_add_norm = differentiable(_compute, _forward, _backward)
