"""Low-rank adapters (LoRA): `y = x W + alpha / rank * dropout(x) A B`, with W frozen.

An adapter's target is a linear layer's path. Where one layer here joins several of Transformers',
each part is a target of its own, as it is for PEFT: `blocks/0/attention/v` is a part of `.../qkv`.
A layer keeps its adapters side by side, so that they share two matmuls:

  lora_a   (inputs, targets * rank)
  lora_b   (rank, the targets' outputs)
"""

import functools
import itertools
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from sunformer.models.architecture import Architecture
from sunformer.models.block import Block, Context, fold_keys
from sunformer.models.layers import Linear, named_layers, scoped, zeros
from sunformer.ops.backends import matmul_options
from sunformer.ops.dropout import dropout
from sunformer.ops.linear import linear
from sunformer.parallel.regions import AnyArray, LazyArray
from sunformer.precision.observers import Observers
from sunformer.trees import Params, by_name

LORA_NAMES = ("lora_a", "lora_b")
_FIRST_SITE = 16  # of dropout, past the block's own


def parts(a: Architecture, layer: str, outputs: int) -> dict[str, range]:
    """Returns the output columns of each part of a fused qkv or kv layer, by LoRA target."""
    parent, _, name = layer.rpartition("/")
    if name not in ("qkv", "kv"):
        return {}
    edges = [0, *(outputs - n * a.kv_heads * a.head_size for n in reversed(range(len(name))))]
    spans = itertools.starmap(range, itertools.pairwise(edges))
    return {f"{parent}/{letter}": span for letter, span in zip(name, spans, strict=True)}


def targets_in(a: Architecture, layer: str, outputs: int) -> dict[str, range]:
    """Returns the output columns of each of a layer's targets that has an adapter."""
    possible = {layer: range(outputs)} | parts(a, layer, outputs)
    return {target: span for target, span in possible.items() if target in a.adapted}


class LoRALinear(Linear):
    """A linear layer with a LoRA adapter on each of the `spans` of its output columns."""

    keys: Array | None = None  # these two are for dropout, and are as in a block's context
    columns: Array | None = None

    def __init__(self, layer: Linear, spans: list[range], a: Architecture) -> None:
        self.kernel, self.bias, self.row_parallel = layer.kernel, layer.bias, layer.row_parallel
        inputs, self.outputs = layer.kernel.shape
        rank = a.adapter_rank
        self.spans = tuple(spans)
        self.factor = a.adapter_alpha / rank
        self.rate = a.adapter_dropout
        self.lora_a = zeros(inputs, len(spans) * rank)  # until `init_lora` gives it values
        self.lora_b = zeros(rank, sum(map(len, spans)))

    @scoped
    def __call__(
        self, x: Float[Array, "B T inputs"], scales: Observers = None
    ) -> Float[Array, "B T outputs"]:
        y = self._affine(x, scales)
        options = matmul_options(self.kernels)
        # Its matmuls are too thin for 8 bits to pay, and float16 would need the loss scale.
        options["dtype"] = "bfloat16" if x.dtype == jnp.bfloat16 else "float32"
        low = linear(dropout(x, self.rate, self.keys, self.columns), self.lora_a[...], **options)
        b = _block_diagonal(self.lora_b[...].astype("f"), self.spans, self.outputs)
        return y + linear(low, self.factor * b, out_dtype=y.dtype, **options)


def _block_diagonal(
    b: Array | np.ndarray, spans: tuple[range, ...], outputs: int
) -> Array | np.ndarray:
    """Expands B to (targets * rank, outputs), with zeros outside each target's own columns."""
    xp = np if isinstance(b, np.ndarray) else jnp
    edges = np.cumsum([len(x) for x in spans[:-1]], dtype=int)
    pieces = zip(xp.split(b, edges, 1), spans, strict=True)
    return xp.concatenate([xp.pad(x, ((0, 0), (s.start, outputs - s.stop))) for x, s in pieces])


def add_lora(model: nnx.Module, a: Architecture) -> None:
    """Replaces each linear layer that the architecture targets with a `LoRALinear`, in place."""
    if not a.adapted:
        return
    for keys, module in list(nnx.iter_modules(model)):
        for name, layer in list(vars(module).items()):
            path = "/".join(map(str, (*keys, name)))
            if isinstance(layer, Linear) and (spans := targets_in(a, path, layer.kernel.shape[-1])):
                setattr(module, name, LoRALinear(layer, list(spans.values()), a))


def init_lora(shapes: Params, seed: int) -> dict[str, np.ndarray]:
    """Makes new adapters as PEFT does: a random A, and a B of zeros.

    It is in NumPy, since compiling hundreds of draws is slow.
    """
    rng, weights = np.random.default_rng(seed), {}
    for name, x in by_name(shapes).items():
        if name.endswith("lora_a"):
            draws = rng.uniform(-1, 1, x.shape).astype(np.float32)
            weights[name] = draws / np.float32(x.shape[0] ** 0.5)
        elif name.endswith("lora_b"):
            weights[name] = np.zeros(x.shape, np.float32)
    return weights


def with_lora_dropout_keys(block: Block, context: Context) -> Block:
    """Returns a copy of the block whose LoRA layers each have their own dropout keys."""
    if context.keys is None or not block.architecture.adapter_dropout:
        return block
    block = nnx.clone(block)
    for site, (_, layer) in enumerate(named_layers(block), _FIRST_SITE):
        if isinstance(layer, LoRALinear):
            layer.keys = nnx.data(fold_keys(context.keys, site))
            layer.columns = nnx.data(context.columns)
    return block


def merge_lora(a: Architecture, weights: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
    """Merges the adapters into the kernels, giving the weights of `without_adapters(a)`.

    A lazy kernel stays lazy.
    """

    def merged_kernel(layer: str) -> np.ndarray:
        kernel, lora_a, lora_b = (
            np.asarray(weights[f"{layer}/{x}"]) for x in ("kernel", *LORA_NAMES)
        )
        spans = tuple(targets_in(a, layer, kernel.shape[1]).values())
        delta = lora_a @ np.asarray(_block_diagonal(lora_b, spans, kernel.shape[1]))
        return kernel + np.float32(a.adapter_alpha / a.adapter_rank) * delta

    merged = {name: x for name, x in weights.items() if not name.endswith(LORA_NAMES)}
    for layer in (name.rpartition("/")[0] for name in weights if name.endswith(LORA_NAMES[0])):
        kernel = merged[f"{layer}/kernel"]
        lazy = LazyArray.computed(kernel.shape, np.float32, functools.partial(merged_kernel, layer))
        merged[f"{layer}/kernel"] = lazy if isinstance(kernel, LazyArray) else np.asarray(lazy)
    return merged
