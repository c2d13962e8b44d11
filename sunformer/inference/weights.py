"""A loaded model's weights, downcast or quantized by its policy, and mapped from the cache."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.checkpoints.model_source import ModelSource
from sunformer.models.architecture import Architecture
from sunformer.ops import quantized
from sunformer.ops.dtypes import dtype_of
from sunformer.ops.quantized import Quantized, Weight
from sunformer.perf import weight_cache
from sunformer.perf.allocator import release_freed_memory
from sunformer.precision.policy import Policy, layer_of

if TYPE_CHECKING:
    from sunformer.models.transformer import Transformer

RuntimeWeights = dict[str, Weight]
_TABLE, _HEAD = "token_embedding", "head/projection"
_PARTS = [field.name for field in dataclasses.fields(Quantized)][:-1]


def runtime_weights(
    source: ModelSource, policy: Policy, abstract: Callable[[], "Transformer"]
) -> RuntimeWeights:
    """Returns the weights by name, in the policy's formats. `source` must have no adapters.

    `abstract()` builds the abstract model, and is called only if the cache has no entry.
    """

    def make() -> weight_cache.Arrays:
        return _flatten(prepare(source, policy, abstract()))

    if not source.files:
        return prepare(source, policy, abstract())
    key = [repr(source.architecture), policy.to_json(), quantized.layout()]
    weights = _unflatten(weight_cache.cached_arrays(source.files, key, make))
    release_freed_memory()
    return weights


def storable(abstract: "Transformer") -> dict[str, str]:
    """Maps each weight that may be quantized to int8 or int4 to the layer whose format decides."""
    from sunformer.models.layers import Linear, named_layers

    a = abstract.architecture
    layers = named_layers(abstract)
    kernels = {f"{k}/kernel": k for k, x in layers if isinstance(x, Linear) and x.kernel.ndim == 2}
    if a.labels or a.embeds:
        return kernels | {f"{_TABLE}/table": _TABLE}
    if a.tied:
        return kernels | {f"{_TABLE}/table": _HEAD}
    return kernels | {f"{_TABLE}/table": _TABLE, f"{_HEAD}/table": _HEAD}


def prepare(source: ModelSource, policy: Policy, abstract: "Transformer") -> RuntimeWeights:
    """Reads the float32 weights, and downcasts or quantizes them one at a time."""
    weights = source.weights(needs_head=not source.architecture.is_masked_lm)
    deciders = storable(abstract)
    converted: RuntimeWeights = {}
    balance = _head_input_sizes(source.architecture, weights)
    for name in list(weights):
        x = weights.pop(name)
        layer = deciders.get(name, layer_of(name))
        format = policy.format(layer)
        if name in deciders and format.stored:
            rows = np.asarray(x.T if name.endswith("kernel") else x)
            converted[name] = quantized.quantize(
                rows, format.stored, balance if layer == _HEAD else None
            )
        else:
            converted[name] = jnp.asarray(
                np.asarray(x).astype(dtype_of(format.weights), copy=False)
            )
    return converted


def _head_input_sizes(a: Architecture, weights: dict[str, np.ndarray]) -> np.ndarray:
    """Estimates the size of each of the head's inputs (D,), from the gain of the norm before it.

    A few of GPT-2's features are outliers, ten times the others.
    """
    gain = weights.get("head/norm/gain", weights.get("final_norm/gain"))
    sizes = np.ones(a.width, np.float32) if gain is None else abs(gain + np.float32(a.gain_offset))
    return np.maximum(sizes / (np.median(sizes) or 1), 1, dtype=np.float32)


def _flatten(converted: RuntimeWeights) -> weight_cache.Arrays:
    """Splits quantized weights into plain arrays, named "weight:part"."""
    arrays: weight_cache.Arrays = {}
    for name, w in converted.items():
        parts = vars(w) if isinstance(w, Quantized) else {"": w}
        arrays |= {f"{name}:{part}": np.asarray(x) for part, x in parts.items() if x is not None}
    return arrays


def _unflatten(arrays: weight_cache.Arrays) -> RuntimeWeights:
    """Undoes `_flatten`, and puts the arrays on the device, with no copy on a CPU."""

    def put(name: str) -> jax.Array | None:
        return jax.device_put(arrays[name], may_alias=True) if name in arrays else None

    def weight(name: str) -> Weight:
        if (plain := put(f"{name}:")) is not None:
            return plain
        rows, inputs = arrays[f"{name}:shape"].tolist()
        return Quantized(**{x: put(f"{name}:{x}") for x in _PARTS}, shape=(rows, inputs))  # type: ignore[arg-type]

    return {name: weight(name) for name in dict.fromkeys(x.rpartition(":")[0] for x in arrays)}
