"""What the three have in common: a small encoder, and how it is trained."""

from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import sunformer

Arrays = Mapping[str, np.ndarray]
Batch = dict[str, jax.Array]


class Layer(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.mlp_norm = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attention = sunformer.MultiHeadAttention(width, heads, rngs=rngs)
        self.hidden = nnx.Linear(width, 2 * width, rngs=rngs)
        self.out = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, bias: jax.Array | None) -> jax.Array:
        x += self.attention(self.attention_norm(x), bias=bias)
        return x + self.out(sunformer.activate(self.hidden(self.mlp_norm(x))))


class Encoder(nnx.Module):
    """From (B, T, inputs) to (B, outputs), by the mean of its T places."""

    def __init__(
        self, inputs: int, width: int, layers: int, outputs: int, rngs: nnx.Rngs, places: int = 1
    ) -> None:
        """With `places` at 1, it does not know their order."""
        self.first = nnx.Linear(inputs, width, rngs=rngs)
        self.positions = nnx.Param(0.3 * rngs.normal((1, places, width)))
        self.layers = nnx.List([Layer(width, width // 16, rngs) for _ in range(layers)])
        self.head = nnx.Linear(width, outputs, rngs=rngs)

    def __call__(self, x: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        x = self.first(x) + self.positions[...]
        for layer in self.layers:
            x = layer(x, bias)
        return self.head(x.mean(1))


def fit(
    model: nnx.Module,
    objective: Callable[..., sunformer.Loss],
    data: Arrays,
    workdir: Path,
    *,
    steps: float,
    batch: int,
    devices: int = 1,
) -> None:
    settings = {"train.steps": round(steps), "train.batch_size": batch, "mesh.data": devices}
    settings |= {"train.log_every": 100, "train.eval_every": 0}
    rates = {"optimizer.learning_rate": 3e-3, "optimizer.final_fraction": 0.003}
    rest = {"optimizer.weight_decay": 0.01, "data.validation_fraction": 0.02}
    overrides = settings | rates | rest | {"precision.policy": "float32"}
    sunformer.train(
        sunformer.Config(),
        workdir,
        overrides=overrides,
        model=model,
        data=data,
        objective=objective,
    )
