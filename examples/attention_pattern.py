"""A new attention pattern: a short window with attention sinks, and a learned bias by distance."""

import sys

import jax.numpy as jnp
from flax import nnx

import sunformer


class Streaming(sunformer.Block):
    supports_kv_cache = True  # it mixes positions only through attention

    def __init__(self, a, *, rngs):
        super().__init__(a, rngs=rngs)
        self.by_distance = nnx.Param(jnp.zeros((a.heads, 16)))

    def mask_mod(self, b, h, i, j):
        return (j < 2) | (i - j < 16)  # and the model is causal, as before

    def score_mod(self, score, b, h, i, j):
        return score + self.by_distance[h, jnp.clip(i - j, 0, 15)]


def bias_size(step, metrics, weights):
    return {"bias_size": abs(weights["blocks/0/by_distance"]).max()}


workdir = sys.argv[1] if sys.argv[1:] else "runs/streaming"
summary = sunformer.train("tiny", workdir, block=Streaming, hooks=[bias_size])
assert summary["val_loss"] < 4  # a uniform guess has 5.5
model = sunformer.load_model(workdir)
print(summary["val_loss"], sunformer.generate(model, "def ", max_new_tokens=24, temperature=0.8))
