import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sunformer

SHAPES = {"kernel": (301, 257), "bias": (5,), "nested": {"scalar": (), "wide": (3, 70_001)}}
SHAPES["more than one call takes"] = [(2,) * (n % 3) for n in range(30)]


def draw(seed):
    rng, is_shape = np.random.default_rng(seed), lambda x: isinstance(x, tuple)
    return jax.tree.map(lambda x: jnp.array(rng.normal(size=x), "f"), SHAPES, is_leaf=is_shape)


@pytest.mark.parametrize("mask", [None, lambda params: jax.tree.map(lambda x: x.ndim > 1, params)])
@pytest.mark.sampled
def test_it_equals_optax_with_clipping_and_a_skipped_step(each_isa, mask):
    settings = {
        "learning_rate": optax.linear_schedule(0.1, 0.01, 4),
        "weight_decay": optax.linear_schedule(0.3, 0.1, 4),
        "mask": mask,
    }
    ours, theirs = sunformer.fused_adamw(**settings, backend=each_isa), optax.adamw(**settings)
    params, update, their_update = draw(0), jax.jit(ours.update), jax.jit(theirs.update)
    state, their_state = ours.init(params), theirs.init(params)
    for step in range(1, 4):
        bad = optax.tree.full_like(params, np.nan)
        nothing, state = update(bad, state, params, grad_scale=np.nan, skip=True)
        chex.assert_trees_all_equal(nothing, optax.tree.zeros_like(params))
        got, state = update(draw(step), state, params, grad_scale=0.5, skip=False)
        want, their_state = their_update(optax.tree.scale(0.5, draw(step)), their_state, params)
        chex.assert_trees_all_close((got, state), (want, their_state[0]), rtol=1e-4, atol=3e-6)


def test_a_gradient_of_the_wrong_shape_is_refused():
    optimizer, params = sunformer.fused_adamw(0.1), jnp.ones((2, 3))
    with pytest.raises(ValueError, match=r"\(2, 3\) has a gradient of \(3, 2\)"):
        optimizer.update(params.T, optimizer.init(params), params)
