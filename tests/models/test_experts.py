"""The layer of experts, against dense layers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from sunformer.config.fields import ModelConfig
from sunformer.models.families import from_scratch
from sunformer.models.layers import FeedForward
from sunformer.models.moe import MoE

X = jnp.asarray(np.random.default_rng(0).normal(size=(2, 12, 8)), "f")


def layer(kind, **changes):
    a = from_scratch(ModelConfig(width=8, heads=1, vocab_size=1, bias=True, **changes))
    made = kind(a, rngs=nnx.Rngs(0))
    made.out.kernel[...] /= made.out.kernel[...].std()
    return made


def every_expert(experts, x):
    """Each runs on every token."""
    a, hidden, out = experts.architecture, experts.hidden, experts.out
    inner = jnp.einsum("BTD,GDF->BTGF", x, hidden.kernel[...]) + hidden.bias[...][None, None]
    each = jnp.einsum("BTGF,GFD->BTGD", jax.nn.gelu(inner), out.kernel[...])
    chances = jax.nn.softmax(x @ experts.router_logits.kernel[...])
    least = jnp.sort(chances)[..., -a.experts_per_token, None]
    weights = jnp.where(chances >= least, a.gate_scale * chances, 0)
    return jnp.einsum("BTG,BTGD->BTD", weights, each + out.bias[...][None, None])


@pytest.mark.parametrize("frozen", [(), ("bias",)], ids=["grouped", "by tiles"])
@pytest.mark.parametrize("chosen", [1, 2])
def test_no_token_is_dropped_even_if_most_choose_one_expert(chosen, frozen):
    experts = layer(MoE, experts=4, experts_per_token=chosen)
    experts.out.frozen, x = frozen, X + np.eye(8, dtype="f")[None, :1] * 9
    experts.router_logits.kernel[0, 2] = 0.1

    def compare(function):
        return jax.value_and_grad(lambda *both: (function(*both) ** 2).sum(), (0, 1))(experts, x)

    got = jax.jit(lambda: compare(lambda model, x: model(x, x[..., 0] < 99)[0]))()
    chex.assert_trees_all_close(got, jax.jit(lambda: compare(every_expert))(), rtol=2e-3, atol=1e-3)
    assert experts(x, x[..., 0] < 99)[1].metrics["load"][2] == 24 / chosen


def test_an_expert_that_is_not_chosen_does_not_run():
    experts, token = layer(MoE, experts=4), X[:1, :1]
    want, chosen = (
        every_expert(experts, token),
        (token @ experts.router_logits.kernel[...]).argmax(),
    )
    experts.hidden.kernel[np.arange(4) != chosen] = np.nan
    np.testing.assert_allclose(experts(token)[0], want, atol=1e-4)


@pytest.mark.parametrize("chosen", [1, 2])
def test_equal_experts_under_an_even_router_are_the_dense_layer(chosen):
    dense, experts = layer(FeedForward), layer(MoE, experts=4, experts_per_token=chosen)
    experts.router_logits.kernel[...] *= 0
    for name in ("hidden", "out"):
        getattr(experts, name).kernel[...] = getattr(dense, name).kernel[...][None].repeat(4, 0)
    np.testing.assert_allclose(experts(X)[0], dense(X), atol=1e-6)


def test_forward_mode_agrees_with_reverse_mode():
    experts = layer(MoE, experts=4)

    def loss(x):
        return (experts(x, x[..., 0] < 1)[0] ** 2).sum()

    slope, gradient = jax.jit(lambda: (jax.jvp(loss, (X,), (X**2,))[1], jax.grad(loss)(X)))()
    assert slope == pytest.approx(np.vdot(gradient, X**2), 1e-4)


def test_padding_changes_neither_routing_nor_its_losses():
    experts = layer(MoE, experts=4, experts_per_token=2)
    run = jax.jit(lambda x, real: experts(x, real=real))
    real, padded = jnp.arange(24).reshape(1, 24) % 2 == 1, X.reshape(1, 24, 8)
    (got, with_padding), (want, alone) = (
        run(padded, real),
        run(padded[real][None], jnp.ones((1, 12), bool)),
    )
    chex.assert_trees_all_close((got[real], with_padding), (want[0], alone), rtol=1e-5, atol=1e-7)
    # The router is nearly uniform, so the balance loss is about 1, and the z loss log(4) squared.
    assert alone.loss / 12 == pytest.approx(0.05 + 1e-3 * np.log(4) ** 2, rel=0.05)
