"""A GPT in Linen, NNX and Equinox and a ViT, as each library's tutorials write them.

None uses anything of sunformer's. Each takes its attention function as an argument, which stands
for the one line that a user would change in the model.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx

from sunformer.trees import Function, Params


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    length: int  # in tokens, or a picture's patches
    classes: int


# The weights, and a function of those and a batch of inputs that gives the logits.
Built = tuple[Params, Callable[[Params, jax.Array], jax.Array]]


class LinenBlock(linen.Module):
    size: Size
    attention_fn: Function

    @linen.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        attend = linen.MultiHeadDotProductAttention(self.size.heads, attention_fn=self.attention_fn)
        x += attend(linen.LayerNorm()(x), mask=mask)
        hidden = linen.gelu(linen.Dense(4 * self.size.width)(linen.LayerNorm()(x)))
        return x + linen.Dense(self.size.width)(hidden)


class LinenGPT(linen.Module):
    size: Size
    attention_fn: Function

    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        size = self.size
        embed = linen.Embed(size.classes, size.width)
        x = embed(tokens) + linen.Embed(size.length, size.width)(jnp.arange(size.length)[None])
        mask = linen.make_causal_mask(tokens)
        for _ in range(size.layers):
            x = LinenBlock(size, self.attention_fn)(x, mask)
        return embed.attend(linen.LayerNorm()(x))


class LinenViT(linen.Module):
    size: Size
    attention_fn: Function

    @linen.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        size = self.size
        patch = (images.shape[1] // round(size.length**0.5),) * 2
        x = linen.Conv(size.width, patch, patch, padding="VALID")(images)
        token = self.param("cls", linen.initializers.zeros, (1, 1, size.width))
        x = jnp.concatenate([token.repeat(len(x), 0), x.reshape(len(x), -1, size.width)], 1)
        x += self.param("positions", linen.initializers.normal(0.02), (1, *x.shape[1:]))
        for _ in range(size.layers):
            x = LinenBlock(size, self.attention_fn)(x, None)
        return linen.Dense(size.classes)(linen.LayerNorm()(x).mean(1))


class NnxBlock(nnx.Module):
    def __init__(self, size: Size, attention_fn: Function, rngs: nnx.Rngs) -> None:
        width = size.width
        self.norm1, self.norm2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            size.heads, width, decode=False, attention_fn=attention_fn, rngs=rngs
        )
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.norm1(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class NnxGPT(nnx.Module):
    def __init__(self, size: Size, attention_fn: Function, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(size.classes, size.width, rngs=rngs)
        self.positions = nnx.Embed(size.length, size.width, rngs=rngs)
        self.blocks = nnx.List([NnxBlock(size, attention_fn, rngs) for _ in range(size.layers)])
        self.norm = nnx.LayerNorm(size.width, rngs=rngs)
        self.head = nnx.Linear(size.width, size.classes, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1])[None])
        mask = nnx.make_causal_mask(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def linen_gpt(size: Size, key: jax.Array, inputs: jax.Array, attention: Function | None) -> Built:
    model = LinenGPT(size, attention or linen.dot_product_attention)
    return jax.jit(model.init)(key, inputs), model.apply  # type: ignore[return-value]


def linen_vit(size: Size, key: jax.Array, inputs: jax.Array, attention: Function | None) -> Built:
    model = LinenViT(size, attention or linen.dot_product_attention)
    return jax.jit(model.init)(key, inputs), model.apply  # type: ignore[return-value]


def nnx_gpt(size: Size, key: jax.Array, _: jax.Array, attention: Function | None) -> Built:
    model = NnxGPT(size, attention or nnx.dot_product_attention, nnx.Rngs(key))
    return model, lambda model, tokens: model(tokens)
