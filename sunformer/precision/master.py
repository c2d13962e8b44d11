"""A policy as an optax transformation: float32 master weights behind a narrow working copy."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sunformer.ops.steering import Steerable, steerable
from sunformer.precision.policy import Policy, layer_of, layers_of
from sunformer.trees import Tree, map_named


class PolicyState(NamedTuple):
    master: Tree  # None where the working copy is float32, and so its own master
    inner_state: optax.OptState


def widen(tree: Tree) -> Tree:
    """A float32 view of the floating-point leaves."""

    def wide(x: Any) -> Any:
        floating = jnp.issubdtype(jnp.result_type(x), jnp.floating)
        return jnp.asarray(x, jnp.float32) if floating else x

    return jax.tree.map(wide, tree)


def master_weights(state: optax.OptState, params: Tree) -> Tree:
    """The float32 weights behind `params`, from an unsharded state that has `with_policy`'s."""

    def is_absent(master: Any) -> bool:
        return master is None or isinstance(master, optax.MaskedNode)

    def choose(master: Any, x: Any) -> Any:
        if is_absent(master):
            return x
        if jnp.shape(master) != jnp.shape(x):
            raise ValueError(
                f"a weight of shape {jnp.shape(x)} has a master of {jnp.shape(master)}; if the "
                "state is a ring's, pass optimizer.unshard_state(state, params)"
            )
        return master

    return widen(
        jax.tree.map(choose, find_state(state, PolicyState).master, params, is_leaf=is_absent)
    )


def find_states(state: optax.OptState, kind: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(state, lambda x: isinstance(x, kind)) if isinstance(x, kind)]


def find_state(state: optax.OptState, kind: Any) -> Any:
    found = find_states(state, kind)
    if len(found) != 1:
        raise ValueError(
            f"the optimizer's state must hold one {kind.__name__}, and has {len(found)}"
        )
    return found[0]


def with_policy(
    inner: optax.GradientTransformation, policy: Policy | str, *, layers: Iterable[str] = ()
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on float32 master weights, and keeps `params` equal to their rounded copy.

    Call `init` with the float32 weights, then train on `policy.cast(params)`. Updates are float32.

    Args:
      inner: sees float32 gradients and weights, so its state is float32. It must hold every
        transformation that changes the update, or the masters and the weights drift apart.
      policy: a `Policy`, a preset's name or a file.
      layers: paths of layers with no parameters, which patterns may name too.
    """
    rules = policy if isinstance(policy, Policy) else Policy.load(policy)
    optimizer, extra_layers = steerable(inner), list(layers)

    def where_narrow(weights: Tree) -> Tree:
        def keep(name: str, x: jax.Array) -> jax.Array | None:
            return None if rules.format(layer_of(name)).weights == "float32" else x

        return map_named(keep, weights)

    def init(params: Tree) -> PolicyState:
        rules.resolve([*layers_of(params), *extra_layers])
        wide = widen(params)
        return PolicyState(jax.tree.map(jnp.copy, where_narrow(wide)), optimizer.init(wide))

    def update(
        grads: Tree, state: PolicyState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, PolicyState]:
        if params is None:
            raise ValueError("with_policy needs the weights: call update(grads, state, params)")
        before = master_weights(state, params)
        steps, inner_state = optimizer.update(widen(grads), state.inner_state, before, **extra)
        after = optax.apply_updates(before, steps)
        masters = where_narrow(after)
        skip = False if extra.get("skip") is None else extra["skip"]
        updates = jax.tree.map(
            lambda step, master, new, old: (
                step if master is None else jnp.where(skip, 0, new - old)
            ),
            *(steps, masters, widen(rules.cast(after)), widen(params)),
        )
        return updates, PolicyState(masters, inner_state)

    return Steerable(init, update)
