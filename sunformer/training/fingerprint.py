"""Fingerprints what a run's own parts compute, so that an edit is noticed when the run resumes.

Each part is traced apart from the step, and always on the shapes and in the formats of the run's
first attempt. So the mesh, the batch size, the precision and the length may change.
"""

import dataclasses
import functools
from collections.abc import Mapping

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from sunformer.batch import AnyBatch
from sunformer.checkpoints.arrays import checksums
from sunformer.config.fields import Config, KernelConfig, OptimizerConfig
from sunformer.data.batches import Split
from sunformer.files import JsonObject
from sunformer.models.block import Block
from sunformer.ops import native, number_formats
from sunformer.ops.backends import backend_for, custom_backends
from sunformer.parallel.axes import ALL, GROUP
from sunformer.parallel.exchange import make_exchange
from sunformer.perf.cache_keys import code_version, digest
from sunformer.perf.machine import processor_name
from sunformer.plugins import load_plugin
from sunformer.precision.policy import Policy
from sunformer.precision.rules import ScaleStatistics
from sunformer.training.groups import decays_of
from sunformer.training.jaxpr_digest import jaxpr_digest
from sunformer.training.losses import Models
from sunformer.training.model_def import ModelDef, module_def, set_mode, transformer_def
from sunformer.training.optimizer import load_collective
from sunformer.training.trainer import Trainer
from sunformer.training.update_rules import update_rule
from sunformer.trees import Params, Tree, by_name, map_named

Axes = Mapping[str, int]


def fingerprint(trainer: Trainer, split: Split, earlier: JsonObject | None) -> JsonObject:
    """Returns the `digests` of the user's parts by config group, and how they were `traced`.

    `earlier` is the fingerprint in the run's checkpoint. Where two differ in `software`, their
    digests may differ for that reason alone.
    """
    config = trainer.config
    traced = earlier["traced"] if earlier else _how_to_trace(trainer, split)
    axes = dict.fromkeys(ALL, 1) | {GROUP: traced["devices"]}
    digests = {}
    if callable(trainer.parts.trainable):
        digests["trainable"] = digest(sorted(trainer.model_def.frozen))
    if parts_of_the_loss(trainer):
        model_def = _model_def(trainer, Policy(traced["preset"], traced["rules"]))
        digests["loss"] = _loss_digest(
            trainer, model_def, _abstract_batch(split, traced["shapes"]), axes
        )
    if trainer.loss.frozen_models:
        sources = {name: x.source for name, x in trainer.loss.frozen_models.items()}
        digests["frozen model"] = digest(
            {k: checksums(x.lazy_weights()) for k, x in sources.items()}
        )
    optimizer = _custom_optimizer(trainer)
    if optimizer:
        digests["optimizer"] = _optimizer_digest(optimizer, trainer.sharding.shapes, axes)
    for name in trainer.model_def.policy.custom_formats:
        operand, key = jax.ShapeDtypeStruct((64, 256), jnp.float32), jax.random.key(0)
        rounding = functools.partial(number_formats.round_to, name)
        digests[f"format {name}"] = jaxpr_digest(rounding, operand, key, axes={})
    if config.precision.rule:
        digests[config.precision.rule] = _rule_digest(config.precision.rule)
    collective = config.optimizer.collective
    is_whole = trainer.optimizer.exchange.collective is None  # and so may need the model's own tree
    if ":" in collective and is_whole:
        digests[collective] = _exchange_digest(trainer, max(traced["ring"], 1))
    elif ":" in collective and traced["ring"] > 1:
        digests[collective] = _collective_digest(collective, traced["ring"])
    return {"digests": digests, "traced": traced, "software": _software() if digests else None}


def parts_of_the_loss(trainer: Trainer) -> list[str]:
    """Names those parts of the user's that the loss and its gradient pass through."""
    a = trainer.model_def.architecture
    given = {
        "model": a is None,
        "block": a is not None and a.block,
        "objective": trainer.parts.objective,
        "task": trainer.task.is_custom,
        "back end": custom_backends(trainer.config.kernels),
    }
    return [name for name, is_given in given.items() if is_given]


def _software() -> str:
    """Hashes the versions and the hardware, which also decide a trace.

    A user's own call of our ops may choose by the processor.
    """
    versions = [x.__version__ for x in (jax, flax, optax, np)]
    isa = native.instruction_set() if native.library() else None
    hardware = [jax.local_devices()[0].device_kind, processor_name(), isa]
    return digest([*versions, code_version(), *hardware])


def _how_to_trace(trainer: Trainer, split: Split) -> JsonObject:
    """Returns the shapes, axis sizes and policy that the run's parts are always traced with.

    The shapes are one device's micro-batch, since an objective or a back end may refuse any other.
    """
    rows = trainer.loader.micro_batch_rows
    example = by_name(split.get_batch(0, 0, range(1)))
    policy = trainer.model_def.policy.to_json()
    return {
        "shapes": {name: [rows, *x.shape[1:]] for name, x in example.items()},
        "devices": trainer.loader.groups,
        "ring": trainer.sharding.mesh.shape[GROUP],
        "preset": policy["preset"],
        "rules": policy["rules"],
    }


def _abstract_batch(split: Split, shapes: Mapping[str, list[int]]) -> AnyBatch:
    def abstract(name: str, x: np.ndarray) -> jax.ShapeDtypeStruct:
        rows = next(iter(shapes.values()))[0]
        shape = shapes.get(name, (rows, *x.shape[1:]))
        return jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(x.dtype))

    return map_named(abstract, split.get_batch(0, 0, range(1)))


def _model_def(trainer: Trainer, policy: Policy) -> ModelDef:
    """Rebuilds the run's model on XLA and the user's back ends, without the settings for speed."""
    parts = trainer.parts
    kernels = custom_backends(trainer.config.kernels) or KernelConfig()
    if kernels.backend == "auto":
        kernels = dataclasses.replace(kernels, backend="xla")
    if isinstance(parts.model, nnx.Module):
        model_def = module_def(parts.model, policy, kernels)
    else:
        a = dataclasses.replace(trainer.model_def.transformer, remat=False)
        model_def = transformer_def(a, policy, kernels, parts.block or Block)
    return model_def.training(parts.trainable, trainer.config.train.frozen)


def _loss_digest(trainer: Trainer, model_def: ModelDef, batch: AnyBatch, axes: Axes) -> str:
    task_loss = dataclasses.replace(trainer.loss, model_def=model_def)
    others = {
        name: transformer_def(x.model_def.transformer, Policy(), KernelConfig(backend="xla"))
        for name, x in trainer.loss.frozen_models.items()
    }

    def models_of(params: Params, rest: Tree, batch: AnyBatch, training: bool) -> Models:
        frozen, other_weights = rest
        model = model_def.model(params, frozen)
        if model_def.architecture is None:
            for _, x in nnx.iter_graph(model):
                if isinstance(x, nnx.RngCount):  # which moves whenever the user calls the model
                    x.set_value(jnp.zeros(x.shape, x.dtype))
            set_mode(model, batch if training else None)
        return Models(model, {name: x.model(other_weights[name]) for name, x in others.items()})

    def loss(params: Params, rest: Tree, batch: AnyBatch) -> Tree:
        models = models_of(params, rest, batch, True)
        return task_loss.mean(models, batch, task_loss.count(models, batch), None)

    def train_and_validate(params: Params, rest: Tree, batch: AnyBatch) -> Tree:
        step = jax.value_and_grad(loss, has_aux=True, allow_int=True)(params, rest, batch)
        return step, task_loss.score(models_of(params, rest, batch, False), batch)

    params, frozen = model_def.split(model_def.shapes)
    rest = frozen, {name: x.shapes for name, x in others.items()}
    return jaxpr_digest(train_and_validate, params, rest, batch, axes=axes)


def _custom_optimizer(trainer: Trainer) -> optax.GradientTransformation | None:
    """Returns the user's optimizer, or None if the run has one of ours on our back ends.

    It gets the default schedule, if it takes one, since a resumed run may change its own.
    """
    if trainer.parts.optimizer is not None:
        return trainer.parts.optimizer
    name = trainer.config.optimizer.name
    kernels = custom_backends(trainer.config.kernels)
    on_custom_backend = name == "adamw" and kernels and backend_for(kernels, "adamw") != "auto"
    if ":" not in name and not on_custom_backend:
        return None
    plain = Config(optimizer=OptimizerConfig(name), kernels=kernels or KernelConfig())
    return update_rule(plain, decays_of(plain.optimizer, []))[0]


def _optimizer_digest(optimizer: optax.GradientTransformation, shapes: Params, axes: Axes) -> str:
    def start_and_update(grads: Params, state: Tree, params: Params) -> Tree:
        return optimizer.init(params), optimizer.update(grads, state, params)

    state = jax.eval_shape(optimizer.init, shapes)
    return jaxpr_digest(start_and_update, shapes, state, shapes, axes=axes)


def _rule_digest(reference: str) -> str:
    rule = load_plugin("precision.rule", reference, "init", "update")

    def start_and_update(scales: jax.Array, statistics: ScaleStatistics, state: Tree) -> Tree:
        return rule.init(scales), rule.update(scales, statistics, state)

    scales = jax.ShapeDtypeStruct((2,), jnp.float32)
    statistics = ScaleStatistics(jnp.zeros(2, bool), jnp.zeros(2), jnp.zeros(2))
    state = jax.eval_shape(rule.init, scales)
    return jaxpr_digest(start_and_update, scales, statistics, state, axes={})


def _collective_digest(reference: str, devices: int) -> str:
    exchange = make_exchange(GROUP, load_collective(reference), None, "float32")

    def all_reduce(x: jax.Array) -> Tree:
        if exchange.collective and not exchange.stateful:
            row = exchange.collective.reduce_scatter(x, GROUP)
            return exchange.collective.all_gather(row, GROUP)
        sums, state = exchange.reduce_with_state({"x": x}, exchange.first_state({"x": x}))
        return exchange.gather(sums, {"x": x}), state

    rows = jax.ShapeDtypeStruct((devices, 1024), jnp.float32)
    return jaxpr_digest(all_reduce, rows, axes={GROUP: devices})


def _exchange_digest(trainer: Trainer, devices: int) -> str:
    exchange = dataclasses.replace(trainer.optimizer.exchange, axis_name=GROUP)

    def all_reduce(grads: Params) -> Tree:
        return exchange.reduce_with_state(grads, exchange.first_state(grads))

    return jaxpr_digest(all_reduce, trainer.sharding.shapes, axes={GROUP: devices})
