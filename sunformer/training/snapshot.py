"""Converts a run's state to and from a checkpoint's arrays, which are the same on any mesh.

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
import optax

from sunformer.checkpoints.arrays import (
    Arrays,
    Shards,
    StoredArrays,
    require_weights,
    shape_difference,
    weights_in,
)
from sunformer.errors import UserError
from sunformer.ops.frozen_weights import Int8Blocks, dequantize
from sunformer.parallel.mesh import is_key, on_host
from sunformer.parallel.mesh_arrays import MeshArray
from sunformer.parallel.outer_loop import OuterState, OwnedState
from sunformer.parallel.regions import AnyArray, LazyArray, Region
from sunformer.parallel.shards import Shape
from sunformer.precision.master import PolicyState
from sunformer.precision.scaling import scaling_state
from sunformer.training.averaging import Average, AveragedState
from sunformer.training.state import StateSharding, TrainState
from sunformer.training.trainer import Trainer
from sunformer.trees import OptState, Params, Tree, by_name, map_named

log = logging.getLogger("sunformer")


def to_arrays(
    trainer: Trainer, state: TrainState, *, with_frozen: Collection[str] | None = None
) -> Arrays:
    """Gathers a state on the host, as whole arrays by name. Every process must call this.

    On a CPU they may be views. `with_frozen` names the frozen weights to include; by default, all.
    """
    trained = {name: x.whole() for name, x in _trained(trainer, state).items()}
    frozen = _named({"weights": _frozen(trainer.sharding, state, with_frozen)})
    return trained | {name: np.asarray(x) for name, x in frozen.items()}


def to_shards(trainer: Trainer, state: TrainState, *, with_frozen: Collection[str]) -> Shards:
    """Returns this process's shards of the same arrays. Nothing moves between processes.

    On a CPU they are views. The frozen weights that are named must be stored in float32.
    """
    sharding = trainer.sharding
    frozen = {k: x for k, x in by_name(state.frozen).items() if k in with_frozen}
    arrays = _trained(trainer, state) | _named({"weights": sharding.weight_arrays(frozen)})
    return {name: x.shards_at(sharding.positions) for name, x in arrays.items()}


def _trained(trainer: Trainer, state: TrainState) -> dict[str, MeshArray]:
    sharding = trainer.sharding
    if not sharding.by_group:
        return _of_replica(trainer, state, 0)
    outer = state.updater
    owned = OwnedState(*map(sharding.slice_arrays, outer.owned))
    arrays = _named({"weights": sharding.weight_arrays(outer.shared), "outer": owned})
    for number in range(sharding.groups):
        correction = _named({"correction": sharding.weight_arrays(outer.correction, number)})
        named = _of_replica(trainer, state, number) | correction
        arrays |= {f"groups/{number}/{name}": x for name, x in named.items()}
    return arrays


def _of_replica(trainer: Trainer, state: TrainState, number: int) -> dict[str, MeshArray]:
    sharding = trainer.sharding
    params = by_name(sharding.weight_arrays(state.params, number))
    scaled = trainer.optimizer_arrays(state, number)
    masters, rule_state = scaled.inner_state  # inside the loss scaling is the policy
    average = None
    if isinstance(rule_state, AveragedState):
        average, rule_state = rule_state
    groups = {
        "weights": params | by_name(masters),
        "working": {name: x for name, x in params.items() if _has_master(sharding, x.dtype)},
        "optimizer": rule_state,
        "average": average,
        "scaling": scaled._replace(inner_state=None),
        "exchange": sharding.exchange_arrays(state.optimizer.exchange_state, number),
    }
    return _named(groups)


def whole_weights(trainer: Trainer, state: TrainState, *, averaged: bool = False) -> Arrays:
    """Gathers copies of the float32 weights by path, or their EMA if asked and kept.

    Every process must call this.
    """
    sharding = trainer.sharding
    if sharding.by_group:
        whole = by_name(sharding.unshard_weights(state.updater.shared))
    else:
        arrays = _of_replica(trainer, state, 0)
        wanted = {k: x for k, x in arrays.items() if averaged or k.startswith("weights/")}
        empty = {k: np.zeros(x.shape) for k, x in by_name(sharding.shapes).items() if not x.size}
        whole = {name: x.whole() for name, x in weights_in(wanted).items()} | empty
    whole |= _frozen(sharding, state, None)
    return {name: np.array(x, np.float32) for name, x in whole.items()}


def _frozen(
    sharding: StateSharding, state: TrainState, names: Collection[str] | None
) -> dict[str, jax.Array]:
    """Returns those frozen weights, or all, whole and in float32."""
    frozen = by_name(state.frozen, is_leaf=lambda x: isinstance(x, Int8Blocks))
    kept = {k: x for k, x in frozen.items() if names is None or k in names}
    with on_host():
        return {k: dequantize(x) for k, x in sharding.unshard_weights(kept).items()}


def _has_master(sharding: StateSharding, dtype: np.dtype) -> bool:
    return dtype != np.float32 or sharding.optimizer.keeps_masters


def _named(tree: Tree) -> dict[str, Tree]:
    """Flattens a tree by name, with no empty array, which Orbax refuses."""
    return {name: x for name, x in by_name(tree).items() if all(x.shape)}


def _stored_shapes(tree: Tree) -> dict[str, Shape]:
    """Returns the shapes that a checkpoint has for a tree of shapes, with RNG keys as bits."""
    named = _named(tree).items()
    return {k: (jax.eval_shape(jax.random.key_data, x) if is_key(x) else x).shape for k, x in named}


def group(arrays: StoredArrays, prefix: str, like: Tree) -> Tree:
    """Rebuilds a tree shaped as `like` from the arrays whose names start with `prefix`."""

    def read(name: str, x: Tree) -> Tree:
        if is_key(x):
            return jax.random.wrap_key_data(jnp.asarray(np.asarray(arrays[name])), dtype=x.dtype)
        return arrays[name] if all(x.shape) else np.zeros(x.shape, x.dtype)

    return map_named(read, {prefix: like})[prefix]


def from_arrays(trainer: Trainer, arrays: StoredArrays, *, keep_scales: bool = True) -> TrainState:
    """Shards a checkpoint's arrays into a state. Keep loss scales only if they mean the same.

    Of a `LazyArray`, each process reads only its own devices' regions.
    """
    sharding = trainer.sharding
    require_weights(weights_in(arrays), sharding.layout.shapes)
    groups = _arrays_by_group(arrays, sharding.groups if sharding.by_group else None)
    state = trainer.shard_state(
        [_working_weights(trainer, x) for x in groups],
        sharding.optimizer_shards([_inner_state(sharding, x, keep_scales) for x in groups]),
        map_named(trainer.model_def.to_stored, group(arrays, "weights", sharding.frozen)),
        [_exchange_state(sharding, x) for x in groups],
    )
    if not sharding.by_group:
        return state

    def or_zeros(arrays: StoredArrays, prefix: str) -> Params:
        def read(name: str, x: jax.ShapeDtypeStruct) -> AnyArray:
            return arrays.get(f"{prefix}/{name}", np.broadcast_to(np.float32(0), x.shape))

        return map_named(read, sharding.shapes)

    owned = (sharding.shard_slices(or_zeros(arrays, f"outer/{x}")) for x in OwnedState._fields)
    shared = sharding.shard_weights(or_zeros(arrays, "weights"))
    correction = sharding.shard_each_group([or_zeros(x, "correction") for x in groups])
    return state._replace(updater=OuterState(shared, correction, OwnedState(*owned)))


def _arrays_by_group(arrays: StoredArrays, count: int | None) -> list[StoredArrays]:
    """Returns the arrays of each of `count` groups, or of the one replica without local steps.

    If the checkpoint has another count, all start from the mean of its groups' weights, so that no
    progress is lost. They take those groups' optimizer states in turn.
    """
    by_number = collections.defaultdict[int, dict[str, AnyArray]](dict)
    for name, x in arrays.items():
        if name.startswith("groups/"):
            _, number, rest = name.split("/", 2)
            by_number[int(number)][rest] = x
    saved: list[StoredArrays] = [by_number[number] for number in sorted(by_number)]
    if not saved:
        return [arrays] * (count or 1)
    if len(saved) == count:
        return saved
    mean = {f"weights/{name}": _mean_weight(saved, name) for name in weights_in(saved[0])}
    moved = "working/", "correction/"
    states = [{k: x for k, x in own.items() if not k.startswith(moved)} for own in saved]
    return [states[number % len(states)] | mean for number in range(count or 1)]


def _mean_weight(groups: list[StoredArrays], name: str) -> LazyArray:
    """Returns the mean of the groups' weights, each with the correction that it has yet to get."""
    pairs = [[LazyArray.of(x[f"{k}/{name}"]) for k in ("weights", "correction")] for x in groups]

    def read(region: Region) -> np.ndarray:
        return np.mean([weight.read(region) + more.read(region) for weight, more in pairs], 0)

    return LazyArray(pairs[0][0].shape, pairs[0][0].dtype, read)


def _working_weights(trainer: Trainer, arrays: StoredArrays) -> Params:
    sharding = trainer.sharding

    def working(name: str, master: AnyArray) -> AnyArray:
        cast = trainer.model_def.to_working(name, master)
        # Adding a float32 update can leave a weight near 0 a rounding away from its master's copy.
        saved = arrays.get(f"working/{name}", cast)
        return saved if saved.dtype == cast.dtype and _has_master(sharding, cast.dtype) else cast

    return map_named(working, group(arrays, "weights", sharding.shapes))


def _inner_state(sharding: StateSharding, arrays: StoredArrays, keep_scales: bool) -> OptState:
    """Returns the inner optimizer's state: loss scales, around masters and the rule's state."""
    scaling = sharding.optimizer.scaling
    like = jax.eval_shape(scaling.init, sharding.shapes)
    if keep_scales:
        scaled = group(arrays, "scaling", like._replace(inner_state=None))
    else:

        @jax.jit  # which leaves out the rest of the state
        def first_scales() -> OptState:
            return scaling_state(scaling.init(optax.tree.zeros_like(sharding.shapes)))

        with on_host():
            scaled = first_scales()
    mastered = PolicyState(
        group(arrays, "weights", like.inner_state.master),
        _rule_state(arrays, like.inner_state.inner_state),
    )
    return scaled._replace(inner_state=mastered, skipped_steps=arrays["scaling/skipped_steps"])


def _exchange_state(sharding: StateSharding, arrays: StoredArrays) -> Tree:
    """Reads the state of a user's collective, or returns None if the checkpoint's does not fit."""
    saved = {k: x for k, x in arrays.items() if k.partition("/")[0] == "exchange"}
    if not saved:
        return None
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((sharding.group_size, *x.shape[1:]), x.dtype),
        jax.eval_shape(sharding.first_exchange_state),
    )
    if difference := shape_difference(saved, _stored_shapes({"exchange": like})):
        log.warning("The collective's state starts afresh, since %s", difference)
        return None
    return group(arrays, "exchange", like)


def _rule_state(arrays: StoredArrays, like: OptState) -> OptState:
    """Reads the update rule's state. An average that the checkpoint lacks begins now."""
    if not isinstance(like, AveragedState):
        _require_fit(arrays, like)
        return group(arrays, "optimizer", like)
    if "average/steps" in arrays:
        average = group(arrays, "average", like.average)
    else:
        average = Average(jnp.zeros((), jnp.int32), group(arrays, "weights", like.average.weights))
    return AveragedState(average, _rule_state(arrays, like.inner_state))


def _require_fit(arrays: StoredArrays, state: OptState) -> None:
    saved = {k: x for k, x in arrays.items() if k.partition("/")[0] == "optimizer"}
    if difference := shape_difference(saved, _stored_shapes({"optimizer": state})):
        raise UserError(
            f"the checkpoint holds another optimizer's state: {difference}. Resume with the "
            "optimizer that the run began with, or start a new workdir from its weights, with "
            "model.pretrained set to this one"
        )
