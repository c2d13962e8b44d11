"""Finds our shared libraries, and calls their handlers through XLA's FFI."""

import ctypes
import importlib.metadata
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.ops.sharding import Arrays

Shaped = jax.Array | jax.ShapeDtypeStruct
Results = dict[str, Shaped | None]
Attribute = str | bool | np.generic | np.ndarray | None


def load(name: str) -> ctypes.CDLL | None:
    """Loads the shared library with that file name, or returns None if it was not built."""
    chosen = os.environ.get("SUNFORMER_KERNELS")  # the CPU's; the GPU's may lie beside it
    if chosen and name == "libsunformer_kernels.so":
        return ctypes.CDLL(chosen)
    paths = [Path(chosen).with_name(name)] if chosen else []
    paths += [Path(__file__).with_name("native") / name]
    # A checkout holds no build output: its kernels are with the installed distribution.
    installed = importlib.metadata.distributions(name="sunformer")
    paths += [Path(str(x.locate_file(f"sunformer/ops/native/{name}"))) for x in installed]
    return next((ctypes.CDLL(str(path)) for path in paths if path.exists()), None)


def register(library: ctypes.CDLL, symbol: str, platform: str) -> None:
    jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(getattr(library, symbol)), platform)


def call(
    symbol: str,
    operands: Sequence[jax.Array | None],
    results: Mapping[str, Shaped | None],
    aliases: dict[int, int] | None = None,
    **attributes: Attribute,
) -> Arrays:
    """Calls an FFI handler, and returns its results by name.

    `results` gives their shapes and dtypes. An operand or a result that is None reaches the handler
    with no elements.
    """
    absent = jnp.zeros(0, jnp.float32)
    shapes = (absent if x is None else x for x in results.values())
    handler = jax.ffi.ffi_call(
        symbol,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shapes],
        input_output_aliases=aliases,
        vmap_method="sequential",
    )
    values = handler(*(absent if x is None else x for x in operands), **attributes)
    return {name: x for name, x in zip(results, values, strict=True) if results[name] is not None}
