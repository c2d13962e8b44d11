"""Mixture of experts (MoE), dropless: tokens are sorted by expert for a grouped matmul."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Integer

from sunformer.models.architecture import Architecture
from sunformer.models.auxiliary import Auxiliary
from sunformer.models.layers import FeedForward, Layer, Linear, feed_forward, normal
from sunformer.ops import matmul
from sunformer.ops.backends import matmul_options
from sunformer.ops.derivatives import differentiable
from sunformer.ops.dispatch import delegate
from sunformer.ops.groups import Tiling, take_rows
from sunformer.parallel import axes
from sunformer.parallel.axes import EXPERT, TENSOR, TOKENS
from sunformer.precision.error_observers import ErrorObserver
from sunformer.precision.formats import Format
from sunformer.precision.observers import Observers

_Layers = tuple[Linear, Linear | None, Linear]  # as `FeedForward.linears` gives them


class Router(Layer):
    """The MoE router: a logit for each token and expert, in float32 whatever the policy."""

    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.kernel = normal(rngs, (a.width, a.experts))

    def __call__(self, x: Array, scales: Observers) -> Array:
        kernel = axes.copy_to_tensor_axis(self.kernel[...].astype(jnp.float32))
        logits = jnp.dot(x, kernel, precision="highest")
        return Format().output(logits, self.probe(scales), source=x)


# rows[order], for a permutation and its inverse. The gradient is a gather too, and not a scatter.
_permuted = differentiable(
    lambda _, rows, order, inverse: take_rows(rows, order),
    lambda _, rows, order, inverse: (take_rows(rows, order), inverse),
    lambda _, inverse, g, wanted: (take_rows(g, inverse), None, None),
)


class MoE(FeedForward):
    """An MLP that routes each token to its top-k experts. Weights have a leading expert axis."""

    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        super().__init__(a, rngs=rngs)
        self.architecture = a
        self.router_logits = Router(a, rngs=rngs)  # policies keep logits wide

    def __call__(  # type: ignore[override]
        self, x: Float[Array, "B T D"], real: Array | None = None, scales: Observers = None
    ) -> tuple[Float[Array, "B T D"], Auxiliary | None]:
        """Returns the output, and the router's loss if the padding mask `real` is given."""
        a = self.architecture
        rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        logits = self.router_logits(rows, scales)
        gates, choices = jax.lax.top_k(jax.nn.softmax(logits), a.experts_per_token)
        gates *= a.gate_scale
        if real is None:
            return self._dispatch_and_combine(rows, gates, choices, scales).reshape(x.shape), None
        choices = jnp.where(real.reshape(-1, 1), choices, a.experts)
        y = self._dispatch_and_combine(rows, gates, choices, scales)
        return y.reshape(x.shape), self._router_loss(logits, choices, real.ravel())

    def _dispatch_and_combine(
        self,
        rows: Float[Array, "rows D"],
        gates: Float[Array, "rows k"],
        choices: Integer[Array, "rows k"],
        scales: Observers,
    ) -> Float[Array, "rows D"]:
        """Dispatches the rows to their chosen experts, and sums the outputs weighted by `gates`.

        Under expert parallelism, each device runs its experts on all devices' rows.
        """
        devices = axes.size(EXPERT)
        if devices > 1:
            rows, gates, choices = jax.lax.all_gather((rows, gates, choices), EXPERT, tiled=True)
        local_experts = self.architecture.experts // devices
        top_k = choices.shape[1]
        local_choices = choices.ravel() - local_experts * axes.index(EXPERT)
        # The rows of other devices' experts come last.
        order = jnp.argsort(jnp.where(local_choices < 0, local_experts, local_choices))
        inverse = jnp.zeros_like(order).at[order].set(jnp.arange(order.shape[0]))

        inputs = _permuted(None, jnp.repeat(rows, top_k, axis=0), order, inverse)
        groups = _tokens_per_expert(local_choices, local_experts)
        outputs = _permuted(None, self._run_experts(inputs, groups, scales), inverse, order)
        y = (outputs.reshape(*gates.shape, -1) * gates[..., None]).sum(1)
        return jax.lax.psum_scatter(y, EXPERT, tiled=True) if devices > 1 else y

    def _run_experts(self, rows: Array, groups: Array, scales: Observers) -> Array:
        """Runs the experts on rows sorted by expert, with `groups[e]` rows for expert e."""

        def mlp(layers: _Layers, rows: Array) -> Array:
            y = feed_forward(*layers, rows[None], self.activation, scales, self.fused_gate)
            return y[0].astype(jnp.float32)

        layers = nnx.clone(self.linears())
        present = list(filter(None, layers))
        # Probes have no axis of experts, so they go beside the layers.
        scales = scales or {k: x for layer in present for k, x in (layer.probes or {}).items()}
        grouped = all(_supports_grouped_matmul(layer, scales) for layer in present)
        for layer in present:
            layer.probes, layer.groups = nnx.data(None), nnx.data(groups if grouped else None)
        if grouped:
            return mlp(layers, rows)
        tiling = Tiling.of(groups, rows.shape[0])
        tiles = tiling.for_each_tile(layers), tiling.cut(rows)
        return tiling.join(jax.lax.map(lambda x: mlp(*x), tiles))

    def _router_loss(self, logits: Array, choices: Array, real: Bool[Array, " rows"]) -> Auxiliary:
        """Returns the load-balancing loss plus the router z-loss, and each expert's load."""
        a = self.architecture
        load = _tokens_per_expert(choices.ravel(), a.experts)
        shares = axes.psum(load, TOKENS) / jnp.maximum(axes.psum(load.sum(), TOKENS), 1)
        losses = a.balance_weight * a.experts * (jax.nn.softmax(logits) * shares[None]).sum(1)
        losses += a.z_weight * jax.nn.logsumexp(logits, axis=1) ** 2
        loss = axes.reduce_from_tensor_axis(jnp.where(real, losses, 0).sum() / axes.size(TENSOR))
        metrics = {"router_loss": loss, "load": load / a.experts_per_token}
        return Auxiliary(loss, metrics)


def _tokens_per_expert(choices: Array, experts: int) -> Array:
    return (choices[None] == jnp.arange(experts)[:, None]).sum(1)


def _supports_grouped_matmul(layer: Linear, scales: Observers) -> bool:
    """Whether the layer can run all experts in one grouped matmul.

    Calibration, frozen weights, float8 and a user's format or back end need one expert at a time.
    """
    backend = matmul_options(layer.kernels).get("backend", "auto")
    return not (
        isinstance(layer.probe(scales), ErrorObserver)
        or layer.frozen
        or not set(layer.format.products) <= {None, *matmul.FORMATS}
        or delegate("linear", backend)
    )
