"""Muon for a model's hidden matrices, with fused AdamW for the rest."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from sunformer.ops import newton_schulz
from sunformer.ops.adamw import fused_adamw
from sunformer.ops.clip_and_skip import ClipAndSkip
from sunformer.trees import Params, Tree, by_name, map_named

Named: TypeAlias = dict[str, jax.Array]  # by a parameter's path
OfMatrices: TypeAlias = Callable[[list[jax.Array]], list[jax.Array]]
# Applies such a function to whole matrices, of which the caller has only this device's shards.
MapMatrices: TypeAlias = Callable[[OfMatrices, Named], Named]

_NOT_HIDDEN = re.compile(r"embed|(^|[/_])head/|bias$")
_ADAM_RMS = 0.2  # of its usual update. Muon's is scaled to that, so that one rate serves both.


class MuonState(NamedTuple):
    adam: optax.ScaleByAdamState  # of the other parameters. Its count is also Muon's.
    momentum: Named


def is_hidden_matrix(name: str, rank: int) -> bool:
    """Returns whether a parameter is a matrix, and by its path neither an embedding nor a head."""
    return rank == 2 and not _NOT_HIDDEN.search(name)


def _map_unsharded(function: OfMatrices, matrices: Named) -> Named:
    return dict(zip(matrices, function(list(matrices.values())), strict=True))


def muon(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    *,
    momentum: float = 0.95,
    weight_decay: float = 0.0,
    mask: Tree = None,
    is_matrix: Callable[[str, int], bool] = is_hidden_matrix,
    dtype: str = "float32",
    backend: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Returns Muon with Nesterov momentum for hidden matrices, and AdamW for the other parameters.

    An m x n matrix's update is scaled by 0.2 sqrt(max(m, n)), to about the size of Adam's. Inside
    `ring_sharded`, each of N devices holds 1/N of the state and orthogonalizes 1/N of the matrices.

    Args:
      b1, b2: Adam's.
      weight_decay, mask: as for `fused_adamw`, of both parts.
      is_matrix: says from a parameter's path and rank whether Muon takes it. Leading axes stack
        matrices.
      dtype: of the Newton-Schulz matmuls: "float32", or "bfloat16", which suits an accelerator.
      backend: "xla", or "auto" for the native kernels on a CPU.
    """
    if dtype not in newton_schulz.DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(newton_schulz.DTYPES)}; got {dtype!r}")
    if backend not in ("auto", "xla"):
        raise ValueError(f"backend must be auto or xla, got {backend!r}")

    def split(tree: Params) -> tuple[Named, Named]:
        """Returns the matrices and the other leaves, in float32."""
        leaves = by_name(optax.tree.cast(tree, jnp.float32))
        matrices = {name: x for name, x in leaves.items() if is_matrix(name, jnp.ndim(x))}
        return matrices, {name: x for name, x in leaves.items() if name not in matrices}

    def directions_of(matrices: list[jax.Array]) -> list[jax.Array]:
        orthogonal = newton_schulz.orthogonalize(matrices, dtype, backend)
        return [_ADAM_RMS * math.sqrt(max(x.shape[-2:])) * x for x in orthogonal]

    def init(params: Params) -> MuonState:
        matrices, others = split(params)
        return MuonState(fused_adamw(learning_rate).init(others), optax.tree.zeros_like(matrices))

    def update(
        grads: Params,
        state: MuonState,
        params: Params = None,
        *,
        grad_scale: jax.Array | None = None,
        skip: jax.Array | None = None,
        map_matrices: MapMatrices = _map_unsharded,
        **_: object,
    ) -> tuple[Params, MuonState]:
        if params is None:
            raise ValueError("muon needs the weights: call update(grads, state, params)")
        matrix_grads, other_grads = split(grads)
        matrices, others = split(params)
        chosen = mask(params) if callable(mask) else mask
        decays = by_name(jax.tree.broadcast(True if mask is None else chosen, params))

        other_decays = {name: decays[name] for name in others}
        adam = fused_adamw(
            learning_rate, b1, b2, weight_decay=weight_decay, mask=other_decays, backend=backend
        )
        updates, adam_state = adam.update(
            other_grads, state.adam, others, grad_scale=grad_scale, skip=skip
        )

        count = state.adam.count
        rate = learning_rate(count) if callable(learning_rate) else learning_rate
        is_skipped = False if skip is None else skip
        gradient_share = (1 - momentum) * (1.0 if grad_scale is None else grad_scale)
        # Nesterov's look-ahead, with each term's bias corrected as in optax.
        of_momentum = momentum / (1 - momentum ** (count + 2))
        of_gradient = gradient_share / (1 - momentum ** (count + 1))
        momenta, look_aheads = Named(), Named()
        for name, gradient in matrix_grads.items():
            before = state.momentum[name]
            after = momentum * before + gradient_share * gradient
            momenta[name] = jnp.where(is_skipped, before, after)
            look_aheads[name] = of_momentum * momenta[name] + of_gradient * gradient
        for name, direction in map_matrices(directions_of, look_aheads).items():
            step = direction + weight_decay * decays[name] * matrices[name]
            updates[name] = jnp.where(is_skipped, 0, -rate * step)
        return map_named(lambda name, _: updates[name], grads), MuonState(adam_state, momenta)

    return ClipAndSkip(init, update)
