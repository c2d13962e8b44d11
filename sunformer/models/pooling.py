"""Pools hidden states into a vector for each text."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from sunformer.batch import Packing
from sunformer.parallel import axes
from sunformer.parallel.axes import SEQUENCE
from sunformer.parallel.sequence import local_columns


def mean_of_examples(x: Array, tokens: Array, packing: Packing) -> Float[Array, "B P D"]:
    """Averages hidden states over the example that has each of `packing.gather_positions`.

    `x` holds this device's columns, and the means are over whole rows.
    """
    segments = jnp.ones_like(tokens) if packing.segments is None else jnp.asarray(packing.segments)
    wanted = jnp.take_along_axis(segments, jnp.asarray(packing.gather_positions), axis=1)
    is_member = wanted[:, :, None] == local_columns(segments)[:, None, :]
    sums = jnp.einsum("bpt,btd->bpd", is_member.astype(x.dtype), x, precision="highest")
    sums, counts = axes.psum((sums, is_member.sum(2, keepdims=True)), (SEQUENCE,))
    return sums / counts


def normalized(x: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
    """Scales each vector to unit length. Zeros stay zeros, with a finite gradient."""
    return x / jnp.sqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-24))
