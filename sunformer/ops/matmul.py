"""One matmul (GEMM), in any format but float8, for the ops that are made of several.

A back end takes the right operand first, and returns a function of the left one. So a weight that
serves several chunks of rows is rounded or quantized once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sunformer.ops import ffi, int8, native
from sunformer.ops.cuda import cublaslt
from sunformer.ops.dtypes import STORAGE, downcast, rounded_matmul
from sunformer.ops.groups import Tiling
from sunformer.ops.sharding import Arrays, as_rows
from sunformer.ops.tiles import Tiles, int8_tiles, matmul_tiles

FORMATS = (*STORAGE, *int8.FORMATS)


class Products(NamedTuple):
    """A format for each of a layer's three matmuls, or None for the default."""

    forward: str | None = None
    input_gradient: str | None = None
    weight_gradient: str | None = None

    @classmethod
    def among(cls, formats: tuple[str, ...], given: tuple[str | None, ...]) -> "Products":
        """Validates that `given` is three of `formats` or None, and returns them."""
        if len(given) != 3 or not set(given) <= {None, *formats}:
            raise ValueError(f"products must be three of {(None, *formats)}; got {given!r}")
        return cls(*given)


class BoundMatmul(Protocol):
    """A matmul whose right operand `b` is already rounded or packed."""

    def __call__(
        self,
        a: jax.Array,
        dtype: DTypeLike = ...,
        *,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns `einsum(spec + "->MN", a, b) + bias + addend`, and b's sums over K if asked."""


# (tiles, spec, b, format, sums=False, groups=None). `spec` is "MK,KN", with either side perhaps
# transposed. `groups` counts consecutive rows of the left side as it is stored. If those are M,
# b and the bias have a leading axis of groups. If they are K, the result and the sums have.
BindMatmul = Callable[..., BoundMatmul]


def on_xla(
    _: Tiles | None,
    spec: str,
    b: jax.Array,
    format: str,
    sums: bool = False,
    groups: jax.Array | None = None,
) -> BoundMatmul:
    """Binds the right operand of a matmul that runs on XLA."""
    if groups is not None:
        return _by_tiles(spec, b, format, sums, groups)
    left, right = spec.split(",")
    b = b if format in int8.FORMATS else downcast(b, format)

    def multiply(
        a: jax.Array,
        dtype: DTypeLike = jnp.float32,
        *,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        added = bias
        if addend is not None:
            added = addend if bias is None else addend + bias[None]
        total = b.sum(right.index("K"), jnp.float32) if sums else None
        if format not in int8.FORMATS:
            return rounded_matmul(spec, downcast(a, format), b, dtype, added), total
        out = int8.multiply(a if left == "MK" else a.T, b if right == "NK" else b.T, format)
        out = out if added is None else out + jnp.atleast_2d(added)
        return downcast(out, jnp.dtype(dtype).name), total

    return multiply


def _by_tiles(spec: str, b: jax.Array, format: str, sums: bool, groups: jax.Array) -> BoundMatmul:
    """Binds the right operand of a grouped matmul, which XLA runs over padded tiles."""

    def multiply(
        a: jax.Array,
        dtype: DTypeLike = jnp.float32,
        *,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        each = jax.vmap(lambda a, b, c: on_xla(None, spec, b, format, sums)(a, dtype, bias=c))
        if spec.startswith("MK"):
            tiling = Tiling.of(groups, a.shape[0])
            return tiling.join(each(tiling.cut(a), *tiling.for_each_tile((b, bias)))[0]), None
        tiling = Tiling.of(groups, len(a), int8.BLOCK if format in int8.FORMATS else 1)
        outputs = each(tiling.cut(a), tiling.cut(b), None)
        return jax.tree.map(lambda x: jax.ops.segment_sum(x, tiling.groups, len(groups)), outputs)

    return multiply


def on_cublaslt(
    tiles: Tiles | None,
    spec: str,
    b: jax.Array,
    format: str,
    sums: bool = False,
    groups: jax.Array | None = None,
) -> BoundMatmul:
    """Binds as `on_xla` does, but cuBLASLt sums a bias's gradient as it forms the kernel's."""
    on_its_own = on_xla(tiles, spec, b, format, sums, groups)
    if not (sums and spec == "KM,KN" and format == "bfloat16" and groups is None):
        return on_its_own

    def multiply(
        a: jax.Array,
        dtype: DTypeLike = jnp.float32,
        *,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        is_bare = bias is None and addend is None and jnp.dtype(dtype) == jnp.float32
        if is_bare and cublaslt.takes_widths(a.shape[1], b.shape[1]):
            return cublaslt.weight_and_bias_gradients(downcast(a, format), downcast(b, format))
        return on_its_own(a, dtype, bias=bias, addend=addend)

    return multiply


def pack_int8(
    b: jax.Array, axes: str, *, rotated: bool, sums: bool = False, groups: jax.Array | None = None
) -> Arrays:
    """Quantizes "KN" or "NK" to int8 `words` and `scales`, packed for this instruction set."""
    N = b.shape[axes.index("N") - 2]
    count = 1 if groups is None else len(groups)
    lines, K = N + -N % 64, b.size // N
    turns, blocks = (-(-K // unit) + count - 1 for unit in (int8.ROTATION, int8.BLOCK))
    results = {
        "words": jax.ShapeDtypeStruct((lines, turns * int8.ROTATION // 4), jnp.int32),
        "scales": jax.ShapeDtypeStruct((blocks, lines), jnp.float32),
        "sums": jax.ShapeDtypeStruct((count * N,), jnp.float32) if sums else None,
    }
    attributes = {"b_transposed": axes == "NK", "rotated": rotated, "stacked": b.ndim > 2}
    return native.call("SunformerPackInt8", [groups, as_rows(b)], results, None, **attributes)


def on_native(
    tiles: Tiles | None,
    spec: str,
    b: jax.Array,
    format: str,
    sums: bool = False,
    groups: jax.Array | None = None,
) -> BoundMatmul:
    """Binds the right operand of a matmul that runs on the C++ kernels."""
    left, right = spec.split(",")
    N = b.shape[right.index("N") - 2]
    stack = () if groups is None or left == "MK" else groups.shape  # of the results
    totals = {"sums": jax.ShapeDtypeStruct((math.prod(stack) * N,), jnp.float32) if sums else None}
    attributes: dict[str, ffi.Attribute]
    if format in int8.FORMATS:
        rotated = int8.is_rotated(format)
        packed = pack_int8(b, right, rotated=rotated, sums=sums, groups=groups)
        symbol, operands, totals = "SunformerMultiplyInt8", [packed["words"], packed["scales"]], {}
        rows, most_bytes = map(np.int64, int8_tiles(tiles))
        attributes = {"rows": rows, "bytes": most_bytes, "columns": np.int64(N), "rotated": rotated}
    else:
        symbol, operands, packed = "SunformerMultiply", [downcast(as_rows(b), format)], {}
        paired = native.is_paired(native.instruction_set(), format)
        rows, depth = map(np.int64, matmul_tiles(tiles, paired))
        attributes = {"rows": rows, "depth": depth, "b_transposed": right == "NK"}

    def multiply(
        a: jax.Array,
        dtype: DTypeLike = jnp.float32,
        *,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        M = a.shape[left.index("M")]
        a = a if format in int8.FORMATS else downcast(a, format)
        outputs = packed | native.call(
            symbol,
            [groups, a, *operands, None if bias is None else bias.ravel(), addend],
            {"out": jax.ShapeDtypeStruct((math.prod(stack) * M, N), dtype)} | totals,
            None if addend is None else {len(operands) + 3: 0},
            a_transposed=left == "KM",
            **attributes,
        )
        total = outputs["sums"].reshape(*stack, N) if sums else None
        return outputs["out"].reshape(*stack, M, N), total

    return multiply
