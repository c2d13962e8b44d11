"""Samples each row's next token on the device: greedy, or by temperature, top-k, top-p and min-p.

Top-p is also called nucleus sampling. A repetition penalty comes before all of them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sunformer.ops import dispatch, native
from sunformer.ops.dispatch import NATIVE, XLA, Kernels

_LARGEST_DRAW = np.nextafter(np.float32(1), np.float32(0))


def settings(temperature: float, top_k: int | None, top_p: float | None) -> np.ndarray:
    """Packs the sampling settings as float32 (3,), so that new values need no new program.

    0 turns each off.
    """
    given = np.array([temperature, min(top_k or 0, 2**24), top_p or 0], float)
    limits = np.finfo(np.float32)
    return np.where(given > 0, given.clip(limits.tiny, limits.max), 0).astype(np.float32)


def penalize_repeats(
    logits: Float[Array, "rows V"], is_seen: Bool[Array, "rows V"], penalty: Float[Array, ""]
) -> Float[Array, "rows V"]:
    """Divides the seen tokens' positive logits by the penalty, and multiplies the negative ones."""
    return jnp.where(is_seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def choose(
    logits: Float[Array, "rows V"],
    uniforms: Float[Array, " rows"],
    parameters: Float[Array, "3"],
    size: int,
    backend: str = "auto",
    min_p: Float[Array, ""] | None = None,
) -> Int[Array, " rows"]:
    """Samples one of the first `size` tokens a row, or -1 where their logits are not finite.

    A temperature of 0 is greedy. Top-p keeps the fewest that reach it, among those that top-k has
    kept. A uniform in [0, 1) is a point in the running sum of their weights: from the likeliest
    down, or in the tokens' own order if all are kept.

    Of what is left, min-p keeps the tokens that are at least that fraction as likely as the best.
    """
    if min_p is not None:
        temperature, top_k, top_p = parameters
        floor = logits[:, :size].max(1, keepdims=True) + temperature * jnp.log(min_p)
        # The largest draw finds the least likely token that top-k and top-p keep.
        last = choose(logits, jnp.full_like(uniforms, _LARGEST_DRAW), parameters, size, backend)
        cutoff = jnp.take_along_axis(logits, last[:, None], 1)
        floor = jnp.where(top_k + top_p > 0, jnp.maximum(floor, cutoff), floor)
        logits = jnp.where(logits < floor, -jnp.inf, logits)
        parameters = jnp.array([temperature, 0, 0])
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
