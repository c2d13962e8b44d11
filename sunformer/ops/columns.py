"""Copies ranges of a matrix's columns out into arrays of their own.

XLA compiles a kernel for each offset that a slice has, and a bucket of small parameters has many.
The native copy needs none.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from sunformer.ops import derivatives, native
from sunformer.ops.dispatch import NATIVE, XLA, Choice, Kernels, choose
from sunformer.ops.sharding import Arrays, vary_like

Ranges = tuple[tuple[int, int], ...]  # of an offset and a width each


def copy_columns(x: jax.Array, ranges: Sequence[tuple[int, int]]) -> list[jax.Array]:
    """Returns `x[..., offset : offset + width]` for each range, of a float32 x."""
    parts = _run(choose("columns", "auto"), tuple(ranges), x.reshape(-1, x.shape[-1]))
    return [parts[str(n)].reshape(*x.shape[:-1], width) for n, (_, width) in enumerate(ranges)]


def _reference(ranges: Ranges, arrays: Arrays) -> Arrays:
    return {str(n): arrays["x"][:, at : at + width] for n, (at, width) in enumerate(ranges)}


def _on_native(ranges: Ranges, arrays: Arrays) -> Arrays:
    shapes = jax.eval_shape(functools.partial(_reference, ranges), arrays)
    results = {str(n): shapes[str(n)] for n in range(len(ranges))}
    offsets = np.array([at for at, _ in ranges], np.int64)
    return vary_like(
        native.call("SunformerColumns", [arrays["x"]], results, offsets=offsets), arrays
    )


XLA.register("columns", Kernels(_reference))
NATIVE.register("columns", Kernels(_on_native))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(choice: Choice, ranges: Ranges, x: jax.Array) -> Arrays:
    run = functools.partial(choice.run, lambda kernels, arrays: kernels.forward(ranges, arrays))
    return derivatives.like(functools.partial(_reference, ranges), run, {"x": x})
