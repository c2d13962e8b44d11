"""A residual sum and its layer norm or RMS norm, in one pass each way."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from sunformer.ops.backends import Backend, as_rows, present
from sunformer.ops.dtypes import floats, narrow
from sunformer.ops.sharding import Arrays, sharded_like, vary_like

_AXES = dict.fromkeys(("x", "y", "sum", "out", "d_out", "d_sum", "dx"), "BD")
_AXES |= {"gain": "D", "bias": "D", "d_affine": "2D"}


class _Norm(NamedTuple):
    rms: bool
    epsilon: float
    y_dtype: str | None
    has_bias: bool
    backend: Backend

    def call(self, symbol: str, operands: list[Any], results: dict[str, Any]) -> Arrays:
        attributes = {"centred": not self.rms, "epsilon": np.float32(self.epsilon)}
        return self.backend.call(symbol, operands, results, None, **attributes)


def add_norm(
    x: ArrayLike,
    y: ArrayLike | None,
    gain: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    rms: bool = False,
    epsilon: float = 1e-5,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """`x + y`, and its norm over the last axis, both computed and returned in float32.

    Args:
      x, y: (..., D), in float32, bfloat16 or float16. With `y=None` it is a plain norm.
      gain, bias: (D,).
      rms: divides by the root mean square, and leaves the mean in.
      backend: "xla", "native", or "auto" for native on a CPU.
    """
    x = floats("x", x)
    y = None if y is None else floats("y", y, x.shape)
    gain = floats("gain", gain, x.shape[-1:])
    bias = None if bias is None else floats("bias", bias, x.shape[-1:])
    if not epsilon >= 0:
        raise ValueError(f"epsilon must not be negative, got {epsilon}")
    y_dtype = None if y is None else y.dtype.name
    norm = _Norm(rms, float(epsilon), y_dtype, bias is not None, Backend.named(backend))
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
        return present({"out": out + a["bias"][None] if "bias" in a else out, "sum": total})

    def on_native(a: Arrays) -> Arrays:
        operands = [a.get(name) for name in ("x", "gain", "bias", "y")]
        results = {"out": a["x"], "sum": a["x"] if "y" in a else None}
        return norm.call("SunformerNormForward", operands, results)

    arrays = {"x": x, "y": y, "gain": gain, "bias": bias}
    results = norm.backend.run(on_xla, on_native, arrays, _AXES)
    return results.get("sum", x), results["out"]


def _forward(*arguments: Any) -> Any:
    x, y, gain, bias = custom_vjp_primal_tree_values(arguments[:4])
    total, out = _compute(x, y, gain, bias, arguments[4])
    return (total, out), (total, gain)


def _backward(norm: _Norm, saved: Any, cotangents: Any) -> Any:
    def on_xla(a: Arrays) -> Arrays:
        normalize = functools.partial(reference, rms=norm.rms, epsilon=norm.epsilon)
        dx, d_gain = jax.vjp(normalize, a["x"], a["gain"])[1](a["d_out"])
        return {"dx": dx + a.get("d_sum", 0), "d_affine": jnp.stack([d_gain, a["d_out"].sum(0)])}

    def on_native(a: Arrays) -> Arrays:
        operands = [a.get(name) for name in ("x", "gain", "d_out", "d_sum")]
        affine = jax.ShapeDtypeStruct((2, len(a["gain"])), jnp.float32)
        return norm.call("SunformerNormBackward", operands, {"dx": a["x"], "d_affine": affine})

    total, gain = saved
    d_sum, d_out = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    d_out = jnp.zeros_like(total) if d_out is None else d_out
    arrays = {"x": total, "gain": gain, "d_out": d_out, "d_sum": d_sum}
    results = norm.backend.run(on_xla, on_native, arrays, _AXES)
    dx, (d_gain, d_bias) = results["dx"], results["d_affine"]
    dy = None if norm.y_dtype is None else narrow(dx, norm.y_dtype)
    return dx, dy, d_gain, d_bias if norm.has_bias else None


_add_norm = jax.custom_vjp(_compute, nondiff_argnums=(4,))
_add_norm.defvjp(_forward, _backward, symbolic_zeros=True)
