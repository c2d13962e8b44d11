"""The standard method, `fusion="none"`: every score in memory, differentiated by JAX."""

import functools

import jax
import jax.numpy as jnp

from sunformer.ops.attention.problem import Operands, Options
from sunformer.ops.attention.scores import Span, dropout_factors, exp_below, scores


def attend(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    """Returns the output (B, T, H, E) and the float32 log-sum-exp (B, H, T)."""
    q, k, v = (x.astype(jnp.float32) for x in operands[:3])
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    everything = (operands, options, Span(0, q.shape[1]), Span(0, k.shape[1]))
    einsum = functools.partial(jnp.einsum, precision=options.precision)

    x, _ = scores(einsum("BTHE,BSHE->BHTS", q, k), *everything)
    peak = jax.lax.stop_gradient(x.max(-1, keepdims=True, initial=-jnp.inf))
    weights = exp_below(x, peak)
    total = weights.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    out = einsum("BHTS,BSHE->BTHE", weights / total * dropout_factors(*everything), v)
    return out.astype(operands.q.dtype), (peak + jnp.log(total))[..., 0]
