"""The same GPT and step on `jax.nn` and optax alone: the baseline that uses nothing of ours."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from sunformer.batch import Batch
from sunformer.config.fields import ModelConfig
from sunformer.trees import OptState, Params


def loss(weights: dict[str, jax.Array], batch: Batch, model: ModelConfig, dtype: str) -> jax.Array:
    def plus_bias(x: jax.Array, path: str) -> jax.Array:
        return x + weights[f"{path}/bias"].astype(x.dtype) if model.bias else x

    def norm(x: jax.Array, path: str) -> jax.Array:
        return plus_bias(jax.nn.standardize(x, epsilon=1e-5) * weights[f"{path}/gain"], path)

    def linear(x: jax.Array, path: str) -> jax.Array:
        return plus_bias(x.astype(dtype) @ weights[f"{path}/kernel"].astype(dtype), path)

    table = weights["token_embedding/table"]
    x = table[batch.inputs] + weights["position_embedding/table"]
    for block in (f"blocks/{number}" for number in range(model.layers)):
        qkv = linear(norm(x, f"{block}/attention_norm"), f"{block}/attention/qkv")
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * model.heads, -1), 3, axis=2)
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear(y.reshape(x.shape), f"{block}/attention/out")
        hidden = linear(norm(x, f"{block}/mlp_norm"), f"{block}/mlp/hidden")
        x += linear(jax.nn.gelu(hidden, approximate=False), f"{block}/mlp/out")
    logits = (norm(x, "final_norm").astype(dtype) @ table.astype(dtype).T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()


def stepper(weights: Params, batch: Batch, model: ModelConfig, dtype: str) -> Callable[[], float]:
    matrices = {name: x.ndim == 2 for name, x in weights.items()}
    adamw = optax.adamw(1e-3, b2=0.99, weight_decay=0.1, mask=matrices)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adamw)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(
        weights: Params, state: OptState, batch: Batch
    ) -> tuple[Params, OptState, jax.Array]:
        value, grads = jax.value_and_grad(loss)(weights, batch, model, dtype)
        updates, state = optimizer.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state, value

    held = [jax.device_put(weights), optimizer.init(weights)]

    def step() -> float:
        *held[:], value = jax.block_until_ready(update(*held, batch))
        return float(value)

    return step
