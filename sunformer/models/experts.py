"""A mixture of feed-forward experts. Tokens reach them by gathers, so the cost is linear."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from sunformer.models.architecture import Architecture
from sunformer.models.auxiliary import Auxiliary
from sunformer.models.layers import FeedForward, Layer, Linear, feed_forward, normal
from sunformer.parallel import axes
from sunformer.parallel.axes import EXPERT, TENSOR, TOKENS
from sunformer.precision.formats import Format
from sunformer.precision.probes import Probes

_Layers = tuple[Linear, Linear | None, Linear]  # one expert's hidden, gate and out


class Router(Layer):
    """It computes in float32, whatever the policy."""

    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.kernel = normal(rngs, (a.width, a.experts))

    def __call__(self, x: Array, scales: Probes) -> Array:
        kernel = axes.shared(self.kernel[...].astype(jnp.float32))
        logits = jnp.dot(x, kernel, precision="highest")
        return Format().output(logits, self.probe(scales), source=x)


@jax.custom_vjp
def _moved(rows: Array, sources: Array, destinations: Array) -> Array:
    """`rows[sources]`, or 0 past the end. No row goes twice, so the gradient is a gather too."""
    return jnp.take(rows, sources, axis=0, mode="fill", fill_value=0)


_moved.defvjp(
    lambda rows, *ways: (_moved(rows, *ways), ways),
    lambda ways, g: (_moved(g, *ways[::-1]), None, None),
)


def capacity(a: Architecture, tokens: int) -> int:
    """The places that an expert has for one device's micro-batch."""
    return min(math.ceil(a.capacity_factor * a.experts_per_token * tokens / a.experts), tokens)


class Experts(FeedForward):
    """Each of its layers has a leading axis of experts."""

    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        super().__init__(a, rngs=rngs)
        self.architecture, self.router_logits = a, Router(a, rngs=rngs)  # policies keep logits wide

    def __call__(  # type: ignore[override]
        self, x: Array, real: Array | None = None, scales: Probes = None
    ) -> tuple[Array, Auxiliary | None]:
        """The output, and the router's loss. `real` is false for padding; without it, none drop."""
        a, rows = self.architecture, x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        logits = self.router_logits(rows, scales)
        probabilities = jax.nn.softmax(logits)
        gates, choices = jax.lax.top_k(probabilities, a.experts_per_token)
        if real is None:
            weights = (jax.nn.one_hot(choices, a.experts) * gates[..., None]).sum(1)
            return self._every_expert(rows, weights, scales).reshape(x.shape), None

        real, each, places = real.ravel(), a.experts_per_token, capacity(a, len(rows))
        gates, choices = gates.T.ravel(), choices.T.ravel()  # first choices come first
        wants = jax.nn.one_hot(choices, a.experts, dtype=int) * jnp.tile(real, each)[:, None]
        rank, load = (wants.cumsum(0) * wants).sum(1) - 1, wants.sum(0)
        earned = jnp.ceil(a.capacity_factor * load.sum() / a.experts)  # padding buys no places
        limit, nowhere = jnp.minimum(earned, places), a.experts * places
        slots = jnp.where((rank >= 0) & (rank < limit), choices * places + rank, nowhere)
        holders = jnp.full(nowhere, len(slots)).at[slots].set(jnp.arange(len(slots)), mode="drop")

        inputs = _moved(jnp.tile(rows, (each, 1)), holders, slots).reshape(a.experts, places, -1)
        outputs = _moved(self._each_on_its_own(inputs, scales).reshape(nowhere, -1), slots, holders)
        y = (outputs * gates[:, None]).reshape(each, *x.shape).sum(0)

        shares = axes.total(load, TOKENS) / jnp.maximum(axes.total(load.sum(), TOKENS), 1)
        losses = a.balance_weight * a.experts * (probabilities * shares[None]).sum(1)
        losses += a.z_weight * jax.nn.logsumexp(logits, axis=1) ** 2
        loss = axes.joined(jnp.where(real, losses, 0).sum() / axes.size(TENSOR))
        metrics = {
            "router_loss": loss,
            "load": load / each,
            "dropped": (rank >= limit).sum() / each,
        }
        return y, Auxiliary(loss, metrics)

    def _one(self, layers: _Layers, rows: Array, scales: Probes) -> Array:
        hidden, gate, out = layers
        y = feed_forward(hidden, gate, out, rows[None], self.activation, scales)
        return y[0].astype(jnp.float32)

    def _stacked(self, scales: Probes) -> tuple[_Layers, Probes]:
        """The layers, and apart from them their probes, which have no axis of experts."""
        layers = nnx.clone((self.hidden, self.gate, self.out))
        held = {k: x for layer in layers if layer for k, x in (layer.probes or {}).items()}
        for layer in filter(None, layers):
            layer.probes = nnx.data(None)
        return layers, scales or held or None

    def _each_on_its_own(self, inputs: Array, scales: Probes) -> Array:
        """(experts, places, D) to the same, through the devices that hold those experts."""
        if spread := axes.size(EXPERT) > 1:
            inputs = jax.lax.all_to_all(inputs, EXPERT, 0, 1, tiled=True)
        layers, scales = self._stacked(scales)
        outputs = jax.lax.map(lambda x: self._one(x[0], x[1], scales), (layers, inputs))
        return jax.lax.all_to_all(outputs, EXPERT, 1, 0, tiled=True) if spread else outputs

    def _every_expert(self, rows: Array, weights: Array, scales: Probes) -> Array:
        """Each takes all the rows in turn, so a row's result depends on no other's choice."""
        if spread := axes.size(EXPERT) > 1:
            rows = jax.lax.all_gather(rows, EXPERT, tiled=True)
            weights = jax.lax.all_to_all(weights, EXPERT, 1, 0, tiled=True)

        layers, scales = self._stacked(scales)

        def add(total: Array, expert: tuple[_Layers, Array]) -> tuple[Array, None]:
            layers, weight = expert
            return total + jnp.where(weight > 0, weight * self._one(layers, rows, scales), 0), None

        each = layers, weights.T[..., None]
        total, _ = jax.lax.scan(add, jnp.zeros_like(rows), each)
        return jax.lax.psum_scatter(total, EXPERT, tiled=True) if spread else total
