"""A GPT in Equinox, whose layers take one token and are mapped over the rest."""

import equinox as eqx
import jax
import jax.numpy as jnp

from experiments.accelerate.stock import Built, Size
from sunformer.trees import Function


class Attention(eqx.Module):
    qkv: eqx.nn.Linear
    out: eqx.nn.Linear
    heads: int = eqx.field(static=True)
    attend: Function = eqx.field(static=True)

    def __init__(self, size: Size, attend: Function, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.qkv = eqx.nn.Linear(size.width, 3 * size.width, key=first)
        self.out = eqx.nn.Linear(size.width, size.width, key=second)
        self.heads, self.attend = size.heads, attend

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(jax.vmap(self.qkv)(x).reshape(len(x), 3 * self.heads, -1), 3, axis=1)
        return jax.vmap(self.out)(self.attend(q, k, v, is_causal=True).reshape(x.shape))


class BuiltInAttention(eqx.Module):
    """Equinox's own layer, which takes no attention function."""

    layer: eqx.nn.MultiheadAttention

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.layer(x, x, x, mask=jnp.tril(jnp.ones((len(x), len(x)), bool)))


class Block(eqx.Module):
    norm1: eqx.nn.LayerNorm
    attention: Attention | BuiltInAttention
    norm2: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, size: Size, attend: Function | None, key: jax.Array) -> None:
        keys, width = jax.random.split(key, 3), size.width
        self.norm1, self.norm2 = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)
        if attend:
            self.attention = Attention(size, attend, keys[0])
        else:
            layer = eqx.nn.MultiheadAttention(size.heads, width, key=keys[0])
            self.attention = BuiltInAttention(layer)
        self.up = eqx.nn.Linear(width, 4 * width, key=keys[1])
        self.down = eqx.nn.Linear(4 * width, width, key=keys[2])

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(jax.vmap(self.norm1)(x))
        return x + jax.vmap(lambda x: self.down(jax.nn.gelu(self.up(self.norm2(x)))))(x)


class GPT(eqx.Module):
    tokens: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, size: Size, attend: Function | None, key: jax.Array) -> None:
        keys = jax.random.split(key, 3 + size.layers)
        self.tokens = eqx.nn.Embedding(size.classes, size.width, key=keys[0])
        self.positions = eqx.nn.Embedding(size.length, size.width, key=keys[1])
        self.head = eqx.nn.Linear(size.width, size.classes, key=keys[2])
        self.blocks = [Block(size, attend, key) for key in keys[3:]]
        self.norm = eqx.nn.LayerNorm(size.width)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = jax.vmap(self.tokens)(tokens) + jax.vmap(self.positions)(jnp.arange(len(tokens)))
        for block in self.blocks:
            x = block(x)
        return jax.vmap(lambda x: self.head(self.norm(x)))(x)


def _built(model: GPT) -> Built:
    weights, static = eqx.partition(model, eqx.is_array)
    return weights, lambda weights, tokens: jax.vmap(eqx.combine(weights, static))(tokens)


def gpt(size: Size, key: jax.Array, _: jax.Array, attention: Function | None) -> Built:
    return _built(GPT(size, attention or jax.nn.dot_product_attention, key))


def gpt_with_built_in_attention(size: Size, key: jax.Array, *_: object) -> Built:
    return _built(GPT(size, None, key))
