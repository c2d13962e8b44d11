"""Samples each row's next token on the device: greedy, or by temperature, top-k and top-p.

Top-p is also called nucleus sampling.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sunformer.ops import dispatch, native
from sunformer.ops.dispatch import NATIVE, XLA, Kernels


def settings(temperature: float, top_k: int | None, top_p: float | None) -> np.ndarray:
    """Packs the sampling settings as float32 (3,), so that new values need no new program.

    0 turns each off.
    """
    given = np.array([temperature, min(top_k or 0, 2**24), top_p or 0], float)
    limits = np.finfo(np.float32)
    return np.where(given > 0, given.clip(limits.tiny, limits.max), 0).astype(np.float32)


def choose(
    logits: Float[Array, "rows V"],
    uniforms: Float[Array, " rows"],
    parameters: Float[Array, "3"],
    size: int,
    backend: str = "auto",
) -> Int[Array, " rows"]:
    """Samples one of the first `size` tokens a row, or -1 where their logits are not finite.

    A temperature of 0 is greedy. Top-p keeps the fewest that reach it, among those that top-k has
    kept. A uniform in [0, 1) is a point in the running sum of their weights: from the likeliest
    down, or in the tokens' own order if all are kept.
    """
    choice = dispatch.choose("sample", backend)
    return choice.run(lambda kernels, *xs: kernels.forward(*xs, size), logits, uniforms, parameters)


def _on_xla(logits: Array, uniforms: Array, parameters: Array, size: int) -> Array:
    temperature, top_k, top_p = parameters
    logits = logits[:, :size]
    peak = logits.max(1, keepdims=True)
    ranks = jnp.arange(size, dtype=jnp.int32)[None]

    def draw(order: Array) -> Array:
        weights = jnp.exp((jnp.take_along_axis(logits, order, 1) - peak) / temperature)
        sums = jnp.where((top_k == 0) | (ranks < top_k), weights, 0).cumsum(1)
        enough = jnp.where(top_p > 0, top_p, 1) * sums[:, -1:]
        mass = jnp.where(sums >= enough, sums, jnp.inf).min(1, keepdims=True)
        rank = ((sums > uniforms[:, None] * mass) | (sums >= mass)).argmax(1, keepdims=True)
        return jnp.take_along_axis(order, rank, 1)[:, 0]

    branches = (
        lambda: logits.argmax(1).astype(jnp.int32),
        lambda: draw(jnp.broadcast_to(ranks, logits.shape)),
        lambda: draw(jnp.argsort(-logits, 1).astype(jnp.int32)),
    )
    tokens = jax.lax.switch((temperature > 0) * (1 + (top_k + top_p > 0)), branches)
    return jnp.where(jnp.isfinite(peak[:, 0]) & ~jnp.isnan(logits).any(1), tokens, -1)


def _on_native(logits: Array, uniforms: Array, parameters: Array, size: int) -> Array:
    out = {"tokens": jax.ShapeDtypeStruct(uniforms.shape, jnp.int32)}
    operands = [logits, uniforms, parameters]
    return native.call("SunformerChoose", operands, out, size=np.int64(size))["tokens"]


XLA.register("sample", Kernels(_on_xla))
NATIVE.register("sample", Kernels(_on_native))
