"""A gradient exchange of one's own: each device sends its largest 5%, and keeps the rest."""

import sys

import jax
import jax.numpy as jnp

import sunformer


class TopK:
    """Top-k sparsification with error feedback (Stich et al., 2018)."""

    def init(self, grads):
        return jax.tree.map(jnp.zeros_like, grads)  # what this device has yet to send

    def all_reduce(self, grads, axis_name, unsent):
        def exchange(gradient, unsent):
            due = (gradient + unsent).ravel()
            _, where = jax.lax.top_k(abs(due), max(due.size // 20, 1))
            places, values = jax.lax.all_gather((where, due[where]), axis_name)
            total = jnp.zeros_like(due).at[places].add(values)
            return total.reshape(gradient.shape), due.at[where].set(0).reshape(gradient.shape)

        pairs = jax.tree.map(exchange, grads, unsent)
        return jax.tree.transpose(jax.tree.structure(grads), None, pairs)


if __name__ == "__main__":
    summary = sunformer.train(
        "tiny",
        sys.argv[1] if sys.argv[1:] else "runs/top_k",
        overrides={"mesh.data": 2, "optimizer.collective": "__main__:TopK"},
    )
    assert summary["val_loss"] < 4  # a uniform guess has 5.5
