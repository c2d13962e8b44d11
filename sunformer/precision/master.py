"""A policy as an optax transformation: float32 master weights behind a narrow working copy."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from sunformer.ops.clip_and_skip import ClipAndSkip, with_clip_and_skip
from sunformer.precision.policy import Policy, is_floating, layer_of, nameable_layers
from sunformer.trees import Params, Tree, by_name, map_named

_State = TypeVar("_State")


class PolicyState(NamedTuple):
    master: Params  # None where the working copy is float32, and so its own master
    inner_state: optax.OptState


def upcast(tree: Tree) -> Tree:
    """Casts a tree's floating-point leaves to float32."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32) if is_floating(x) else x, tree)


def _is_absent(master: object) -> bool:
    return master is None or isinstance(master, optax.MaskedNode)


def master_weights(state: optax.OptState, params: Params) -> Params:
    """Returns the float32 master weights of `params`, from an unsharded `with_policy` state."""

    def choose(master: jax.Array, x: jax.Array) -> jax.Array:
        if _is_absent(master):
            return x
        if jnp.shape(master) != jnp.shape(x):
            raise ValueError(
                f"a weight of shape {jnp.shape(x)} has a master of {jnp.shape(master)}; if the "
                "state is a ring's, pass optimizer.unshard_state(state, params)"
            )
        return master

    masters = find_state(state, PolicyState).master
    return upcast(jax.tree.map(choose, masters, params, is_leaf=_is_absent))


def shift_masters(state: optax.OptState, offsets: Params) -> optax.OptState:
    """Adds `offsets` to any master weights in `state`, for a caller that moves the weights so."""

    def add(master: Tree, offset: jax.Array) -> Tree:
        return master if _is_absent(master) else master + offset

    def shift(x: Tree) -> Tree:
        if not isinstance(x, PolicyState):
            return x
        return x._replace(master=jax.tree.map(add, x.master, offsets, is_leaf=_is_absent))

    return jax.tree.map(shift, state, is_leaf=lambda x: isinstance(x, PolicyState))


def find_states(state: optax.OptState, kind: type[_State]) -> list[_State]:
    return [x for x in jax.tree.leaves(state, lambda x: isinstance(x, kind)) if isinstance(x, kind)]


def find_state(state: optax.OptState, kind: type[_State]) -> _State:
    states = find_states(state, kind)
    if len(states) != 1:
        raise ValueError(
            f"the optimizer's state must hold one {kind.__name__}, and has {len(states)}"
        )
    return states[0]


def with_policy(
    inner: optax.GradientTransformation,
    policy: Policy | str,
    *,
    layers: Iterable[str] = (),
    keep_masters: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on float32 master weights, and keeps `params` equal to their rounded copy.

    Call `init` with the float32 weights, then train on `policy.cast(params)`. Updates are float32.

    Args:
      inner: sees float32 gradients and weights, so its state is float32. It must hold every
        transformation that changes the update, or the masters and the weights drift apart.
      policy: a `Policy`, a preset's name or a file.
      layers: paths of layers with no parameters, which patterns may name too.
      keep_masters: keeps them for float32 weights too. An update is then always the master
        minus the working copy, so it corrects any error in applying the last one (error feedback).
    """
    rules = policy if isinstance(policy, Policy) else Policy.load(policy)
    optimizer, extra_layers = with_clip_and_skip(inner), list(layers)

    def select_masters(weights: Params) -> Params:
        def keep(name: str, x: jax.Array) -> jax.Array | None:
            return x if keep_masters or rules.format(layer_of(name)).weights != "float32" else None

        return map_named(keep, weights)

    def init(params: Params) -> PolicyState:
        rules.resolve([*nameable_layers(by_name(params)), *extra_layers])
        weights = upcast(params)
        return PolicyState(jax.tree.map(jnp.copy, select_masters(weights)), optimizer.init(weights))

    def update(
        grads: Params, state: PolicyState, params: Params = None, **extra: Tree
    ) -> tuple[Params, PolicyState]:
        if params is None:
            raise ValueError("with_policy needs the weights: call update(grads, state, params)")
        before = master_weights(state, params)
        steps, inner_state = optimizer.update(upcast(grads), state.inner_state, before, **extra)
        after = optax.apply_updates(before, steps)
        masters = select_masters(after)
        skip = False if extra.get("skip") is None else extra["skip"]
        updates = jax.tree.map(
            lambda step, master, new, old: (
                step if master is None else jnp.where(skip, 0, new - old)
            ),
            *(steps, masters, upcast(rules.cast(after)), upcast(params)),
        )
        return updates, PolicyState(masters, inner_state)

    return ClipAndSkip(init, update)
