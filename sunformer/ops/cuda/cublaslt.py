"""The binding of cublaslt.cu: bfloat16 matmuls with cuBLASLt's epilogues. Its GELU is by tanh."""

import ctypes
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sunformer.ops import cuda, ffi
from sunformer.ops.sharding import Arrays

_WORKSPACE = jax.ShapeDtypeStruct((32 << 20,), jnp.uint8)  # the size that NVIDIA advises for Hopper


def unavailable() -> str | None:
    """Returns why our call of cuBLASLt cannot run here, or None."""
    if reason := cuda.unavailable():
        return reason
    return None if _library() else "it was built with no cuBLASLt, or for another version of it"


def takes_widths(*widths: int) -> bool:
    """Returns whether rows of these lengths are aligned as the epilogues need."""
    return all(width % 8 == 0 for width in widths)


def gelu(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Returns the GELU of `x @ kernel + bias`, and that sum itself."""
    like = jax.ShapeDtypeStruct((len(x), kernel.shape[1]), jnp.bfloat16)
    results = _call("SunformerCublasLtGelu", [x, kernel, bias], {"out": like, "hidden": like})
    return results["out"], results["hidden"]


def gelu_gradient(dy: jax.Array, kernel: jax.Array, hidden: jax.Array) -> jax.Array:
    """Returns the gradient of `hidden`, from that of `gelu(hidden) @ kernel`."""
    operands = [dy, kernel, hidden]
    return _call("SunformerCublasLtGeluGradient", operands, {"d_hidden": hidden})["d_hidden"]


def weight_and_bias_gradients(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `x.T @ dy` and the sum of dy's rows, in float32, with one read of dy."""
    d_kernel = jax.ShapeDtypeStruct((x.shape[1], dy.shape[1]), jnp.float32)
    shapes: ffi.Results = {"d_kernel": d_kernel, "d_bias": d_kernel.update(shape=dy.shape[1:])}
    results = _call("SunformerCublasLtWeightGradients", [x, dy], shapes)
    return results["d_kernel"], results["d_bias"]


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        return ffi.load("libsunformer_cublaslt.so")
    except OSError:  # JAX has loaded no cuBLASLt of its toolkit's version
        return None


@functools.cache
def _register(symbol: str) -> None:
    if library := _library():
        ffi.register(library, symbol, "CUDA")


def _call(symbol: str, operands: Sequence[jax.Array | None], results: ffi.Results) -> Arrays:
    _register(symbol)
    return ffi.call(symbol, operands, results | {"workspace": _WORKSPACE})
