"""A decoder-only transformer with learned positions and tied embeddings."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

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
    TiedHead,
    named_layers,
)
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
    attention_fusion: Literal["auto", "none", "coarse", "fine"] = "auto"
    attention_backend: Literal["auto", "xla", "native", "cudnn"] = "auto"


def _fold(keys: Keys, site: int) -> Keys:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def _marked(module: nnx.Module, path: str, scales: Probes) -> Callable[..., Any]:
    """A branch under its own loss scale, if it has one, whose layers can report to `scales`."""
    scale = scales.get(path) if scales else None
    marked = branch(module, scale) if isinstance(scale, Scale) else module
    return functools.partial(marked, scales=scales)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, path: str, *, rngs: nnx.Rngs) -> None:
        width, bias = config.width, config.bias
        out_std = INIT_STD / math.sqrt(2 * config.layers)  # keeps the stream's size with depth
        self.path, self.dropout, self.post_norm = path, config.dropout, config.post_norm
        self.fusion, self.backend = config.attention_fusion, config.attention_backend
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

    def __call__(
        self, x: Float[Array, "B T D"], keys: Keys, scales: Probes
    ) -> Float[Array, "B T D"]:
        attend = functools.partial(
            _marked(self.attention, f"{self.path}/attention", scales),
            causal=True,
            dropout_key=_fold(keys, 0),
            fusion=self.fusion,
            backend=self.backend,
        )
        branches = (
            (self.attention_norm, attend, self.attention_residual),
            (self.mlp_norm, _marked(self.mlp, f"{self.path}/mlp", scales), self.mlp_residual),
        )
        for site, (norm, compute, add) in enumerate(branches, start=1):
            y = compute(x if self.post_norm else norm(x, scales))
            x = add(x, dropout(y, self.dropout, _fold(keys, site)), scales)
            x = norm(x, scales) if self.post_norm else x
        return x


class GPT(nnx.Module):
    def __init__(
        self, config: ModelConfig, policy: Policy | None = None, *, rngs: nnx.Rngs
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
        self.layer_paths = tuple(layers)
        self.branches = (*(f"{path}/{x}" for path in paths for x in ("attention", "mlp")), "head")

    def __call__(
        self, tokens: Integer[Array, "B T"], keys: Keys = None, scales: Probes = None
    ) -> Float[Array, "B T V"]:
        """Logits of the token after each position."""
        length = tokens.shape[1]
        if length > self.seq_len:
            raise ValueError(f"got {length} tokens, but the model's context is {self.seq_len}")
        keys = keys if self.dropout else None
        x = self.token_embedding(tokens, scales)
        x += self.position_embedding(jnp.arange(length)[None], scales)
        x = dropout(x, self.dropout, _fold(keys, 0))
        run = jax.checkpoint(Block.__call__) if self.remat else Block.__call__
        for number, block in enumerate(self.blocks, start=1):
            x = run(block, x, _fold(keys, number), scales)
        head = _marked(self.head, "head", scales)
        return head(self.final_norm(x, scales), self.token_embedding.table[...])
