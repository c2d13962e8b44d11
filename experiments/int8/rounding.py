"""Ways to round to int8, simulated in float32, by the error that each leaves in a real gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
import scipy.linalg
from flax import nnx

import sunformer
from experiments.findings import Finding, table
from sunformer.checkpoints.opening import open_model
from sunformer.config.fields import KernelConfig
from sunformer.data.batches import Windows
from sunformer.data.corpora import corpus_files
from sunformer.inference.model import Model
from sunformer.training.losses import summed_loss
from sunformer.trees import Params


class Rounding(NamedTuple):
    block: int = 1024  # values that share a scale
    rotation: int = 1  # the order of a Hadamard matrix
    stochastic: bool = False


ROUNDINGS = {
    "blocks of 1,024 (`int8`)": Rounding(),
    "blocks of 128": Rounding(128),
    "blocks of 32": Rounding(32),
    "1,024, stochastic": Rounding(stochastic=True),
    "1,024, rotated by 16": Rounding(rotation=16),
    "1,024, rotated by 64 (`int8_hadamard`)": Rounding(rotation=64),
    "128, rotated by 64": Rounding(128, 64),
}
_rng = np.random.default_rng(0)


def rounded(x: np.ndarray, how: Rounding) -> np.ndarray:
    """Rounds along the last axis, and leaves the result rotated."""
    x = np.pad(x, [(0, 0), (0, -x.shape[1] % how.rotation)])
    matrix = scipy.linalg.hadamard(how.rotation, np.float32) / how.rotation**0.5
    x = (x.reshape(-1, how.rotation) @ matrix).reshape(x.shape) if how.rotation > 1 else x
    for block in np.split(x, range(how.block, x.shape[1], how.block), axis=1):
        step = np.maximum(abs(block).max(1, keepdims=True) / 127, 1e-30)
        offset = _rng.random(block.shape, np.float32) if how.stochastic else 0.5
        block[:] = np.floor(block / step + offset) * step
    return x


def gradient_on_wikitext(name: str, length: int, kernels: KernelConfig) -> Callable[[], Params]:
    """Returns a function that computes a model's gradient on two rows of WikiText-2."""
    model = Model(open_model(name), sunformer.Policy(), kernels)
    text = corpus_files("wikitext2-valid")[0].read_text("utf-8")[:20_000]
    batch = Windows(np.asarray(model.tokenizer.encode(text)), 2, length).get_batch(0, 0)

    @jax.jit
    @jax.grad
    def gradient(params: Params) -> jax.Array:
        return summed_loss(nnx.merge(nnx.graphdef(model.abstract), params), batch)

    return lambda: jax.block_until_ready(gradient(model.params))


def _gradients(name: str, length: int, roundings: list[Rounding]) -> list[float]:
    """The blocks' products round on the host, so one compiled program serves every way."""
    current: list[Rounding | None] = [None]

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        def on_host(*both: jax.Array) -> np.ndarray:
            how = current[0]
            left, right = (rounded(np.asarray(x), how) if how else np.asarray(x) for x in both)
            return left @ right.T

        return jax.pure_callback(on_host, jax.ShapeDtypeStruct((len(a), len(b)), "f"), a, b)

    layer = jax.custom_vjp(lambda x, kernel: product(x, kernel.T))
    layer.defvjp(
        lambda x, kernel: (layer(x, kernel), (x, kernel)),
        lambda saved, dy: (product(dy, saved[1]), product(saved[0].T, dy.T)),
    )

    def linear(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        y = layer(x.reshape(-1, len(kernel)), kernel).reshape(*x.shape[:-1], -1)
        return y if bias is None else y + bias

    sunformer.Backend("simulated").register("linear", linear)
    gradient = gradient_on_wikitext(name, length, KernelConfig(product_backend="simulated"))
    exact, errors = gradient(), []
    for current[0] in roundings:
        gap = optax.tree.sub(gradient(), exact)
        errors.append(float(optax.tree.norm(gap) / optax.tree.norm(exact)))
    return errors


def compare(models: list[str], length: int) -> Finding:
    errors = {x: _gradients(x, length, list(ROUNDINGS.values())) for x in models}
    rows = [
        {"rounding": name} | {model: f"{x[row]:.1%}" for model, x in errors.items()}
        for row, name in enumerate(ROUNDINGS)
    ]
    return table("Error of one batch's gradient, with the head in float32", rows, errors)
