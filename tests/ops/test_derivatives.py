"""Forward mode and higher derivatives of the fused ops, against the same functions in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sunformer
from sunformer.config.fields import ModelConfig
from sunformer.models.families import from_scratch
from sunformer.models.transformer import Transformer

TARGETS, SEGMENTS = np.arange(6) % 5, np.array([[0] * 4 + [1] * 5])


def plain_norm(x, y, gain, bias):
    return x + y, jax.nn.standardize(x + y, epsilon=1e-5) * gain[None] + bias[None]


def attention(q, k, v, bias, **how):
    return sunformer.attention(q, k, v, bias=bias, causal=True, segment_ids=SEGMENTS, **how)


OPS = {
    "linear": (sunformer.linear, lambda x, w, b: x @ w + b[None], [(6, 8), (8, 5), (5,)]),
    "activate": (
        lambda x, gate, **how: sunformer.activate(x, "silu", gate=gate, **how),
        lambda x, gate: jax.nn.silu(x) * gate,
        [(6, 8)] * 2,
    ),
    "add_norm": (sunformer.add_norm, plain_norm, [(6, 8), (6, 8), (8,), (8,)]),
    "loss": (
        functools.partial(sunformer.linear_cross_entropy, targets=TARGETS, chunk=4),
        lambda x, table: -jax.nn.log_softmax(x @ table.T)[np.arange(6), TARGETS].sum(),
        [(6, 8), (5, 8)],
    ),
    "attention": (
        functools.partial(attention, fusion="fine"),
        functools.partial(attention, fusion="none"),
        [(1, 9, 2, 4), (1, 9, 1, 4), (1, 9, 1, 4), (1, 2, 9, 9)],
    ),
}


def derivatives(function, point, way):
    """Of each kind: forward, both twice, each over the other, of a batch, and a third."""

    def scalar(xs):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(jax.jit(function)(*xs)))

    def forward(f):
        return lambda xs: jax.jvp(f, (xs,), (way,))[1]

    def reverse(f):
        return lambda xs: sum(map(jnp.vdot, jax.grad(f)(xs), way))

    batch = jax.tree.map(lambda x, y: jnp.stack([x, y]), point, way)
    return [
        forward(scalar)(point),
        forward(forward(scalar))(point),
        jax.grad(reverse(scalar))(point),
        jax.grad(forward(scalar))(point),
        forward(jax.grad(scalar))(point),
        jax.jvp(jax.vmap(scalar), (batch,), (batch,))[1],
        reverse(reverse(reverse(scalar)))(point),
    ]


def random(shapes, seed):
    rng = np.random.default_rng(seed)
    return [0.5 * rng.standard_normal(shape, "f") for shape in shapes]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.sampled
@pytest.mark.slow
def test_each_kind_of_derivative(op, backend):
    ours, plain, shapes = OPS[op]
    got, want = (
        jax.jit(functools.partial(derivatives, x))(random(shapes, 0), random(shapes, 1))
        for x in (functools.partial(ours, backend=backend), plain)
    )
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-4 * abs(y).max())


@pytest.mark.parametrize("op", OPS)
@pytest.mark.sampled
def test_second_derivatives_through_a_loop(op, backend):
    """One call is differentiated twice, and the other only by the outer derivative."""
    ours, plain, shapes = OPS[op]

    def second(function, point, way):
        def scaled(scale, xs):
            return jax.tree.leaves(function(scale * xs[0], *xs[1:]))[-1]

        def total(scale, xs):
            def step(carry, fixed):
                return jnp.sin(scaled(carry, xs) + scaled(fixed, xs)).mean(), None

            return jax.lax.scan(step, scale, jnp.array([0.5, 1.5]))[0]

        return jax.jvp(functools.partial(jax.grad(total), 1.0), (point,), (way,))[1]

    got, want = (
        jax.jit(functools.partial(second, x))(random(shapes, 0), random(shapes, 1))
        for x in (functools.partial(ours, backend=backend), plain)
    )
    np.testing.assert_allclose(got, want, rtol=2e-3)


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
@pytest.mark.sampled
def test_rounding_is_not_differentiated(format, backend):
    _, plain, shapes = OPS["linear"]
    ours = functools.partial(sunformer.linear, products=(format,) * 3, backend=backend)
    got, want = (jax.jvp(x, random(shapes, 0), random(shapes, 1))[1] for x in (ours, plain))
    np.testing.assert_allclose(got, want, atol=0.02)


def test_float8_refuses():
    ours = functools.partial(sunformer.linear, products=("float8",) * 3)
    with pytest.raises(NotImplementedError, match="float8"):
        jax.jvp(ours, *(random(OPS["linear"][2], seed) for seed in (0, 1)))


@pytest.mark.slow
def test_a_whole_model_has_a_hessian():
    a = from_scratch(ModelConfig(layers=1, width=16, heads=2, vocab_size=9, remat=True))
    model, tokens = Transformer(a, rngs=nnx.Rngs(0)), jnp.arange(8)[None]

    def loss(scale):
        return jax.tree.map(lambda x: scale * x, model).cross_entropy(
            tokens, tokens + 1, jnp.ones((1, 8))
        )[0]

    low, slope, high = np.array(list(map(jax.jit(jax.grad(loss)), (2.99, 3.0, 3.01))))
    np.testing.assert_allclose(jax.jit(jax.jacfwd(loss))(3.0), slope, rtol=1e-4)
    np.testing.assert_allclose(jax.jit(jax.hessian(loss))(3.0), (high - low) / 0.02, rtol=1e-2)
