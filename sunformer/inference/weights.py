"""A model's weights as its policy stores them. Once made, they are mapped from the cache."""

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
    stored: ModelSource, policy: Policy, outline: Callable[[], "Transformer"]
) -> RuntimeWeights:
    """`stored` has no adapters."""

    def make() -> weight_cache.Arrays:
        return _flattened(prepare(stored, policy, outline()))

    if not stored.files:
        return prepare(stored, policy, outline())
    key = [repr(stored.architecture), policy.to_json(), quantized.layout()]
    found = _joined(weight_cache.cached_arrays(stored.files, key, make))
    release_freed_memory()
    return found


def storable(outline: "Transformer") -> dict[str, str]:
    """The weights that may be stored in 8 bits or 4, each with the layer whose format decides."""
    from sunformer.models.layers import Linear, named_layers

    a, layers = outline.architecture, named_layers(outline)
    found = {f"{k}/kernel": k for k, x in layers if isinstance(x, Linear) and x.kernel.ndim == 2}
    if a.labels:
        return found | {f"{_TABLE}/table": _TABLE}
    own = {f"{_TABLE}/table": _HEAD if a.tied else _TABLE}
    return found | own | ({} if a.tied else {f"{_HEAD}/table": _HEAD})


def prepare(stored: ModelSource, policy: Policy, outline: "Transformer") -> RuntimeWeights:
    weights, deciders, held = stored.weights(), storable(outline), RuntimeWeights()
    balance = _head_input_sizes(stored.architecture, weights)
    for name in list(weights):
        x, layer = weights.pop(name), deciders.get(name, layer_of(name))
        format = policy.format(layer)
        if name in deciders and format.stored:
            rows = np.asarray(x.T if name.endswith("kernel") else x)
            held[name] = quantized.quantize(
                rows, format.stored, balance if layer == _HEAD else None
            )
        else:
            held[name] = jnp.asarray(np.asarray(x).astype(dtype_of(format.weights), copy=False))
    return held


def _head_input_sizes(a: Architecture, weights: dict[str, np.ndarray]) -> np.ndarray:
    """By the gain of the norm before it. A few of GPT-2's features are ten times the others."""
    gain = weights.get("head/norm/gain", weights.get("final_norm/gain"))
    sizes = np.ones(a.width, np.float32) if gain is None else abs(gain + np.float32(a.gain_offset))
    return np.maximum(sizes / (np.median(sizes) or 1), 1, dtype=np.float32)


def _flattened(held: RuntimeWeights) -> weight_cache.Arrays:
    arrays: weight_cache.Arrays = {}
    for name, w in held.items():
        parts = vars(w) if isinstance(w, Quantized) else {"": w}
        arrays |= {f"{name}:{part}": np.asarray(x) for part, x in parts.items() if x is not None}
    return arrays


def _joined(arrays: weight_cache.Arrays) -> RuntimeWeights:
    def put(name: str) -> jax.Array | None:
        return jax.device_put(arrays[name], may_alias=True) if name in arrays else None

    def weight(name: str) -> Weight:
        if (plain := put(f"{name}:")) is not None:
            return plain
        rows, inputs = arrays[f"{name}:shape"].tolist()
        return Quantized(**{x: put(f"{name}:{x}") for x in _PARTS}, shape=(rows, inputs))  # type: ignore[arg-type]

    return {name: weight(name) for name in dict.fromkeys(x.rpartition(":")[0] for x in arrays)}
