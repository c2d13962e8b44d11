"""Converts a run's state to and from a checkpoint's NumPy arrays, which are the same on any mesh.

  weights/PARAMETER     float32 master weights, and frozen ones that no base model holds
  working/PARAMETER     the working copy, where it or the updates sent for it are in low precision
  optimizer/PATH        the update rule's state, as one device would have it
  average/weights/PARAMETER, average/steps    with optimizer.ema_decay
  scaling/FIELD         the loss scales, their counters and their rule's state
  exchange/PATH         the state of a user's collective, with an entry for each device

With local steps, weights/ are the shared weights, and the others are each group's:

  groups/N/...          those above, and correction/PARAMETER, which its weights have yet to get
  outer/FIELD/PARAMETER the outer optimizer's momentum, and what it has yet to send

The step is the data position and the random state, since a batch depends on the seed and the step.
"""

import collections
import logging
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.checkpoints.arrays import Arrays, require_weights, shape_difference, weights_in
from sunformer.errors import UserError
from sunformer.ops.frozen_weights import Int8Blocks, dequantize
from sunformer.parallel.mesh import is_key, on_host
from sunformer.parallel.outer_loop import OuterState, OwnedState
from sunformer.precision.master import master_weights
from sunformer.precision.scaling import scaling_state
from sunformer.training import group_states
from sunformer.training.averaging import AveragedState
from sunformer.training.state import Replica, StateSharding, TrainState
from sunformer.training.trainer import Trainer
from sunformer.trees import OptState, Params, Tree, by_name, map_named

log = logging.getLogger("sunformer")


def to_arrays(
    trainer: Trainer, state: TrainState, *, with_frozen: Collection[str] | None = None
) -> Arrays:
    """Returns a state on the host, as whole arrays by name. Every process must call this.

    On a CPU they may be views. `with_frozen` names the frozen weights to include; by default, all.
    With local steps, only rank 0 gets the groups' own arrays.
    """
    trained = _of_groups if trainer.sharding.by_group else _of_replica
    frozen = _frozen(trainer.sharding, state, with_frozen)
    return trained(trainer, state) | _as_arrays({"weights": frozen})


def _of_replica(trainer: Trainer, state: TrainState) -> Arrays:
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
        "exchange": sharding.entries(state.optimizer.exchange_state),
    }
    return _as_arrays(groups)


def _of_groups(trainer: Trainer, state: TrainState) -> Arrays:
    sharding, outer = trainer.sharding, state.updater
    differing = TrainState(state.params, state.optimizer, None, outer._replace(shared=None))
    groups = group_states.of_each_group(sharding.mesh, differing)
    owned = jax.tree.map(lambda *x: np.concatenate(x), *(x.updater.owned for x in groups))
    arrays = _as_arrays(
        {
            "weights": sharding.unshard_weights(outer.shared),
            "outer": OwnedState(*map(sharding.unshard_slices, owned)),
        }
    )
    for number, own in enumerate(groups):
        correction = _as_arrays({"correction": sharding.unshard_weights(own.updater.correction)})
        named = _of_replica(trainer, own) | correction
        arrays |= {f"groups/{number}/{name}": x for name, x in named.items()}
    return arrays


def whole_weights(trainer: Trainer, state: TrainState) -> Arrays:
    """Returns copies of the whole float32 weights, by path. Every process must call this."""
    sharding = trainer.sharding
    params = sharding.unshard_weights(state.updater.shared if sharding.by_group else state.params)
    if not sharding.by_group and any(_has_master(sharding, x) for x in jax.tree.leaves(params)):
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
    require_weights(weights_in(arrays), sharding.layout.shapes)
    groups = _arrays_by_group(arrays, sharding.groups if sharding.by_group else None)
    frozen = map_named(trainer.model_def.to_stored, group(arrays, "weights", sharding.frozen))
    state = trainer.shard_state([_replica(trainer, x, keep_scales) for x in groups], frozen)
    if not sharding.by_group:
        return state

    def or_zeros(arrays: Arrays, prefix: str) -> Params:
        def read(name: str, x: jax.ShapeDtypeStruct) -> np.ndarray:
            return arrays.get(f"{prefix}/{name}", np.zeros(x.shape, np.float32))

        return map_named(read, sharding.shapes)

    owned = (sharding.shard_slices(or_zeros(arrays, f"outer/{x}")) for x in OwnedState._fields)
    shared = sharding.shard_weights(or_zeros(arrays, "weights"))
    correction = sharding.shard_each_group([or_zeros(x, "correction") for x in groups])
    return state._replace(updater=OuterState(shared, correction, OwnedState(*owned)))


def _arrays_by_group(arrays: Arrays, count: int | None) -> list[Arrays]:
    """Returns the arrays of each of `count` groups, or of the one replica without local steps.

    If the checkpoint has another count, all start from the mean of its groups' weights, so that no
    progress is lost. They take those groups' optimizer states in turn.
    """
    by_number = collections.defaultdict[int, Arrays](dict)
    for name, x in arrays.items():
        if name.startswith("groups/"):
            _, number, rest = name.split("/", 2)
            by_number[int(number)][rest] = x
    saved = [by_number[number] for number in sorted(by_number)]
    if not saved:
        return [arrays] * (count or 1)
    if len(saved) == count:
        return saved
    mean = {
        f"weights/{name}": np.mean(
            [x[f"weights/{name}"] + x[f"correction/{name}"] for x in saved], 0
        )
        for name in weights_in(saved[0])
    }
    moved = "working/", "correction/"
    states = [{k: x for k, x in own.items() if not k.startswith(moved)} for own in saved]
    return [states[number % len(states)] | mean for number in range(count or 1)]


def _replica(trainer: Trainer, arrays: Arrays, keep_scales: bool) -> Replica:
    sharding, policy = trainer.sharding, trainer.model_def.policy
    weights = group(arrays, "weights", sharding.shapes)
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

    return Replica(map_named(working, cast), scaled, _exchange_state(sharding, arrays))


def _exchange_state(sharding: StateSharding, arrays: Arrays) -> Tree:
    """Reads the state of a user's collective, or returns None if the checkpoint's does not fit."""
    saved = {k: x for k, x in arrays.items() if k.partition("/")[0] == "exchange"}
    if not saved:
        return None
    fresh = sharding.entries(sharding.first_exchange_state())
    wanted = {k: x.shape for k, x in _as_arrays({"exchange": fresh}).items()}
    if difference := shape_difference(saved, wanted):
        log.warning("The collective's state starts afresh, since %s", difference)
        return None
    return group(arrays, "exchange", fresh)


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
