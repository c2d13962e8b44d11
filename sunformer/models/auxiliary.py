"""Auxiliary losses and metrics that layers report, such as an MoE's load-balancing loss."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class Auxiliary(NamedTuple):
    """A loss to add to the objective's, and metrics to log.

    A block gives sums over the tokens in `context.real`. The model divides them by the number of
    such tokens in the step, so its values are means once summed over devices and micro-batches.
    """

    loss: Float[Array, ""]
    metrics: dict[str, Array]


def per_token(layers: Sequence[Auxiliary], tokens: Array) -> list[Auxiliary]:
    """Divides each layer's summed loss and metrics by the number of tokens."""
    return jax.tree.map(lambda x: x / jnp.maximum(tokens, 1), list(layers))


def reduce_over_layers(layers: Sequence[Auxiliary]) -> Auxiliary:
    """Averages each scalar over the layers that give it, and stacks the other metrics by layer."""

    def combine(values: list[Array]) -> Array:
        return jnp.stack(values) if jnp.ndim(values[0]) else jnp.stack(values).mean()

    names = dict.fromkeys(name for layer in layers for name in layer.metrics)
    metrics = {
        name: combine([x.metrics[name] for x in layers if name in x.metrics]) for name in names
    }
    return Auxiliary(combine([x.loss for x in layers] or [jnp.zeros(())]), metrics)
