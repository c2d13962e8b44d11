"""The speedruns' changes that a config cannot say, on nanochat's block, for the ablation `recipe`.

They pass values from block to block, which Transformers' nanochat does not.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import sunformer
from sunformer.config.fields import Config
from sunformer.models.architecture import Architecture
from sunformer.models.layers import Embedding, FeedForward, Linear
from sunformer.models.positions import apply_rope
from sunformer.ops.cross_entropy import softcapped
from sunformer.ops.dispatch import AUTO
from sunformer.training.update_rules import learning_rate
from sunformer.trees import Params, Tree

CHANGES = ("value residual", "value embeddings", "embedding shortcut", "U-net skips")


def _norm(x: jax.Array) -> jax.Array:
    return sunformer.add_norm(x, None, jnp.ones(x.shape[-1]), rms=True, epsilon=1e-6)[1]


class _Block(nnx.Module):
    def __init__(self, a: Architecture, rngs: nnx.Rngs) -> None:
        self.qkv = Linear(a.width, 3 * a.width, bias=False, rngs=rngs)
        self.out = Linear(a.width, a.width, bias=False, std=0.0, rngs=rngs)
        self.mlp = FeedForward(a, rngs=rngs)
        self.value_share = nnx.Param(jnp.array(0.5))  # of the other values
        self.skip_share = nnx.Param(jnp.array(0.0))  # of the embedding, or of an early block


class SpeedrunModel(nnx.Module):
    """A nanochat of the architecture `a`, with one of `CHANGES` or with none."""

    def __init__(self, a: Architecture, change: str | None, rngs: nnx.Rngs) -> None:
        self.architecture, self.change = a, change
        self.token_embedding = Embedding(a.vocab_size, a.width, rngs=rngs)
        self.blocks = nnx.List([_Block(a, rngs) for _ in range(a.layers)])
        self.head = Linear(a.width, a.vocab_size, bias=False, std=0.0, rngs=rngs)
        if change == "value embeddings":
            self.value_embedding = Embedding(a.vocab_size, a.width, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        a = self.architecture
        x = embedded = _norm(self.token_embedding(tokens))
        positions = jnp.arange(tokens.shape[1])[None]
        other_values = None
        if self.change == "value embeddings":
            other_values = _norm(self.value_embedding(tokens)).reshape(*tokens.shape, a.heads, -1)
        early: list[jax.Array] = []
        for number, block in enumerate(self.blocks):
            if self.change == "embedding shortcut":
                x += block.skip_share[...] * embedded
            if self.change == "U-net skips" and 2 * number >= a.layers:
                x += (1 + block.skip_share[...]) * early.pop()

            qkv = block.qkv(_norm(x)).reshape(*tokens.shape, 3, a.heads, a.head_size)
            q, k, v = jnp.unstack(qkv, axis=2)
            q, k = (apply_rope(_norm(y), positions, a.frequencies, False, AUTO) for y in (q, k))
            if other_values is not None:
                v += block.value_share[...] * (other_values - v)
            elif self.change == "value residual":
                other_values = v
            x += block.out(sunformer.attention(q, k, v, causal=True).reshape(x.shape))
            x += block.mlp(_norm(x))
            if 2 * number < a.layers:
                early.append(x)
        return softcapped(self.head(_norm(x)), a.softcap)


def muon_with_momentum_warmup(config: Config) -> optax.GradientTransformation:
    """Returns Muon whose momentum rises from 0.85 to 0.95 over the first third of the run."""
    settings = learning_rate(config), config.optimizer.beta1, config.optimizer.beta2
    momentum = optax.linear_schedule(0.85, 0.95, config.train.steps // 3)

    def update(grads: Params, state: Tree, params: Params = None) -> tuple[Params, Tree]:
        rule = sunformer.muon(*settings, momentum=momentum(state.adam.count))
        return rule.update(grads, state, params)

    return optax.GradientTransformation(sunformer.muon(*settings).init, update)
