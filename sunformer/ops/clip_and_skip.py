"""Optimizers that clip and skip in their own pass over memory, and an adapter for all others."""

import jax
import optax

from sunformer.trees import Tree, select


class ClipAndSkip(optax.GradientTransformationExtraArgs):
    """An optimizer whose `update` also takes the scalars `grad_scale` and `skip`, or None.

    `grad_scale` multiplies the gradients. Where `skip` is true, the updates are 0 and the state of
    the optimizer proper is unchanged.
    """


def with_clip_and_skip(inner: optax.GradientTransformation) -> ClipAndSkip:
    """Wraps any optax optimizer as a `ClipAndSkip`, unless it is one already."""
    if isinstance(inner, ClipAndSkip):
        return inner
    optimizer = optax.with_extra_args_support(inner)

    def update(
        grads: Tree,
        state: optax.OptState,
        params: Tree = None,
        *,
        grad_scale: jax.Array | None = None,
        skip: jax.Array | None = None,
        **extra: Tree,
    ) -> tuple[Tree, optax.OptState]:
        grads = grads if grad_scale is None else optax.tree.scale(grad_scale, grads)
        updates, new_state = optimizer.update(grads, state, params, **extra)
        if skip is None:
            return updates, new_state
        return select(skip, (optax.tree.zeros_like(updates), state), (updates, new_state))

    return ClipAndSkip(optimizer.init, update)
