"""A stock Flax model with its matmuls in int8 and its attention fused. Two lines are new."""

import flax.linen as nn
import jax
import optax

import sunformer


class GPT(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x, mask = nn.Embed(64, 256)(tokens), nn.make_causal_mask(tokens)
        attend = nn.MultiHeadDotProductAttention(4, attention_fn=sunformer.flax_attention)  # new
        x += attend(nn.LayerNorm()(x), mask=mask)
        x += nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.LayerNorm()(x))))
        return nn.Dense(64)(nn.LayerNorm()(x))


@sunformer.accelerate  # new
def loss_fn(params, tokens):
    logits = GPT().apply(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@jax.jit
def step(params, state, tokens):
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


tokens = jax.random.randint(jax.random.key(0), (2, 65), 0, 64)
params, optimizer = jax.jit(GPT().init)(jax.random.key(1), tokens), optax.adamw(1e-3)
state = optimizer.init(params)
for _ in range(30):
    params, state, loss = step(params, state, tokens)
print(loss_fn.explain(params, tokens), f"\n\nloss {loss:.3f}")
assert loss < 1
