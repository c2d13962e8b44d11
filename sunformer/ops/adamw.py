"""Fused AdamW, which updates many leaves at a time in one kernel."""

import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sunformer.ops import native
from sunformer.ops.clip_and_skip import ClipAndSkip, with_clip_and_skip
from sunformer.ops.dispatch import NATIVE, XLA, Backend, Delegate, Kernels, choose, delegate
from sunformer.ops.sharding import is_on_one_device, vary_like
from sunformer.trees import Function, Tree

# XLA's fusion pass is slow on a call that overwrites thousands of arrays.
_LEAVES_PER_CALL = 32
State: TypeAlias = optax.ScaleByAdamState


class _Step(NamedTuple):
    learning_rate: jax.Array | float
    b1: float
    b2: float
    eps: float
    weight_decay: jax.Array | float
    decays: Tree  # whether each leaf does, or a factor of its decay
    grad_scale: jax.Array | float
    skip: jax.Array | bool


def fused_adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Tree = None,
    backend: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Returns `optax.adamw` as one fused pass, with float32 moments and updates.

    In `mask`, a number in place of True multiplies that leaf's weight decay.

    Its state is Adam's alone. Directly inside `ring_sharded`, `with_loss_scaling` or `with_policy`,
    that pass also clips and skips. The native kernel needs one device's arrays, so with several
    devices "auto" uses it only inside `shard_map` or `pmap`.
    """
    Backend.named(backend, "adamw")  # a bad name fails here, and not at the first step
    adam = optax.scale_by_adam(b1, b2, eps)

    def update(
        grads: Tree,
        state: State,
        params: Tree = None,
        *,
        grad_scale: jax.Array | None = None,
        skip: jax.Array | None = None,
        **_: object,
    ) -> tuple[Tree, State]:
        if params is None:
            raise ValueError("fused_adamw needs the weights: call update(grads, state, params)")
        rate, decay = (x(state.count) if callable(x) else x for x in (learning_rate, weight_decay))
        jax.tree.map(_require_alike, grads, state.mu, params)
        chosen = mask(params) if callable(mask) else mask
        decays = jax.tree.broadcast(True if mask is None else chosen, params)
        scale = 1.0 if grad_scale is None else grad_scale
        step = _Step(rate, b1, b2, eps, decay, decays, scale, False if skip is None else skip)
        arrays = optax.tree.cast(grads, jnp.float32), state, optax.tree.cast(params, jnp.float32)
        if run := delegate("adamw", backend):
            return _clipped_and_skipped(functools.partial(_leaf_by_leaf, run), step, *arrays)
        choice = choose("adamw", backend, among=[NATIVE] if is_on_one_device() else [])
        arrays = vary_like(arrays, arrays) if NATIVE in choice.backends else arrays
        return choice.run(lambda kernels, *x: kernels.forward(step, *x), *arrays)

    return ClipAndSkip(lambda params: adam.init(optax.tree.cast(params, jnp.float32)), update)


def _require_alike(gradient: jax.Array, moment: jax.Array, weight: jax.Array) -> None:
    shape = jnp.shape(weight)
    if not shape == jnp.shape(gradient) == moment.shape:
        raise ValueError(
            f"a weight of shape {shape} has a gradient of {jnp.shape(gradient)} and moments of "
            f"{moment.shape}"
        )


def _clipped_and_skipped(
    update: Function, step: _Step, *arrays: Tree
) -> tuple[Tree, optax.OptState]:
    """Runs a plain `update` with the step's gradient scale and skip flag applied around it."""
    plain = optax.GradientTransformation(optax.init_empty_state, functools.partial(update, step))
    return with_clip_and_skip(plain).update(*arrays, grad_scale=step.grad_scale, skip=step.skip)


def _reference(step: _Step, grads: Tree, state: State, params: Tree) -> tuple[Tree, optax.OptState]:
    def of_leaf(move: jax.Array, weight: jax.Array, decays: float) -> jax.Array:
        decay = step.weight_decay * decays
        return -step.learning_rate * (move + decay * weight if decays else move)

    moves, new = optax.scale_by_adam(step.b1, step.b2, step.eps).update(grads, state)
    return jax.tree.map(of_leaf, moves, params, step.decays), new


def _leaf_by_leaf(
    run: Delegate, step: _Step, grads: Tree, state: State, params: Tree
) -> tuple[Tree, State]:
    """Returns the updates and the new state, from a user's back end called on each leaf."""

    def of_leaf(decays: float, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        settings = {"learning_rate": step.learning_rate, "b1": step.b1, "b2": step.b2}
        settings |= {"eps": step.eps, "weight_decay": step.weight_decay * decays if decays else 0.0}
        return run(arrays[:3], *arrays, count, **settings)

    count = optax.safe_increment(state.count)
    outputs = jax.tree.map(of_leaf, step.decays, grads, state.mu, state.nu, params)
    updates, mu, nu = jax.tree.transpose(jax.tree.structure(params), None, outputs)
    return updates, State(count, mu, nu)


def _on_native(step: _Step, grads: Tree, state: State, params: Tree) -> tuple[Tree, State]:
    rate, b1, b2, eps, decay, decays, grad_scale, skip = step
    count = optax.safe_increment(state.count)
    corrections = 1 / (1 - b1**count), 1 / (1 - b2**count)
    scalars = b1, b2, 1 - b1, 1 - b2, eps, decay, rate, *corrections, grad_scale, skip
    settings = jnp.array(scalars, jnp.float32)
    updates, mu, nu = _call(settings, decays, grads, state.mu, state.nu, params)
    return updates, State(jnp.where(skip, state.count, count), mu, nu)


def _call(settings: jax.Array, decays: Tree, *trees: Tree) -> list[Tree]:
    """Runs the kernel on gradients, moments and weights, and returns updates and new moments.

    The results overwrite the moments, and the gradients too unless those are flat.
    """
    # XLA copies an array that is reshaped and then overwritten. Inside `shard_map` the moments have
    # usually just lost a device axis, so it is put back, and the two reshapes cancel.
    axis = (1,) if jax.sharding.get_abstract_mesh().manual_axes else ()
    moments = jax.tree.map(lambda x: x.reshape(axis + x.shape), trees[1:3])
    columns = [jax.tree.leaves(x) for x in (decays, trees[0], *moments, trees[3])]
    outputs: tuple[list[jax.Array], ...] = [], [], []
    for start in range(0, len(columns[0]), _LEAVES_PER_CALL):
        decayed, grads, mu, nu, weights = (x[start : start + _LEAVES_PER_CALL] for x in columns)
        written = [*grads, *mu, *nu]
        # A ring's flat shard has just been reshaped too, so its update is better written apart.
        is_shard = [bool(axis) and x.size == max(x.shape, default=1) for x in grads]
        in_place = [i for i in range(len(written)) if i >= len(grads) or not is_shard[i]]
        results = native.call(
            "SunformerAdamW",
            [settings, *written, *weights],
            {str(i): x for i, x in enumerate(written)},
            {i + 1: i for i in in_place},
            decays=np.array(decayed, np.float32),
        )
        flat = iter(vary_like(list(results.values()), written))
        for leaves in outputs:
            leaves.extend(next(flat).reshape(x.shape) for x in grads)
    return [jax.tree.unflatten(jax.tree.structure(trees[0]), leaves) for leaves in outputs]


XLA.register("adamw", Kernels(functools.partial(_clipped_and_skipped, _reference)))
NATIVE.register("adamw", Kernels(_on_native))
