"""How a loss function gets its scales."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import sunformer
from sunformer.precision.observers import Scale

PARAMS, X = {"mlp": {"kernel": jnp.ones((1, 1))}}, jnp.full((1, 1), 3.0)


def loss(params, x, by_branch, factor=1):
    def mlp(x):
        return sunformer.Format().linear(x, params["mlp"]["kernel"], scale=by_branch["mlp"])

    is_training = isinstance(by_branch["mlp"], Scale)
    return factor * sunformer.branch(mlp, by_branch["mlp"] if is_training else None)(x).sum()


@functools.wraps(loss)
def takes_the_keyword_itself(*args, scales):
    return loss(*args, scales)


def supplying_a_factor(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, 1, **kwargs))


FORMS = {
    "any name": loss,
    "any name, jitted": jax.jit(loss),
    "any name, partial": functools.partial(loss, factor=1),
    "any name, default": lambda p, x, s=None: loss(p, x, s),
    "any name, other keywords": lambda p, x, s, **_: loss(p, x, s),
    "*args": lambda *args: loss(*args),
    "keyword only": lambda p, x, *, scales: loss(p, x, scales),
    "after a default": lambda p, x, factor=1, scales=None: loss(p, x, scales, factor),
    "**kwargs": lambda p, x, factor=1, **kwargs: loss(p, x, kwargs["scales"], factor),
    "*args and **kwargs": lambda *args, **kwargs: loss(*args, kwargs["scales"]),
    "a decorator's keyword": takes_the_keyword_itself,
    "a decorator's argument": supplying_a_factor(lambda p, x, f, scales=None: loss(p, x, scales)),
}


def scales_of(**options):
    optimizer = sunformer.with_loss_scaling(optax.sgd(1), **options)
    return optimizer.scales(optimizer.init(PARAMS))


@pytest.mark.parametrize("form", FORMS)
def test_the_scales_reach_the_loss(form):
    differentiate = jax.jit(sunformer.value_and_grad(FORMS[form]))
    value, grads, _ = differentiate(PARAMS, scales_of(branches=["mlp"]), X)
    assert (value, grads["mlp"]["kernel"].item()) == (3, 3)


@pytest.mark.parametrize("form", ["any name", "after a default"])
def test_calibration_calls_the_loss_in_the_same_way(form):
    found = sunformer.calibrate(FORMS[form], PARAMS, [1e5 * X], layers=["mlp"])
    assert found.promoted["mlp"].startswith("input up to 2^19")


def test_the_callers_own_arguments_pass_through():
    differentiate = sunformer.value_and_grad(loss)
    assert differentiate(PARAMS, scales_of(branches=["mlp"]), X, factor=2)[0] == 6
    differentiate = sunformer.value_and_grad(FORMS["after a default"])
    assert differentiate(PARAMS, scales_of(branches=["mlp"]), X, 2)[0] == 6


def test_without_branches_nothing_is_added():
    def count(params, *args, **kwargs):
        return params["mlp"]["kernel"].sum() * (len(args) + len(kwargs))

    assert sunformer.value_and_grad(count)(PARAMS, scales_of(), X)[0] == 1
