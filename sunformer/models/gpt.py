"""A decoder-only transformer with learned positions and tied embeddings."""

import dataclasses
import math
from typing import Literal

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
)
from sunformer.ops.dropout import dropout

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
    remat: bool = False  # recompute each block in the backward pass
    attention_fusion: Literal["auto", "none", "coarse", "fine"] = "auto"
    attention_backend: Literal["auto", "xla", "native", "cudnn"] = "auto"


def _fold(keys: Keys, site: int) -> Keys:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        width, bias = config.width, config.bias
        out_std = INIT_STD / math.sqrt(2 * config.layers)  # keeps the stream's size with depth
        self.dropout = config.dropout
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
        self.mlp_norm = LayerNorm(width, bias=bias)
        self.mlp = FeedForward(width, bias=bias, out_std=out_std, rngs=rngs)

    def __call__(self, x: Float[Array, "B T D"], keys: Keys) -> Float[Array, "B T D"]:
        y = self.attention(
            self.attention_norm(x),
            causal=True,
            dropout_key=_fold(keys, 0),
            fusion=self.fusion,
            backend=self.backend,
        )
        x += dropout(y, self.dropout, _fold(keys, 1))
        return x + dropout(self.mlp(self.mlp_norm(x)), self.dropout, _fold(keys, 2))


class GPT(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        if config.vocab_size is None:
            raise ValueError("vocab_size must be set before the model is built")
        self.seq_len, self.dropout, self.remat = config.seq_len, config.dropout, config.remat
        self.token_embedding = Embedding(config.vocab_size, config.width, rngs=rngs)
        self.position_embedding = Embedding(config.seq_len, config.width, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs=rngs) for _ in range(config.layers)])
        self.final_norm = LayerNorm(config.width, bias=config.bias)

    def __call__(self, tokens: Integer[Array, "B T"], keys: Keys = None) -> Float[Array, "B T V"]:
        """Logits of the token after each position."""
        length = tokens.shape[1]
        if length > self.seq_len:
            raise ValueError(f"got {length} tokens, but the model's context is {self.seq_len}")
        keys = keys if self.dropout else None
        x = self.token_embedding(tokens) + self.position_embedding(jnp.arange(length)[None])
        x = dropout(x, self.dropout, _fold(keys, 0))
        run = jax.checkpoint(Block.__call__) if self.remat else Block.__call__
        for number, block in enumerate(self.blocks, start=1):
            x = run(block, x, _fold(keys, number))
        return self.final_norm(x) @ self.token_embedding.table[...].T
