"""Measures the quantization error of a linear layer's three matmuls, on a sample of each result.

The device only multiplies the samples in each format. The statistics are taken on the host, since
they would take longer to compile than the model.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.ops import float8, int8
from sunformer.ops.linear import linear
from sunformer.ops.matmul import Products
from sunformer.ops.sharding import as_rows, vary_like
from sunformer.precision.observers import RangeObserver

MEASURED = (*int8.FORMATS, "bfloat16")  # each against float32
SAMPLE = 64  # rows and columns of a matmul's result


class Shape(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    transposed: bool


class _How(NamedTuple):
    matmuls: int
    formats: tuple[str, ...]
    transposed: bool
    logits: bool


class LayerErrors(NamedTuple):
    shape: Shape
    errors: dict[str, dict[str, float]]  # by matmul and format


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ErrorObserver(RangeObserver):
    """An observer whose cotangent has samples of a layer's matmuls, for `readings`.

    It changes no result. The samples of a layer's uses and devices add up, errors and all.
    """

    # `counts` is (3 matmuls, 1 + formats, SAMPLE, SAMPLE): float32's result, then each format's.
    sizes: jax.Array  # the layer's uses, and the sum of their `Shape`s
    matmuls: int = dataclasses.field(default=3, metadata={"static": True})  # the first so many
    formats: tuple[str, ...] = dataclasses.field(default=MEASURED, metadata={"static": True})

    @classmethod
    def blank(cls, formats: tuple[str, ...] = MEASURED) -> "ErrorObserver":
        """Returns an observer of those formats."""
        samples = jnp.zeros((len(Products._fields), 1 + len(formats), SAMPLE, SAMPLE), jnp.float32)
        return cls(samples, jnp.zeros(1 + len(Shape._fields), jnp.float32), formats=formats)

    def forward_only(self) -> "ErrorObserver":
        return dataclasses.replace(self, matmuls=1)

    def without_weight_gradient(self) -> "ErrorObserver":
        return dataclasses.replace(self, matmuls=2)

    def watch(self, source: jax.Array, output: jax.Array) -> jax.Array:
        return output

    def watch_matmuls(
        self, x: jax.Array, kernel: jax.Array, y: jax.Array, transposed: bool, logits: bool
    ) -> jax.Array:
        how = _How(self.matmuls, self.formats, transposed, logits)
        return _watch(how, vary_like(self, y), x, kernel, y)


def readings(batches: Sequence[Mapping[str, ErrorObserver]]) -> dict[str, LayerErrors]:
    """Returns the errors of the layers that ran a matmul, from each batch's cotangents."""
    on_host = jax.device_get(batches)

    def reading(layer: str) -> LayerErrors:
        uses, *sizes = np.asarray(on_host[0][layer].sizes, float)
        rows, inputs, outputs, transposed = (round(size / uses) for size in sizes)
        samples = np.concatenate([batch[layer].counts for batch in on_host], axis=2, dtype=float)
        each = (_relative_errors(x, on_host[0][layer].formats) for x in samples)
        errors = dict(zip(Products._fields, each, strict=True))
        return LayerErrors(Shape(rows, inputs, outputs, bool(transposed)), errors)

    return {layer: reading(layer) for layer, x in on_host[0].items() if x.sizes[0]}


def _relative_errors(samples: np.ndarray, formats: Sequence[str]) -> dict[str, float]:
    """Returns each format's error, from float32's samples and then each format's."""
    if not np.isfinite(samples).all():
        return dict.fromkeys(formats, np.nan)
    exact, *rounded = samples
    return {format: row_error(exact, x) for format, x in zip(formats, rounded, strict=True)}


def row_error(exact: np.ndarray, rounded: np.ndarray) -> float:
    """Returns the root mean square of each row's relative error, over the rows that are not 0.

    So every token counts alike, and one with outlier activations hides nothing. A short row can be
    near 0 by chance, so a row counts as at least half as large as the median one.
    """
    rows = exact.any(1)
    if not rows.any():
        return 0.0
    signal = np.linalg.norm(exact[rows], axis=1)
    noise = np.linalg.norm((rounded - exact)[rows], axis=1)
    relative = noise / np.maximum(signal, np.median(signal) / 2)
    return float(np.sqrt((relative**2).mean()))


def evenly_spaced(count: int) -> np.ndarray:
    """Returns the indices of a sample, from the first to the last."""
    return np.linspace(0, count - 1, min(count, SAMPLE)).round().astype(int)


def _sampled_matmul(
    a: jax.Array,
    b: jax.Array,
    formats: Sequence[str],
    centred: bool = False,
    gradient: int | None = None,
) -> jax.Array:
    """Multiplies some rows of a (M, K) by some of b (N, K), in float32 and then in each format.

    `gradient` says which of the two is a gradient, if either is.
    """
    whole = a, b
    a, b = (x[evenly_spaced(len(x))].astype(jnp.float32) for x in whole)

    def multiply(format: str) -> jax.Array:
        if format != "float8":
            return linear(a, b, transposed=True, products=(format, None, None))
        # Its scale comes from all the rows.
        rounded = (float8.quantize(x, 1, gradient == side) for side, x in enumerate(whole))
        left, right = (x.astype(jnp.float32)[evenly_spaced(len(x))] * scale for x, scale in rounded)
        return left @ right.T

    with jax.default_matmul_precision("highest"):
        results = jnp.stack([multiply(x) for x in ("float32", *formats)])
    if centred:
        results -= results.mean(2, keepdims=True)
    return jnp.pad(results, [(0, 0), (0, SAMPLE - len(a)), (0, SAMPLE - len(b))])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _watch(how: _How, observer: ErrorObserver, *arrays: jax.Array) -> jax.Array:
    return arrays[2]


@functools.partial(jax.jit, static_argnums=0)  # so that like layers share one trace
def _measure(
    how: _How, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[ErrorObserver, None, None, jax.Array]:
    matmuls, formats, transposed, logits = how
    x, rows = as_rows(saved[0]), as_rows(dy)
    kernel = saved[1].T if transposed else saved[1]
    left, right = (rows, x) if transposed else (x, rows)
    # A softmax ignores what a row's logits share, and in GPT-2 that is most of their size.
    forward = _sampled_matmul(x, kernel.T, formats, centred=logits and rows.shape[1] > 1)
    operands = [(rows, kernel, 0), (left.T, right.T, 0 if transposed else 1)][: matmuls - 1]
    backward = [_sampled_matmul(a, b, formats, gradient=side) for a, b, side in operands]
    samples = jnp.pad(jnp.stack([forward, *backward]), [(0, 3 - matmuls), (0, 0), (0, 0), (0, 0)])
    sizes = jnp.array([1, *x.shape, rows.shape[1], transposed], jnp.float32)
    return ErrorObserver(samples, vary_like(sizes, dy), matmuls, formats), None, None, dy


_watch.defvjp(lambda *arguments: (arguments[-1], arguments[-3:-1]), _measure)
