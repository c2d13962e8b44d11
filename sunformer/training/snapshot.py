"""Converts a run's state to and from a checkpoint's NumPy arrays, which are the same on any mesh.

  weights/PARAMETER     float32 master weights, and frozen ones that no base model holds
  working/PARAMETER     the working copy, where it or the updates sent for it are in low precision
  optimizer/PATH        the update rule's state, as one device would have it
  average/weights/PARAMETER, average/steps    with optimizer.ema_decay
  scaling/FIELD         the loss scales, their counters and their rule's state

The step is the data position and the random state, since a batch depends on the seed and the step.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.checkpoints.arrays import Arrays, require_weights, shape_difference, weights_in
from sunformer.errors import UserError
from sunformer.ops.frozen_weights import Int8Blocks, dequantize
from sunformer.parallel.mesh import is_key, on_host
from sunformer.precision.master import master_weights
from sunformer.precision.scaling import scaling_state
from sunformer.training.averaging import AveragedState
from sunformer.training.state import StateSharding, TrainState
from sunformer.training.trainer import Trainer
from sunformer.trees import OptState, Tree, by_name, map_named


def to_arrays(
    trainer: Trainer, state: TrainState, *, with_frozen: Collection[str] | None = None
) -> Arrays:
    """Returns a state on the host, as whole arrays by name. Every process must call this.

    On a CPU they may be views. `with_frozen` names the frozen weights to include; by default, all.
    """
    sharding = trainer.sharding
    params = sharding.unshard_weights(state.params)
    scaled = trainer.unshard_optimizer(state)
    with on_host():
        weights = master_weights(scaled, params)
    rule_state = scaled.inner_state.inner_state  # inside the loss scaling and the policy
    average = None
    if isinstance(rule_state, AveragedState):
        average, rule_state = rule_state
    groups = {
        "weights": weights,
        "working": jax.tree.map(lambda x: x if _has_master(sharding, x) else None, params),
        "optimizer": rule_state,
        "average": average,
        "scaling": scaling_state(scaled),
    }
    return _as_arrays(groups) | _as_arrays({"weights": _frozen(sharding, state, with_frozen)})


def whole_weights(trainer: Trainer, state: TrainState) -> Arrays:
    """Returns copies of the whole float32 weights, by path. Every process must call this."""
    sharding = trainer.sharding
    params = sharding.unshard_weights(state.params)
    if any(_has_master(sharding, x) for x in jax.tree.leaves(params)):
        scaled = trainer.unshard_optimizer(state)
        with on_host():
            params = master_weights(scaled, params)
    whole = by_name(params) | _frozen(sharding, state, None)
    return {name: np.array(x, np.float32) for name, x in whole.items()}


def _frozen(
    sharding: StateSharding, state: TrainState, names: Collection[str] | None
) -> dict[str, jax.Array]:
    """Returns those frozen weights, or all, whole and in float32."""
    frozen = by_name(state.frozen, is_leaf=lambda x: isinstance(x, Int8Blocks))
    kept = {k: x for k, x in frozen.items() if names is None or k in names}
    with on_host():
        return {k: dequantize(x) for k, x in sharding.unshard_weights(kept).items()}


def _has_master(sharding: StateSharding, working: np.ndarray | jax.Array) -> bool:
    return working.dtype != np.float32 or sharding.optimizer.keeps_masters


def _as_arrays(tree: Tree) -> Arrays:
    """Flattens a tree by name, with RNG keys as bits and no empty array, which Orbax refuses."""
    leaves = {k: jax.random.key_data(x) if is_key(x) else x for k, x in by_name(tree).items()}
    return {name: np.asarray(x) for name, x in leaves.items() if np.size(x)}


def group(arrays: Arrays, prefix: str, like: Tree) -> Tree:
    """Rebuilds a tree shaped as `like` from the arrays whose names start with `prefix`."""

    def read(name: str, x: Tree) -> Tree:
        if is_key(x):
            return jax.random.wrap_key_data(jnp.asarray(arrays[name]), impl=jax.random.key_impl(x))
        return arrays[name] if np.size(x) else x

    return map_named(read, {prefix: like})[prefix]


def from_arrays(trainer: Trainer, arrays: Arrays, *, keep_scales: bool = True) -> TrainState:
    """Shards a checkpoint's arrays into a state. Keep loss scales only if they mean the same."""
    sharding = trainer.sharding
    policy = trainer.model_def.policy
    require_weights(weights_in(arrays), sharding.layout.shapes)
    weights, frozen = (group(arrays, "weights", x) for x in (sharding.shapes, sharding.frozen))
    with on_host():
        scaled, cast = sharding.optimizer.scaling.init(weights), policy.cast(weights)
    mastered = scaled.inner_state
    mastered = mastered._replace(inner_state=_rule_state(arrays, mastered.inner_state))
    if keep_scales:
        scaled = group(arrays, "scaling", scaling_state(scaled))
    scaled = scaled._replace(inner_state=mastered, skipped_steps=arrays["scaling/skipped_steps"])

    def working(name: str, cast: jax.Array) -> np.ndarray | jax.Array:
        # Adding a float32 update can leave a weight near 0 a rounding away from its master's copy.
        saved = arrays.get(f"working/{name}", cast)
        return saved if saved.dtype == cast.dtype and _has_master(sharding, cast) else cast

    frozen = map_named(trainer.model_def.to_stored, frozen)
    return trainer.shard_state(map_named(working, cast), scaled, frozen)


def _rule_state(arrays: Arrays, fresh: OptState) -> OptState:
    """Reads the update rule's state. An average that the checkpoint lacks begins now."""
    if not isinstance(fresh, AveragedState):
        _require_fit(arrays, fresh)
        return group(arrays, "optimizer", fresh)
    has_average = "average/steps" in arrays
    average = group(arrays, "average", fresh.average) if has_average else fresh.average
    return AveragedState(average, _rule_state(arrays, fresh.inner_state))


def _require_fit(arrays: Arrays, state: OptState) -> None:
    saved = {k: x for k, x in arrays.items() if k.partition("/")[0] == "optimizer"}
    wanted = {k: x.shape for k, x in _as_arrays({"optimizer": state}).items()}
    if difference := shape_difference(saved, wanted):
        raise UserError(
            f"the checkpoint holds another optimizer's state: {difference}. Resume with the "
            "optimizer that the run began with, or start a new workdir from its weights, with "
            "model.pretrained set to this one"
        )
