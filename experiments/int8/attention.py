"""The error that int8 would leave in each of attention's matmuls, simulated on a real model.

Each operand has a scale for a row of a tile of 64, with and without the Hadamard rotation, and the
better of the two counts. The keys' mean is taken off first, as in SageBwd (arXiv 2603.02170).
"""

import functools

import jax
import numpy as np
import scipy.special

import sunformer
from experiments.findings import Finding, table
from experiments.int8.rounding import Rounding, gradient_on_wikitext, rounded
from sunformer.config.fields import KernelConfig
from sunformer.precision.budget import BUDGET
from sunformer.precision.error_observers import row_error

MATMULS = ("scores", "output", "d_weights", "dq", "dk", "dv")
ROUNDINGS = Rounding(block=64), Rounding(block=64, rotation=64)
Layer = tuple[np.ndarray, ...]  # q times the softmax's scale, k, v and the output's gradient


def _layers(name: str, length: int) -> list[Layer]:
    """Returns what each layer's causal attention gets in a forward and backward pass."""
    layers: list[Layer] = []

    def attention(
        q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool, scale: float, segment_ids: object
    ) -> jax.Array:
        def backward(inputs: Layer, d_out: jax.Array) -> tuple[None, jax.Array]:
            jax.debug.callback(lambda *x: layers.append(tuple(map(np.asarray, x))), *inputs, d_out)
            return None, d_out

        record = jax.custom_vjp(lambda _, out: out)
        record.defvjp(lambda inputs, out: (out, inputs), backward)
        shared = (x.repeat(q.shape[2] // k.shape[2], axis=2) for x in (k, v))
        out = sunformer.attention(q, k, v, causal=causal, scale=scale)
        return record((q * scale, *shared), out)

    sunformer.Backend("recording").register("attention", attention)
    gradient_on_wikitext(name, length, KernelConfig(attention_backend="recording"))()
    jax.effects_barrier()
    return layers


def _head(inputs: Layer, narrow: str | None, how: Rounding | None) -> list[np.ndarray]:
    """Returns one head's output, dq, dk and dv, with the matmul named `narrow` in int8."""

    def matmul(name: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return rounded(a, how) @ rounded(b.T, how).T if how and name == narrow else a @ b

    q, k, v, d_out = inputs
    k = k - k.mean(0)
    scores = np.where(np.tri(len(q), dtype=bool), matmul("scores", q, k.T), -np.inf)
    weights = scipy.special.softmax(scores, axis=1)
    out = matmul("output", weights, v)
    d_scores = weights * (matmul("d_weights", d_out, v.T) - (d_out * out).sum(1, keepdims=True))
    dq, dk = matmul("dq", d_scores, k), matmul("dk", d_scores.T, q)
    return [out, dq, dk, matmul("dv", weights.T, d_out)]


def _errors(layer: Layer) -> dict[str, float]:
    """Returns, for each matmul in int8, the largest error among the layer's four results."""
    heads = list(zip(*(x[0].swapaxes(0, 1) for x in layer), strict=True))  # of the first row

    @functools.cache
    def results(narrow: str | None = None, how: Rounding | None = None) -> np.ndarray:
        return np.concatenate([_head(x, narrow, how) for x in heads], axis=-1)

    def error(narrow: str, how: Rounding) -> float:
        return max(map(row_error, results(), results(narrow, how)))

    return {name: min(error(name, how) for how in ROUNDINGS) for name in MATMULS}


def compare(models: list[str], length: int) -> Finding:
    results = {name: [_errors(layer) for layer in _layers(name, length)] for name in models}

    def cell(errors: list[float]) -> str:
        return f"{np.median(errors):.1%}, {sum(x <= BUDGET for x in errors)} of {len(errors)}"

    rows = [
        {"model": name} | {matmul: cell([x[matmul] for x in layers]) for matmul in MATMULS}
        for name, layers in results.items()
    ]
    text = f"The median layer's error, and how many layers are within {BUDGET:.0%}."
    return table("Each of attention's matmuls in int8", rows, results, text)
