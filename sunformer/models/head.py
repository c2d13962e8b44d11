"""The LM head or classifier: from hidden states to logits, and to their cross-entropy."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import stop_gradient
from jaxtyping import Array

from sunformer.models.architecture import Architecture
from sunformer.models.layers import (
    INIT_STD,
    Layer,
    Linear,
    Norm,
    local_rows,
    normal,
    value_of,
    zeros,
)
from sunformer.ops import cross_entropy
from sunformer.ops.activation import FUNCTIONS
from sunformer.ops.backends import backend_for, matmul_options
from sunformer.ops.dispatch import delegate
from sunformer.ops.dropout import dropout
from sunformer.ops.number_formats import is_quantized
from sunformer.ops.quantized import Quantized, Weight
from sunformer.parallel import axes
from sunformer.parallel.axes import TENSOR
from sunformer.precision.error_observers import ErrorObserver
from sunformer.precision.formats import PRODUCTS, Format
from sunformer.precision.observers import Observer, Observers

_ACTIVATIONS = FUNCTIONS | {"tanh": jnp.tanh}


class Projection(Layer):
    """The output weights, a row for each token or label. With tied embeddings it has no table.

    An embedder's has no weights at all.
    """

    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        rows = len(a.labels) or a.vocab_size
        std = 0.0 if a.zero_init and not a.labels else INIT_STD
        has_table = a.labels or not (a.tied or a.embeds)
        self.table = normal(rngs, (rows, a.width), std) if has_table else None
        has_bias = not (a.causal and a.pools) if a.labels else a.head_bias and not a.embeds
        self.bias = zeros(rows) if has_bias else None


class Head(nnx.Module):
    """The LM head or classifier. It takes hidden states (B, T, D), and the token embedding."""

    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = a
        self.activation = a.head_activation
        self.dense = (
            Linear(a.width, a.width, bias=a.dense_bias, rngs=rngs) if self.activation else None
        )
        self.norm = Norm(a) if a.has_transform else None
        self.projection = Projection(a, rngs=rngs)
        self.logits = Layer()

    def __call__(
        self, x: Array, embedding: Weight, keys: Array | None = None, scales: Observers = None
    ) -> Array:
        """Returns all the logits. Their gradient may be any loss's, so it is kept out of int8."""
        a = self.architecture
        format = self.projection.format
        wider = {x: None for x in PRODUCTS[1:] if is_quantized(getattr(format, x))}
        format = dataclasses.replace(format, **wider)  # type: ignore[arg-type]
        probe = self.projection.probe(scales)
        if isinstance(probe, ErrorObserver):
            probe = probe.forward_only()

        x = self._transform(x, keys, scales)
        if self._is_vocab_parallel:
            x = axes.copy_to_tensor_axis(x)
        logits = self.logits.output(self._project(x, self._table(embedding), format, probe), scales)
        logits = cross_entropy.softcapped(logits, self._softcap)
        if self._is_vocab_parallel:
            return self._gather_vocabulary(logits)
        if (a.score_mean, a.score_std) != (0, 1):
            return a.score_mean + a.score_std * logits.astype(jnp.float32)
        return logits

    def cross_entropy(
        self,
        x: Array,
        embedding: Weight,
        targets: Array,
        weights: Array,
        keys: Array | None = None,
        scales: Observers = None,
    ) -> Array:
        """Returns the weighted sum of the targets' cross-entropy, by the fused op if it can."""
        table = self._table(embedding)
        if not self._is_fused(scales) or self._is_vocab_parallel or isinstance(table, Quantized):
            return self.token_losses(x, embedding, targets, weights, keys, scales).sum()
        format = self.projection.format
        options = matmul_options(self.projection.kernels, "linear_cross_entropy")
        options.update(dtype=format.compute, products=format.products, chunk=self._chunk)
        options.update(bias=value_of(self.projection.bias), softcap=self._softcap)
        x = self._transform(x, keys, scales)
        return cross_entropy.linear_cross_entropy(x, table, targets, weights, **options)

    def token_losses(
        self,
        x: Array,
        embedding: Weight,
        targets: Array,
        weights: Array,
        keys: Array | None = None,
        scales: Observers = None,
    ) -> Array:
        """Returns each target's weighted cross-entropy. One chunk's logits exist at a time."""
        is_sharded = self._is_vocab_parallel
        x = self._transform(x, keys, scales)
        table = self._table(embedding)
        centre = None
        if not isinstance(table, Quantized) and self._targets_bypass_matmul(scales):
            centre = cross_entropy.centre(table)
            centre = axes.psum(centre, (TENSOR,)) / axes.size(TENSOR) if is_sharded else centre
            table -= centre

        # A gradient that needs a loss scale cannot be formed early, so logits are recomputed.
        def chunk_losses(x: Array, targets: Array, weights: Array) -> Array:
            format, probe = self.projection.format, self.projection.probe(scales)
            logits = self.logits.output(self._project(x, table, format, probe), scales)
            if not isinstance(table, Quantized) and self._targets_bypass_matmul(scales):
                local = targets - logits.shape[1] * axes.index(TENSOR) if is_sharded else targets
                logits = self._with_direct_targets(logits, x, table, local)
            if self._softcap and centre is not None:
                logits += cross_entropy.shifts(x, centre)
            logits = cross_entropy.softcapped(logits, self._softcap)
            if is_sharded:
                return self._vocab_parallel_losses(logits, targets, weights)
            return cross_entropy.reference(logits, targets, weights)

        x = axes.copy_to_tensor_axis(x) if is_sharded else x
        return self._in_chunks(chunk_losses, x, targets, weights)

    def map_logits(
        self,
        x: Array,
        embedding: Weight,
        function: Callable[..., Array],
        extras: Sequence[Array],
        scales: Observers = None,
    ) -> Array:
        """Returns `function(logits, *extras)` by position. One chunk's logits exist at a time."""

        def of_chunk(x: Array, *extras: Array) -> Array:
            return function(self(x[None], embedding, None, scales)[0], *extras)

        return self._in_chunks(of_chunk, x, *extras)

    def _in_chunks(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Maps a function of rows over arrays (B, P, ...). The backward pass recomputes chunks."""
        B, P = arrays[0].shape[:2]
        rows = [x.reshape(B * P, *x.shape[2:]) for x in arrays]
        if self._chunk >= B * P:
            results = function(*rows)
        else:
            chunks = cross_entropy.in_chunks(rows, self._chunk)
            results = jax.lax.map(jax.checkpoint(lambda chunk: function(*chunk)), chunks)
            results = results.reshape(-1, *results.shape[2:])[: B * P]
        return results.reshape(B, P, *results.shape[1:])

    @property
    def _softcap(self) -> float | None:
        return None if self.architecture.labels else self.architecture.softcap

    @property
    def _is_vocab_parallel(self) -> bool:
        return axes.size(TENSOR) > 1 and not self.architecture.labels

    def _gather_vocabulary(self, logits: Array) -> Array:
        """All-gathers vocabulary-parallel logits. Each device gets its own part's gradient."""
        part = logits.shape[-1]
        blank = jnp.zeros((*logits.shape[:-1], part * axes.size(TENSOR)), logits.dtype)
        placed = jax.lax.dynamic_update_slice_in_dim(blank, logits, part * axes.index(TENSOR), -1)
        return axes.reduce_from_tensor_axis(placed)[..., : self.architecture.vocab_size]

    def _targets_bypass_matmul(self, scales: Observers) -> bool:
        """Whether the targets' gradient bypasses the matmul, as it is quantized or measured."""
        is_calibrating = isinstance(self.projection.probe(scales), ErrorObserver)
        return is_calibrating or any(map(is_quantized, self.projection.format.products[1:]))

    def _with_direct_targets(self, logits: Array, x: Array, table: Array, targets: Array) -> Array:
        """Reroutes the targets' gradient around the matmul, as the fused loss does."""
        near = targets.clip(0, logits.shape[1] - 1)
        bias = value_of(self.projection.bias)
        direct = (x.astype(jnp.float32) * table[near]).sum(1)
        direct = direct if bias is None else direct + bias[near]
        rerouted = stop_gradient(logits) + (direct - stop_gradient(direct))[:, None]
        return jnp.where(targets[:, None] == jnp.arange(logits.shape[1])[None], rerouted, logits)

    def _vocab_parallel_losses(self, logits: Array, targets: Array, weights: Array) -> Array:
        """Computes vocabulary-parallel cross-entropy from this device's shard of the logits."""
        tokens = logits.shape[1] * axes.index(TENSOR) + jnp.arange(logits.shape[1])
        logits = jnp.where(tokens[None] < self.architecture.vocab_size, logits, -jnp.inf)
        peak = jax.lax.pmax(stop_gradient(logits).max(1, keepdims=True), TENSOR)
        local, is_here = local_rows(targets, logits.shape[1])
        chosen = jnp.where(is_here, jnp.take_along_axis(logits - peak, local[:, None], 1)[:, 0], 0)
        total, chosen = axes.reduce_from_tensor_axis(
            jnp.stack([jnp.exp(logits - peak).sum(1), chosen])
        )
        return (jnp.log(total) - chosen) * weights

    def recomputes(self, predictions: int) -> bool:
        """Whether the backward pass recomputes the logits, for so many predictions."""
        return not self._is_fused(None) and predictions > self._chunk

    def _transform(self, x: Array, keys: Array | None, scales: Observers) -> Array:
        """Applies what precedes the projection: any dense layer, norm, dropout or scaling."""
        a = self.architecture
        if self.dense is not None and self.activation:
            x = _ACTIVATIONS[self.activation](self.dense(x, scales).astype(jnp.float32))
        if self.norm is not None:
            x = self.norm(x, scales)
        if a.labels:
            return dropout(x, a.dropout, keys)
        return x * a.width**-0.5 if a.scaled_output else x

    def _table(self, embedding: Weight) -> Weight:
        table = embedding if self.projection.table is None else self.projection.table.get_value()
        return stop_gradient(table) if "table" in self.projection.frozen else table

    def _project(self, x: Array, table: Weight, format: Format, probe: Observer | None) -> Array:
        weights = table, value_of(self.projection.bias)
        options = matmul_options(self.projection.kernels)
        logits = format.linear(x, *weights, probe, transposed=True, wide_output=True, **options)
        if isinstance(table, Quantized) and table.mean is not None:
            # Its rows are centred. A softcap and a repetition penalty need the logits' true sizes.
            logits += (x.astype(jnp.float32) @ table.mean)[..., None]
        return logits

    def _is_fused(self, scales: Observers) -> bool:
        """Whether the fused linear cross-entropy op supports this head's formats and observers."""
        format = self.projection.format
        backend = backend_for(self.projection.kernels, "linear_cross_entropy")
        if (any(format.products) or self._softcap) and delegate("linear_cross_entropy", backend):
            return False  # a user's function need not take `products` or `softcap`
        known = {*format.products, format.compute} <= {None, *cross_entropy.FORMATS}
        is_calibrating = isinstance(self.projection.probe(scales), ErrorObserver)
        is_plain = self.logits.is_plain(scales) and not is_calibrating
        return known and is_plain and format.compute == format.gradients

    @property
    def _chunk(self) -> int:
        classes = len(self.architecture.labels) or self.architecture.vocab_size
        return self.projection.kernels.loss_chunk or cross_entropy.default_chunk(classes)
