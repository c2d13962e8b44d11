"""Fused attention, per-layer formats and loss scales, and the ring optimizer, in an NNX loop."""

import jax
import optax
from flax import nnx

import sunformer

jax.config.update("jax_num_cpu_devices", 2)
mesh, rngs = jax.sharding.Mesh(jax.devices("cpu"), "data"), nnx.Rngs(0)
specs = jax.P(), jax.P("data"), jax.P("data")  # the weights are replicated, and the rest sharded
policy = sunformer.Policy("float16", {"b": {"weight_gradient": "float32"}})
layers = {k: sunformer.MultiHeadAttention(16, 2, format=policy.format(k), rngs=rngs) for k in "ab"}
graph, params = nnx.split(nnx.Dict(layers))
adam = sunformer.with_policy(optax.adam(0.02), policy)
tx = sunformer.ring_sharded(sunformer.with_loss_scaling(adam, branches=["a", "b"]), "data")
state, params = tx.init_on(mesh, params), policy.cast(params)


def loss_fn(params, x, scales):
    for name, attention in nnx.merge(graph, params).items():
        x += sunformer.branch(attention, scales[name])(x, causal=True, fusion="fine")
    return (x**2).mean()


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
def step(params, state, x):
    loss, grads, stats = sunformer.value_and_grad(loss_fn)(params, tx.scales(state), x)
    updates, state = tx.update(grads, state, params, stats=stats)
    return optax.apply_updates(params, updates), state, loss[None]


for number in range(30):
    x = rngs.normal((4, 8, 16)) * (1e6 if number == 20 else 1)  # one batch is too large for float16
    params, state, losses = step(params, state, x)
    scales = {name: int(scale) for name, scale in tx.metrics(state)["scale"].items()}
    print(f"step {number}: loss {losses.mean():.3f},", tx.explain(state) or f"scales {scales}")
assert losses.mean() < 0.5
