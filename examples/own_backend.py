"""An attention back end of one's own: a plain JAX function, held to sunformer's contract.

In a config or for `sunformer check --backend`, its name is own_backend:plain.
"""

import jax
import jax.numpy as jnp

import sunformer


def attend(q, k, v, *, causal, scale):
    """It names two options, so a call with any other is refused."""
    (T, H), (S, K) = q.shape[1:3], k.shape[1:3]
    k, v = (jnp.repeat(x, H // K, axis=2) for x in (k, v))
    scores = scale * jnp.einsum("BTHE,BSHE->BHTS", q, k, preferred_element_type=jnp.float32)
    visible = jnp.tri(T, S, S - T if causal else S, dtype=bool)[None, None]
    weights = jax.nn.softmax(scores, where=visible)
    return jnp.einsum("BHTS,BSHE->BTHE", weights, v.astype(jnp.float32)).astype(q.dtype)


plain = sunformer.Backend("plain")
plain.register("attention", attend)

if __name__ == "__main__":
    q = jax.random.normal(jax.random.key(0), (2, 16, 4, 8))
    out = sunformer.attention(q, q, q, causal=True, backend="plain")
    assert jnp.allclose(out, sunformer.attention(q, q, q, causal=True), atol=1e-2)

    report = sunformer.check("plain", only="float32: causal")  # with gradients, against float64
    assert report["passed"], report["refused"]
    assert not report["failed"], report["failures"]
    print(report["passed"], "passed; refused:", report["refused"])
