"""MXFP4 in the MLPs, with stochastic rounding in the backward pass. The rest is int8."""

import sys

import jax
import jax.numpy as jnp

import sunformer


def mxfp4(x, key=None):
    """Rounds to E2M1 (0, 0.5, 1, 1.5, 2, 3, 4, 6), with a power of two for each 32 values."""
    blocks = jnp.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    amax = abs(blocks).max(2, keepdims=True).clip(2.0**-100)
    scale = jnp.ldexp(1.0, jnp.frexp(amax / 6)[1])  # rounded up, as clipping would add a bias
    size = abs(blocks) / scale
    gap = jnp.where(size < 2, 0.5, jnp.where(size < 4, 1, 2))
    offset = 0.5 if key is None else jax.random.uniform(key, size.shape)
    rounded = jnp.sign(blocks) * jnp.floor(size / gap + offset) * gap * scale
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]


sunformer.register_format("mxfp4", lambda x: mxfp4(x))
sunformer.register_format("mxfp4_stochastic", mxfp4)
backward = dict.fromkeys(("input_gradient", "weight_gradient"), "mxfp4_stochastic")
policy = sunformer.Policy("int8", {"blocks/*/mlp": {"forward": "mxfp4", **backward}})

workdir = sys.argv[1] if sys.argv[1:] else "runs/mxfp4"
summary = sunformer.train("tiny", workdir, policy=policy)
assert summary["val_loss"] < 4  # a uniform guess has 5.5
print(summary["val_loss"])
