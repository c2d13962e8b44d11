"""A trainer's state as named NumPy arrays, which do not depend on the mesh or the collective.

  weights/PARAMETER     float32 master weights
  working/PARAMETER     the working copy, where it is narrow
  mu/PARAMETER, nu/PARAMETER, count      Adam's state
  scaling/FIELD         the loss scales, their counters and their rule's state

The step is the data position and the random state, since a batch depends on the seed and the step.
"""

from typing import Any

import jax
import numpy as np
import optax

from sunformer.parallel.mesh import on_host
from sunformer.precision.master import master_weights
from sunformer.precision.scaling import own_state
from sunformer.training.step import State, Trainer
from sunformer.trees import Tree, by_name, map_named

Arrays = dict[str, np.ndarray]


def scaling_identity(trainer: Trainer) -> dict[str, Any]:
    """What must be unchanged for saved scales to keep their meaning."""
    return {
        "mode": trainer.scaling.mode,
        "names": trainer.scaling.layout.names(),
        "rule": trainer.config.precision.rule,
        "policy": trainer.policy.to_json(),
    }


def to_arrays(trainer: Trainer, state: State) -> Arrays:
    """Every process must call this. The arrays are copies, since the next step reuses the state."""
    params, whole = (
        trainer.placement.whole_weights(state.params),
        trainer.placement.whole_state(state),
    )
    adam = optax.tree.get(whole, "ScaleByAdamState")
    with on_host():
        weights = master_weights(whole, params)
    groups = {
        "weights": weights,
        "working": jax.tree.map(lambda x: None if x.dtype == np.float32 else x, params),
        **adam._asdict(),
        "scaling": own_state(whole),
    }
    return {name: np.asarray(x) for name, x in by_name(groups).items()}


def group(arrays: Arrays, prefix: str, like: Tree) -> Tree:
    return map_named(lambda name, _: arrays[f"{prefix}/{name}"], like)


def from_arrays(trainer: Trainer, arrays: Arrays, identity: dict[str, Any]) -> State:
    """The state on the trainer's mesh. Under another policy, rule or mode, scales start afresh."""
    weights = group(arrays, "weights", trainer.shapes)
    with on_host():
        whole, cast = trainer.scaling.init(weights), trainer.policy.cast(weights)
    moments = {name: group(arrays, name, weights) for name in ("mu", "nu")}
    inner_state = optax.tree.set(whole.inner_state, count=arrays["count"], **moments)
    if identity == scaling_identity(trainer):
        whole = group(arrays, "scaling", own_state(whole))
    whole = whole._replace(inner_state=inner_state, skipped_steps=arrays["scaling/skipped_steps"])

    def working(name: str, cast: jax.Array) -> Any:
        # Adding a float32 update can leave a weight near 0 a rounding away from its master's copy.
        saved = arrays.get(f"working/{name}", cast)
        return saved if saved.dtype == cast.dtype else cast

    return trainer.placement.place_state(map_named(working, cast), whole)
