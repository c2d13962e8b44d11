"""A block with normalised queries and keys, and a squared ReLU in its feed-forward layer."""

import sys

import jax
from flax import nnx

import sunformer


class NormedAttention(sunformer.SelfAttention):
    def project(self, *arguments):
        q, k, v = super().project(*arguments)
        return jax.nn.standardize(q), jax.nn.standardize(k), v


class Changed(sunformer.Block):
    def __init__(self, a, *, rngs):
        super().__init__(a, rngs=rngs)
        self.attention = NormedAttention(a, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(a.width, a.feed_forward, rngs=rngs),
            lambda x: jax.nn.relu(x) ** 2,
            nnx.Linear(a.feed_forward, a.width, kernel_init=nnx.initializers.zeros, rngs=rngs),
        )


workdir = sys.argv[1] if sys.argv[1:] else "runs/changed"
summary = sunformer.train("tiny", workdir, block=Changed, overrides={"precision.policy": "float16"})
assert summary["val_loss"] < 4  # a uniform guess has 5.5
print(summary["val_loss"], sunformer.generate(sunformer.load_model(workdir), "def "))
