"""Runs a model on its KV cache. The tokens of all sequences lie in one row: see ops/kv_cache.py.

The layers are imported only when a function is traced, so a warm start of `generate` skips Flax.
"""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from sunformer.ops.kv_cache import BlockTable, KVCache

if TYPE_CHECKING:
    from sunformer.models.transformer import Transformer

Tokens = Integer[Array, " T"]


def empty_caches(
    model: "Transformer", slots: int, source_slots: int
) -> tuple[list[KVCache], list[KVCache]]:
    """Makes each block's KV cache for self-attention, and for any cross-attention."""
    a = model.architecture

    def empty(slots: int, dtype: str) -> KVCache:
        return KVCache.empty(a.kv_heads, slots, a.head_size, dtype)

    caches = [empty(slots, x.attention.core.format.cache_dtype) for x in model.blocks]
    if not source_slots:
        return caches, []
    layers = (block.cross_attention for block in model.blocks)
    return caches, [empty(source_slots, x.core.format.cache_dtype) for x in layers]


def encode(
    model: "Transformer", cross_caches: list[KVCache], tokens: Tokens, table: BlockTable
) -> list[KVCache]:
    """Runs the encoder on whole sources, and stores their cross-attention keys and values."""
    assert model.encoder is not None
    segments = jnp.where(table.ends > 0, table.rows, -1)[None]
    context = model.encoder.context(tokens[None], segments, None, None, None)
    y, _, _ = model.encoder.run(model.token_embedding(tokens[None]), context)
    layers = (block.cross_attention for block in model.blocks)
    return [
        layer.core.store(cache, *layer.project_kv(y), table)
        for layer, cache in zip(layers, cross_caches, strict=True)
    ]


def prefill(
    model: "Transformer", caches: list[KVCache], tokens: Tokens, table: BlockTable
) -> list[KVCache]:
    """Stores the keys and values of a chunk of prompts. The compiler drops the logits."""
    return decode(model, caches, [], tokens, table, None)[1]


def prefill_hidden(
    model: "Transformer", caches: list[KVCache], tokens: Tokens, table: BlockTable
) -> tuple[Float[Array, "T D"], list[KVCache]]:
    """Is `prefill`, and also returns each token's last hidden state."""
    context = model.cached_context(table, None)
    x, caches, _ = model.run(model.token_embedding(tokens[None]), context, caches)
    return x[0], caches


def decode(
    model: "Transformer",
    caches: list[KVCache],
    cross_caches: list[KVCache],
    tokens: Tokens,
    table: BlockTable,
    source_table: BlockTable | None,
) -> tuple[Float[Array, "T V"], list[KVCache]]:
    """Returns the logits after each token, and the KV caches with those tokens in them."""
    context = model.cached_context(table, source_table)
    x, caches, _ = model.run(model.token_embedding(tokens[None]), context, caches, cross_caches)
    return model.head(x, model.table)[0], caches
