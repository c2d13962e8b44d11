"""A model, data and a loss of one's own: the 90th percentile of a noisy curve."""

import sys

import jax.numpy as jnp
import numpy as np
from flax import nnx

import sunformer

rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
x = rng.uniform(-2, 2, (4096, 1))
data = {"x": x, "y": np.sin(2 * x) + rng.normal(0, 0.3, x.shape)}
model = nnx.Sequential(nnx.Linear(1, 64, rngs=rngs), nnx.tanh, nnx.Linear(64, 1, rngs=rngs))


def pinball(model, batch, context):
    """Sums over the rows that it is given. The trainer divides by the whole batch's weight."""
    error = batch["y"] - model(batch["x"])
    total = jnp.maximum(0.9 * error, -0.1 * error).sum()
    return sunformer.Loss(total, weight=len(error), metrics={"covered": (error < 0).sum()})


summary = sunformer.train(
    "tiny",
    sys.argv[1] if sys.argv[1:] else "runs/quantile",
    model=model,
    data=data,
    objective=pinball,
    overrides={"train.steps": 400, "train.batch_size": 64, "data.validation_fraction": 0.2},
)
print(summary["val_covered"], model(jnp.zeros((1, 1))))  # the model has the trained weights
assert 0.85 < summary["val_covered"] < 0.95
