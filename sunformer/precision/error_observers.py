"""Measures the quantization error of a linear layer's three matmuls, on a sample of rows."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.ops.linear import linear
from sunformer.ops.matmul import Products
from sunformer.ops.sharding import as_rows, vary_like
from sunformer.precision.observers import RangeObserver

_SAMPLE = 64  # rows of a matmul's result


class Shape(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    transposed: bool


class LayerErrors(NamedTuple):
    shape: Shape
    errors: dict[str, dict[str, float]]  # by matmul and format


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ErrorObserver(RangeObserver):
    """An observer whose cotangent has the errors that some formats would leave in a layer.

    It changes no result. An error is the root mean square, over rows, of a row's relative error.
    So every token counts alike, and one with outlier activations hides nothing. A short row can be
    near 0 by chance, so a row counts as at least half as large as the median one.
    """

    # `counts` is (3 matmuls, 1 + formats): the rows that were not 0, and each format's sum.
    sizes: jax.Array  # the layer's uses, and the sum of their `Shape`s
    formats: tuple[tuple[str, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, *formats: tuple[str, ...]) -> "ErrorObserver":
        """Returns a blank observer, given equally many formats for each of the three matmuls."""
        counts = jnp.zeros((len(formats), 1 + len(formats[0])), jnp.float32)
        return cls(counts, jnp.zeros(1 + len(Shape._fields), jnp.float32), formats)

    def forward_only(self) -> "ErrorObserver":
        exact = ("float32",) * len(self.formats[0])
        return dataclasses.replace(self, formats=(self.formats[0], exact, exact))

    def watch(self, source: jax.Array, output: jax.Array) -> jax.Array:
        return output

    def watch_matmuls(
        self, x: jax.Array, kernel: jax.Array, y: jax.Array, transposed: bool, logits: bool
    ) -> jax.Array:
        return _watch(self.formats, transposed, logits, vary_like(self, y), x, kernel, y)


def readings(cotangents: Mapping[str, ErrorObserver]) -> dict[str, LayerErrors]:
    """Decodes the observers' cotangents into errors, for the layers that ran a matmul."""

    def reading(observer: ErrorObserver) -> LayerErrors:
        uses, *sizes = np.asarray(observer.sizes, float)
        counts = np.asarray(observer.counts, float)
        rows, inputs, outputs, transposed = (round(size / uses) for size in sizes)
        errors = np.sqrt(counts[:, 1:] / np.maximum(counts[:, :1], 1)).tolist()
        by_format = (dict(zip(*x, strict=True)) for x in zip(observer.formats, errors, strict=True))
        by_matmul = dict(zip(Products._fields, by_format, strict=True))
        return LayerErrors(Shape(rows, inputs, outputs, bool(transposed)), by_matmul)

    return {k: reading(x) for k, x in jax.device_get(cotangents).items() if x.sizes[0]}


def _sample(x: jax.Array) -> jax.Array:
    return x[:: len(x) // _SAMPLE | 1]  # an odd stride visits all positions


def _errors(
    a: jax.Array, b: jax.Array, formats: tuple[str, ...], transposed: bool, centred: bool = False
) -> jax.Array:
    """Returns the count of nonzero rows of a @ b, then each format's summed squared error."""

    def matmul(format: str) -> jax.Array:
        return linear(sample, b, transposed=transposed, products=(format, None, None))

    def row_norms(rows: jax.Array) -> jax.Array:
        rows = rows - rows.mean(1, keepdims=True) if centred else rows
        peaks = jnp.maximum(abs(rows).max(1), 1e-30)  # or squares may leave float32's range
        return peaks * jnp.linalg.norm(rows / peaks[:, None], axis=1)

    sample = _sample(a).astype(jnp.float32)
    with jax.default_matmul_precision("highest"):
        exact = matmul("float32")
        signal = row_norms(exact)
        noises = [row_norms(matmul(format) - exact) for format in formats]
    counted = signal != 0
    signal = jnp.maximum(signal, jnp.nanmedian(jnp.where(counted, signal, jnp.nan)) / 2)
    return jnp.stack([jnp.where(counted, (x / signal) ** 2, 0).sum() for x in (signal, *noises)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _watch(
    formats: object, transposed: bool, logits: bool, observer: ErrorObserver, *arrays: jax.Array
) -> jax.Array:
    return arrays[2]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # so that like layers share one trace
def _measure(
    formats: tuple[tuple[str, ...], ...],
    transposed: bool,
    logits: bool,
    saved: tuple[jax.Array, jax.Array],
    dy: jax.Array,
) -> tuple[ErrorObserver, None, None, jax.Array]:
    x, kernel, rows = as_rows(saved[0]), saved[1], as_rows(dy)
    left, right = (rows, x) if transposed else (x, rows)
    counts = [
        # A softmax ignores what a row's logits share, and in GPT-2 that is most of their size.
        _errors(x, kernel, formats[0], transposed, centred=logits and rows.shape[1] > 1),
        _errors(rows, kernel, formats[1], not transposed),
        _errors(left.T, right, formats[2], False),
    ]
    sizes = jnp.array([1, *x.shape, rows.shape[1], transposed], jnp.float32)
    return ErrorObserver(jnp.stack(counts), vary_like(sizes, dy), formats), None, None, dy


_watch.defvjp(lambda *arguments: (arguments[-1], arguments[-3:-1]), _measure)
