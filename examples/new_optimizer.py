"""An optimizer from scratch, trained in float16 on a ring of two devices."""

import sys

import jax
import jax.numpy as jnp
import optax

import sunformer


def signum(rate, beta=0.9):
    """Steps by the sign of the momentum (Bernstein et al., 2018)."""

    def init(params):
        return {"momentum": optax.tree.zeros_like(params)}

    def update(grads, state, params=None):
        momentum = optax.tree.update_moment(grads, state["momentum"], beta, order=1)
        return jax.tree.map(lambda m: -rate * jnp.sign(m), momentum), {"momentum": momentum}

    return optax.GradientTransformation(init, update)


summary = sunformer.train(
    "tiny",
    sys.argv[1] if sys.argv[1:] else "runs/signum",
    optimizer=signum(2e-3),
    overrides={"precision.policy": "float16", "mesh.data": 2, "optimizer.collective": "ring"},
    hooks=[lambda step, metrics: print(f"step {step}: loss {metrics['mean_loss']:.3f}")],
)
assert summary["val_loss"] < 4  # a uniform guess has 5.5
