"""Runs the model from a cache. Tokens of any sequences lie in one row: see ops/kv_cache.py."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from sunformer.models.attention import Mask, Positions
from sunformer.models.block import Context
from sunformer.models.transformer import Transformer
from sunformer.ops.kv_cache import BlockTable, KVCache

Tokens = Integer[Array, " T"]


class AttentionMetadata(NamedTuple):
    """What tokens see: of their own sequences, themselves included, and of an encoder's output."""

    own: BlockTable
    source: BlockTable | None = None


def empty_caches(model: Transformer, slots: int, of_source: bool = False) -> list[KVCache]:
    a = model.architecture
    layers = (x.cross_attention if of_source else x.attention for x in model.blocks)
    return [
        KVCache.empty(a.kv_heads, slots, a.head_size, x.core.format.cache_dtype) for x in layers
    ]


def encode(
    model: Transformer, memories: list[KVCache], tokens: Tokens, view: BlockTable
) -> list[KVCache]:
    """With the keys and values of whole sources, which go through the encoder."""
    assert model.encoder is not None
    segments = jnp.where(view.ends > 0, view.rows, -1)[None]
    context = model.encoder.context(tokens[None], segments, None, None, None)
    y, _, _ = model.encoder.run(model.token_embedding(tokens[None]), context)
    layers = (block.cross_attention for block in model.blocks)
    return [
        x.core.store(pool, *x.remember(y), view) for x, pool in zip(layers, memories, strict=True)
    ]


def decode(
    model: Transformer,
    pools: list[KVCache],
    memories: list[KVCache],
    tokens: Tokens,
    sight: AttentionMetadata,
) -> tuple[Float[Array, "T V"], list[KVCache]]:
    """The logits after each token, and the pools with the tokens in them."""
    ahead = jnp.arange(1 - sight.own.table.shape[1], 1)[None]
    positions = Positions(jnp.maximum(sight.own.ends - 1, 0)[None], ahead)
    mask = Mask(bias=model.distance_bias(ahead[None], None), view=sight.own)
    context = Context(positions, mask, memory_mask=Mask(view=sight.source))
    x, pools, _ = model.run(model.token_embedding(tokens[None]), context, pools, memories)
    return model.head(x, model.table)[0], pools
