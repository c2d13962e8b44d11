"""A decoder-only transformer with learned positions and tied embeddings."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Integer, Key

from sunformer.models.layers import (
    INIT_STD,
    Embedding,
    FeedForward,
    LayerNorm,
    MultiHeadAttention,
    Residual,
    Stream,
    TiedHead,
    named_layers,
)
from sunformer.ops.backends import KernelConfig
from sunformer.ops.dropout import dropout
from sunformer.precision.markers import branch
from sunformer.precision.policy import Policy
from sunformer.precision.probes import Probes, Scale

Keys = Key[Array, " B"] | None  # a dropout key per example, or None for evaluation


@dataclasses.dataclass
class ModelConfig:
    layers: int = 4
    width: int = 128
    heads: int = 4
    kv_heads: int | None = None  # default: heads
    seq_len: int = 128
    vocab_size: int | None = None  # default: the tokenizer's
    bias: bool = False
    dropout: float = 0.0
    post_norm: bool = False  # normalise the stream after each branch, and not the branch's input
    remat: bool = False  # recompute each block in the backward pass


def _fold(keys: Keys, site: int) -> Keys:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def _marked(function: Callable[..., Any], path: str, scales: Probes) -> Callable[..., Any]:
    """A branch under its own loss scale, if it has one, whose layers can report to `scales`."""
    scale = scales.get(path) if scales else None
    marked = branch(function, scale) if isinstance(scale, Scale) else function
    return functools.partial(marked, scales=scales)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, path: str, *, rngs: nnx.Rngs) -> None:
        width, bias = config.width, config.bias
        out_std = INIT_STD / math.sqrt(2 * config.layers)  # keeps the stream's size with depth
        self.path, self.dropout, self.post_norm = path, config.dropout, config.post_norm
        self.attention_norm = LayerNorm(width, bias=bias)
        self.attention = MultiHeadAttention(
            width,
            config.heads,
            kv_heads=config.kv_heads,
            use_bias=bias,
            dropout_rate=config.dropout,
            out_std=out_std,
            rngs=rngs,
        )
        self.attention_residual = Residual()
        self.mlp_norm = LayerNorm(width, bias=bias)
        self.mlp = FeedForward(width, bias=bias, out_std=out_std, rngs=rngs)
        self.mlp_residual = Residual()

    def __call__(self, stream: Stream, keys: Keys, scales: Probes) -> Stream:
        attend = _marked(self.attention, f"{self.path}/attention", scales)
        attend = functools.partial(attend, causal=True, dropout_key=_fold(keys, 0))
        branches: tuple[tuple[LayerNorm, Callable[..., Array], Residual], ...] = (
            (self.attention_norm, attend, self.attention_residual),
            (self.mlp_norm, _marked(self.mlp, f"{self.path}/mlp", scales), self.mlp_residual),
        )
        for site, (norm, compute, add) in enumerate(branches, start=1):
            x, y = (stream.summed(),) * 2 if self.post_norm else norm(stream, scales)
            stream = add(x, dropout(compute(y), self.dropout, _fold(keys, site)), scales)
            stream = Stream(norm(stream, scales)[1]) if self.post_norm else stream
        return stream


class GPT(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        policy: Policy | None = None,
        kernels: KernelConfig | None = None,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        if config.vocab_size is None:
            raise ValueError("vocab_size must be set before the model is built")
        self.seq_len, self.dropout, self.remat = config.seq_len, config.dropout, config.remat
        paths = [f"blocks/{number}" for number in range(config.layers)]
        self.token_embedding = Embedding(config.vocab_size, config.width, rngs=rngs)
        self.position_embedding = Embedding(config.seq_len, config.width, rngs=rngs)
        self.blocks = nnx.List([Block(config, path, rngs=rngs) for path in paths])
        self.final_norm = LayerNorm(config.width, bias=config.bias)
        self.head = TiedHead()

        layers = dict(named_layers(self))
        for path, format in (policy or Policy()).resolve(layers).items():
            layers[path].path, layers[path].format = path, format
            layers[path].kernels = kernels or KernelConfig()
        self.layer_paths = tuple(layers)
        self.branches = (*(f"{path}/{x}" for path in paths for x in ("attention", "mlp")), "head")

    def __call__(
        self, tokens: Integer[Array, "B T"], keys: Keys = None, scales: Probes = None
    ) -> Float[Array, "B T V"]:
        """Logits of the token after each position."""
        return self.head(self._features(tokens, keys, scales), self._table, scales)

    def loss(
        self,
        tokens: Integer[Array, "B T"],
        targets: Integer[Array, "B T"],
        weights: Float[Array, "B T"],
        keys: Keys = None,
        scales: Probes = None,
    ) -> Float[Array, ""]:
        """Cross-entropy in float32, weighted and summed."""
        x, loss = self._features(tokens, keys, scales), _marked(self.head.loss, "head", scales)
        with jax.named_scope("head"):
            return loss(x, self._table, targets, weights)

    @property
    def _table(self) -> Array:
        return self.token_embedding.table[...]

    def _features(self, tokens: Array, keys: Keys, scales: Probes) -> Array:
        length = tokens.shape[1]
        if length > self.seq_len:
            raise ValueError(f"got {length} tokens, but the model's context is {self.seq_len}")
        keys = keys if self.dropout else None
        x = self.token_embedding(tokens, scales)
        x += self.position_embedding(jnp.arange(length)[None], scales)
        stream = Stream(dropout(x, self.dropout, _fold(keys, 0)))
        for number, block in enumerate(self.blocks, start=1):
            if self.remat:  # summed first, so that one array is saved
                stream = Stream(stream.summed())
            run = jax.checkpoint(Block.__call__) if self.remat else Block.__call__
            stream = run(block, stream, _fold(keys, number), scales)
        return self.final_norm(stream, scales)[1]
