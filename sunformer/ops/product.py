"""One matrix product, in any format but float8, for the ops that are made of several.

A back end takes the right operand first, and returns a function of the left one. So a weight that
serves several chunks of rows is rounded or quantized once.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sunformer.ops import ffi, int8, native
from sunformer.ops.dtypes import STORAGE, narrow, narrow_product
from sunformer.ops.sharding import Arrays
from sunformer.ops.tiles import Tiles, int8_tiles, product_tiles

FORMATS = (*STORAGE, *int8.FORMATS)


class Products(NamedTuple):
    """A format for each of a layer's products, or None for the default."""

    forward: str | None = None
    input_gradient: str | None = None
    weight_gradient: str | None = None

    @classmethod
    def among(cls, formats: tuple[str, ...], given: tuple[str | None, ...]) -> "Products":
        if len(given) != 3 or not set(given) <= {None, *formats}:
            raise ValueError(f"products must be three of {(None, *formats)}; got {given!r}")
        return cls(*given)


class Times(Protocol):
    def __call__(
        self,
        a: jax.Array,
        dtype: DTypeLike = ...,
        *,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        """`einsum(spec + "->MN", a, b) + bias + addend`, and b's sums over K if they were asked."""


# (tiles, spec, b, format, sums=False). `spec` is "MK,KN", with either side perhaps transposed.
Multiplier = Callable[..., Times]


def on_xla(_: Tiles | None, spec: str, b: jax.Array, format: str, sums: bool = False) -> Times:
    left, right = spec.split(",")
    b = b if format in int8.FORMATS else narrow(b, format)

    def times(
        a: jax.Array,
        dtype: DTypeLike = jnp.float32,
        *,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        added = bias if addend is None else addend if bias is None else addend + bias[None]
        total = b.sum(right.index("K"), jnp.float32) if sums else None
        if format not in int8.FORMATS:
            return narrow_product(spec, narrow(a, format), b, dtype, added), total
        out = int8.multiply(a if left == "MK" else a.T, b if right == "NK" else b.T, format)
        out = out if added is None else out + jnp.atleast_2d(added)
        return narrow(out, jnp.dtype(dtype).name), total

    return times


def pack_int8(b: jax.Array, axes: str, *, rotated: bool, sums: bool = False) -> Arrays:
    """The `words` and `scales` of "KN" or "NK", laid out for this instruction set."""
    N, K = (b.shape[axes.index(axis)] for axis in "NK")
    lines = N + -N % 64
    results = {
        "words": jax.ShapeDtypeStruct((lines, (K + -K % int8.ROTATION) // 4), jnp.int32),
        "scales": jax.ShapeDtypeStruct((-(-K // int8.BLOCK), lines), jnp.float32),
        "sums": jax.ShapeDtypeStruct((N,), jnp.float32) if sums else None,
    }
    how = {"b_transposed": axes == "NK", "rotated": rotated}
    return native.call("SunformerPackInt8", [b], results, None, **how)


def on_native(
    tiles: Tiles | None, spec: str, b: jax.Array, format: str, sums: bool = False
) -> Times:
    left, right = spec.split(",")
    N = b.shape[right.index("N")]
    totals = {"sums": jax.ShapeDtypeStruct((N,), jnp.float32) if sums else None}
    how: dict[str, ffi.Attribute]
    if format in int8.FORMATS:
        packed = pack_int8(b, right, rotated=(rotated := int8.is_rotated(format)), sums=sums)
        symbol, operands, totals = "SunformerMultiplyInt8", [packed["words"], packed["scales"]], {}
        rows, most_bytes = map(np.int64, int8_tiles(tiles))
        how = {"rows": rows, "bytes": most_bytes, "columns": np.int64(N), "rotated": rotated}
    else:
        symbol, operands, packed = "SunformerMultiply", [narrow(b, format)], {}
        paired = native.is_paired(native.instruction_set(), format)
        rows, depth = map(np.int64, product_tiles(tiles, paired))
        how = {"rows": rows, "depth": depth, "b_transposed": right == "NK"}

    def times(
        a: jax.Array,
        dtype: DTypeLike = jnp.float32,
        *,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        found = packed | native.call(
            symbol,
            [a if format in int8.FORMATS else narrow(a, format), *operands, bias, addend],
            {"out": jax.ShapeDtypeStruct((a.shape[left.index("M")], N), dtype)} | totals,
            None if addend is None else {len(operands) + 2: 0},
            a_transposed=left == "KM",
            **how,
        )
        return found["out"], found.get("sums")

    return times
