"""Quantized weights for inference, in 8 or 4 bits, which the int8 matmul reads as they are.

A matrix has a row for each output. Rows are rotated and rounded as "int8_hadamard" does in
training, so a matmul gives that format's integers on every back end. In 4 bits, each of those
integers is rounded again, to -8...7 times a step that `int8.ROTATION` of them share.

This is not ops/frozen_weights.py's int8, which is dequantized for float matmuls and their backward
pass. Here the input is quantized too, a scale covers `int8.BLOCK` rotated inputs, and the layout
follows the instruction set.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from sunformer.ops import int8, matmul, native
from sunformer.ops.dispatch import NATIVE, XLA, Choice, Kernels, choose
from sunformer.ops.sharding import as_rows
from sunformer.ops.tiles import int8_tiles

FORMATS = ("int8", "int4")
_PANEL, _MAX_STEP = 64, 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """An int8 or int4 matrix, in the packed panels of ops/native/packed_panels.h."""

    values: Array  # (panels, inputs / 4, width, 4); uint8 has 128 added, or else holds two values
    scales: Array  # (blocks of inputs, rows)
    steps: Array | None  # uint8 (panels, inputs / ROTATION, width), in 4 bits
    mean: Array | None  # (inputs,): these two if the rows were `(row - mean) * balance`
    balance: Array | None
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})


Weight = Array | Quantized


def layout() -> tuple[int, bool]:
    """Returns the width of a packed panel in this process, and whether 128 is added."""
    return native.int8_panel_layout() if native.is_in_use() else (1, False)


def quantize(matrix: np.ndarray, format: str, balance: np.ndarray | None = None) -> Quantized:
    """Rotates and quantizes a matrix (outputs, inputs) to "int8" or "int4".

    With `balance`, which is about the size of each input, a matmul is right only up to a number for
    each row of its input. That suits logits, and keeps large inputs from drowning them.
    """
    mean = None if balance is None else matrix.mean(0)
    rows = jnp.asarray(matrix if balance is None else (matrix - mean) * balance)
    values, scales = (_pack_natively if native.is_in_use() else _pack)(rows)
    row_mean, row_balance = jax.tree.map(jnp.asarray, (mean, balance))
    w = Quantized(values, scales, None, row_mean, row_balance, (rows.shape[0], rows.shape[1]))
    return to_int4(w) if format == "int4" else w


def _pack_natively(rows: Array) -> tuple[Array, Array]:
    packed = matmul.pack_int8(rows, "NK", rotated=True)
    width, is_offset = layout()
    values = np.asarray(packed["words"]).view(np.uint8 if is_offset else np.int8)
    return jnp.asarray(values.reshape(len(values) // width, -1, width, 4)), packed["scales"]


@jax.jit
def _pack(rows: Array) -> tuple[Array, Array]:
    rows = int8.rotate(jnp.pad(rows, [(0, -len(rows) % _PANEL), (0, 0)]))
    values, scales = zip(*map(int8.quantize, _blocks(rows)), strict=True)
    return jnp.concatenate(values, 1).reshape(len(rows), -1, 1, 4), jnp.concatenate(scales, 1).T


def _blocks(x: Array) -> list[Array]:
    return jnp.split(x, [*range(int8.BLOCK, x.shape[-1], int8.BLOCK)], -1)


@jax.jit
def to_int4(w: Quantized) -> Quantized:
    """Requantizes int8 to int4. Each group takes the step that leaves the least squared error."""
    panels, _, width, _ = w.values.shape
    groups = _signed(w.values).astype(jnp.float32).reshape(panels, -1, 8, 2, width, 4)

    def codes(step: Array) -> Array:
        return jnp.round(groups / step).clip(-8, 7)

    errors = jax.lax.map(
        lambda step: jnp.square(codes(step) * step - groups).sum((2, 3, 5)),
        jnp.arange(1.0, _MAX_STEP + 1, dtype=jnp.float32),
    )
    steps = errors.argmin(0).astype(jnp.uint8) + 1
    low, high = jnp.unstack((codes(steps[:, :, None, None, :, None]) + 8).astype(jnp.uint8), axis=3)
    values = (low | high << 4).reshape(panels, -1, width, 4)
    return dataclasses.replace(w, values=values, steps=steps)


@jax.jit
def to_int8(w: Quantized) -> Quantized:
    """Unpacks an int4 matrix to the int8 layout, with the same values."""
    assert w.steps is not None
    values = _unpacked(w.values.swapaxes(1, 2), w.steps.swapaxes(1, 2)).swapaxes(1, 2)
    values = values.astype(jnp.uint8) ^ 128 if layout()[1] else values
    return dataclasses.replace(w, values=values, steps=None)


def _signed(values: Array) -> Array:
    return values if values.dtype == jnp.int8 else (values ^ 128).astype(jnp.int8)


def _unpacked(values: Array, steps: Array | None) -> Array:
    """Returns signed int8 (..., inputs / 4, 4), from some rows' packed values and int4 steps."""
    if steps is None:
        return _signed(values)
    codes = jnp.stack([values & 15, values >> 4], -2).astype(jnp.int8) - 8
    stepped = codes.reshape(*steps.shape, -1) * steps.astype(jnp.int8)[..., None]
    return stepped.reshape(*steps.shape[:-1], -1, 4)


def look_up(w: Quantized, ids: Integer[Array, "*shape"]) -> Float[Array, "*shape inputs"]:
    """Returns the rows `ids` dequantized to float32, as an embedding lookup."""
    flat = jnp.ravel(ids)
    panel, lane = jnp.divmod(flat, w.values.shape[2])
    steps = None if w.steps is None else w.steps[panel, :, lane]
    integers = _unpacked(w.values[panel, :, lane], steps).reshape(len(flat), -1)
    scaled = [x * w.scales[n, flat][:, None] for n, x in enumerate(_blocks(integers))]
    rows = int8.rotate(jnp.concatenate(scaled, 1))[:, : w.shape[1]] / int8.ROTATION
    if w.balance is not None and w.mean is not None:
        rows = rows / w.balance[None] + w.mean[None]
    return rows.reshape(*jnp.shape(ids), -1)


def multiply(x: Array, w: Quantized, bias: Array | None, backend: str = "auto") -> Array:
    """Returns `x @ w.T + bias` in float32, by an int8 matmul. It has no gradient."""
    return _multiply(x, w, bias, choose("stored_product", backend))


@functools.partial(jax.jit, static_argnums=3)
def _multiply(x: Array, w: Quantized, bias: Array | None, choice: Choice) -> Array:
    rows = as_rows(x) if w.balance is None else as_rows(x) / w.balance[None]
    y = choice.forward(rows, w, bias)
    return y.reshape(*x.shape[:-1], -1)


def _on_xla(x: Array, w: Quantized, bias: Array | None) -> Array:
    steps = None if w.steps is None else w.steps.swapaxes(1, 2)
    integers = _unpacked(w.values.swapaxes(1, 2), steps).reshape(w.scales.shape[1], -1)
    total = jnp.zeros((1, w.shape[0]), jnp.float32) if bias is None else bias[None]
    rotated = int8.rotate(x.astype(jnp.float32))
    for block, b, b_scale in zip(_blocks(rotated), _blocks(integers), w.scales, strict=True):
        a, a_scale = int8.quantize(block)
        exact = jnp.einsum("MK,NK->MN", a, b, preferred_element_type=jnp.int32)
        total += (exact * (a_scale / int8.ROTATION * b_scale[None]))[:, : w.shape[0]]
    return total


def _on_native(x: Array, w: Quantized, bias: Array | None) -> Array:
    out = {"out": jax.ShapeDtypeStruct((len(x), w.shape[0]), jnp.float32)}
    rows, most_bytes = map(np.int64, int8_tiles(None))
    attributes = {"rows": rows, "bytes": most_bytes, "columns": np.int64(w.shape[0])}
    operands = x, w.steps, w.values, w.scales, bias
    return native.call("SunformerMultiplyStored", operands, out, None, **attributes)["out"]


XLA.register("stored_product", Kernels(_on_xla))
NATIVE.register("stored_product", Kernels(_on_native))
