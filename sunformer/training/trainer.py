"""Puts a run's model, objective, optimizer and mesh together, and compiles its functions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

from sunformer.batch import AnyBatch
from sunformer.config.fields import Config, check_mesh_settings
from sunformer.config.files import from_json, to_json, updated
from sunformer.data.batches import Split
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.block import Block
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import Weights
from sunformer.models.sharding import Layout
from sunformer.ops import cuda
from sunformer.ops.attention import AttentionPlan, attention_plan
from sunformer.ops.backends import attention_options, check_backends
from sunformer.parallel.axes import ALL
from sunformer.parallel.mesh import make_mesh, on_host, settled_mesh
from sunformer.parallel.route import Route
from sunformer.parallel.timestamps import Phase, note
from sunformer.precision.policy import Policy
from sunformer.training import boost
from sunformer.training.loader import BatchLoader
from sunformer.training.model_def import ModelDef, module_def, transformer_def
from sunformer.training.objectives import (
    FromFunction,
    Labels,
    Metrics,
    Objective,
    Tokens,
    next_token,
)
from sunformer.training.offload import streamed, until_reduced
from sunformer.training.optimizer import Optimizer, make_optimizer
from sunformer.training.overlap import catch_up, overlapped
from sunformer.training.parts import CustomParts
from sunformer.training.state import StateSharding, TrainState
from sunformer.training.step import Stages, make_step
from sunformer.training.timestamps import with_timestamps
from sunformer.trees import Function, Params, Tree, by_name, map_named


@dataclasses.dataclass(frozen=True)
class Trainer:
    """All that a step depends on. It holds no weights, and nothing in it is still open."""

    config: Config
    chosen: boost.Choices  # the values in `config` that the boost level or tuning filled in
    parts: CustomParts
    network: ModelDef
    objective: Objective
    placement: StateSharding
    feed: BatchLoader
    timestamps: bool

    @property
    def optimizer(self) -> Optimizer:
        return self.placement.optimizer

    @functools.cached_property
    def step(self) -> Tree:
        """From a state, which it uses up, and `inputs`, to the next state and its metrics.

        It is a jitted function or, with offload, `Streamed`, which is a tuple of them.
        """
        placement, specs, offload = self.placement, self.placement.specs, self.placement.offload
        overlaps = self.optimizer.exchange.overlaps

        def wrap(stages: Stages) -> Stages:
            stages = with_timestamps(stages) if self.timestamps and not overlaps else stages
            return until_reduced(placement, offload, stages) if offload else stages

        step = make_step(self.network, self.objective, placement, self.feed.micro_batches, wrap)
        step = overlapped(step, placement) if overlaps else step
        jitted = jit_step(self.mapped(step, (specs, self.feed.specs, P(ALL)), (specs, P())))
        return streamed(jitted, placement, offload, self.mapped) if offload else jitted

    @functools.cached_property
    def catch_up(self) -> jax.stages.Wrapped:
        """Puts a state's pending update into its weights. Every process must call it."""
        specs, function = self.placement.specs, functools.partial(catch_up, self.placement)
        return jax.jit(self.mapped(function, (specs,), specs), donate_argnums=0)

    def with_choices(self, choices: boost.Choices) -> "Trainer":
        """With other values for the settings that the config left open."""
        asked = from_json(to_json(self.config, self.chosen))
        a, shape = self.network.architecture, (self.feed.rows, self.feed.length)
        return make_trainer(asked, self.chosen | choices, self.parts, architecture=a, shape=shape)

    def with_seed(self, seed: int) -> "Trainer":
        """It shares this one's compiled functions, since the seed is in none of them."""
        other = dataclasses.replace(self, config=updated(self.config, {"train.seed": seed}))
        vars(other).update({x: getattr(self, x) for x in ("step", "_init", "_score", "catch_up")})
        return other

    @functools.cached_property
    def attention_plan(self) -> AttentionPlan:
        return _plan_attention(self.config, self.network, self.feed.length)

    def inputs(self, split: Split, step: int) -> tuple[AnyBatch, np.ndarray | jax.Array]:
        return self.feed.batch(split, self.config.train.seed, step), self.feed.stop_flags()

    def mapped(
        self, function: Callable[..., Tree], inputs: Tree, outputs: Tree
    ) -> Callable[..., Tree]:
        """Manual over every mesh axis, even on one device."""
        if not self.config.precision.tf32:
            function = jax.default_matmul_precision("highest")(function)
        return jax.shard_map(
            function, mesh=self.placement.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def init(self, given: dict[str, Tree] | None = None, *, use_up: bool = False) -> TrainState:
        """Weights that are not given start fresh. Each device makes or gets only its own part.

        `use_up` empties `given` as it goes, so that the weights are never in memory twice.
        """
        placement, seed = self.placement, np.uint32(self.config.train.seed)
        if placement.offload:
            return self._init_on_host(seed, given or {}, use_up)
        if not given and not (placement.stacks_weights and self.network.architecture):
            given = self.network.fresh(seed)  # op by op, so that like layers compile once
        placed, left = Weights(), (given or {}) if use_up else dict(given or {})
        for name in list(left):
            placed |= placement.shard_weights({name: self.network.held(name, left.pop(name))})
        return self._init(seed, placed)

    def _init_on_host(self, seed: np.uint32, given: dict[str, Tree], use_up: bool) -> TrainState:
        """So that the optimizer's state is never whole on a device."""
        network, take = self.network, given.pop if use_up else given.get
        with on_host():
            fresh = network.fresh(seed) if by_name(network.shapes).keys() - given.keys() else {}
            held = map_named(lambda k, _: network.held(k, take(k, fresh.get(k))), network.shapes)
            weights, frozen = network.split(held)
            working, state = network.policy.cast(weights), self.optimizer.scaling.init(weights)
        return self.placement.shard_state(working, state, frozen)

    def state_shapes(self) -> TrainState:
        return jax.eval_shape(self._init, np.uint32(0), {})

    @functools.cached_property
    def _init(self) -> jax.stages.Wrapped:
        network, placement = self.network, self.placement

        def init(seed: jax.Array, given: Weights) -> TrainState:
            fresh = network.fresh(seed)
            missing = {k: x for k, x in fresh.items() if k not in given}
            named = {k: network.held(k, placement.shard(k, x)) for k, x in missing.items()}
            named |= placement.local(given)
            weights, frozen = network.split(map_named(lambda name, _: named[name], network.shapes))
            optimizer = self.optimizer.transformation.init(weights)
            working = network.policy.cast(weights)
            pending = jax.tree.map(lambda x: jnp.zeros((1, *x.shape)), placement.nothing_pending())
            state = TrainState(
                placement.stacked(working), optimizer, placement.stacked(frozen), pending
            )
            if not placement.offload:
                return state
            small, pieces = placement.offload.cut(optimizer.inner_state)
            return state._replace(optimizer=optimizer._replace(inner_state=small), on_host=pieces)

        return jax.jit(
            self.mapped(init, (P(), placement.specs.params), placement.specs), donate_argnums=1
        )

    def evaluate(self, state: TrainState, split: Split) -> Metrics:
        """The objective's metrics over all of a split, with `loss` among them."""
        scores = []
        for batch in self.feed.eval_batches(split):
            note(Phase.EVALUATING)
            scores.append(jax.device_get(self._score(state.params, state.frozen, batch)))
        return self.objective.summary(scores, split)

    @functools.cached_property
    def _score(self) -> jax.stages.Wrapped:
        placement, weights = self.placement, self.placement.specs.params

        def score(params: Params, frozen: Params, batch: AnyBatch) -> Tree:
            model = self.network.on_device(placement, placement.local(params), frozen)
            return self.objective.score(model, batch)

        return jax.jit(self.mapped(score, (weights, weights, self.feed.specs), P()))


def jit_step(step: Function) -> jax.stages.Wrapped:
    """`step` takes a state first, and uses it up."""
    return jax.jit(step, donate_argnums=0, compiler_options=cuda.compiler_options())


def make_trainer(
    config: Config,
    choices: boost.Choices | None = None,
    parts: CustomParts | None = None,
    *,
    architecture: Architecture | None = None,
    shape: tuple[int, int] | None = None,
    route: Route | None = None,
    timestamps: bool = False,
) -> Trainer:
    """Refuses what cannot run, and compiles nothing yet.

    Args:
      choices: values for the settings that are left open. By default, those of the boost level.
      architecture, shape: the model, and a batch's rows and length, where the config alone does
        not say them.
      route: what was chosen from the links.
    """
    config, chosen = boost.settle(config, choices)
    parts, route = parts or CustomParts(), route or Route()
    sizes = dataclasses.replace(
        settled_mesh(config.mesh), chips=max(config.mesh.chips, route.chips)
    )
    check_mesh_settings(config, sizes)
    check_backends(config.kernels)
    rows, length = shape or (config.train.batch_size, config.model.seq_len)

    policy = parts.policy or Policy.load(config.precision.policy)
    if isinstance(parts.model, nnx.Module):
        network = module_def(parts.model, policy, config.kernels)
    else:
        a = architecture or from_scratch(config.model)
        network = transformer_def(a, policy, config.kernels, parts.block or Block)
        _plan_attention(config, network, length)
    network = network.training(parts.trainable, config.train.frozen, config.precision.frozen)

    labels = network.architecture.labels if network.architecture else ()
    objective: Objective = Labels(labels) if labels else Tokens()
    if parts.objective or not network.architecture:
        objective = FromFunction(parts.objective or next_token(config.model.vocab_size or 1))

    layout, mesh = (
        Layout(network.architecture, network.shapes, sizes),
        make_mesh(sizes, route.order),
    )
    optimizer = make_optimizer(
        config,
        layout,
        policy,
        network.formats,
        _marked_branches(config, parts, network),
        inner=parts.optimizer,
        rule=parts.rule,
        markers=parts.markers,
        timed=timestamps,
        route=route,
    )
    trained, frozen = network.split(network.shapes)
    placement = StateSharding(mesh, layout, optimizer, trained, frozen, config.optimizer.offload)
    has_pictures = bool(network.architecture and network.architecture.reads_images)
    feed = BatchLoader(mesh, rows, length, config.train.micro_batches, has_pictures)
    return Trainer(config, chosen, parts, network, objective, placement, feed, timestamps)


def _marked_branches(config: Config, parts: CustomParts, network: ModelDef) -> Sequence[str]:
    """Those that will be handed their scales. For our model, a user's objective has to say so."""
    by_layer = config.precision.loss_scale == "layer"
    if network.architecture:
        return network.branches if by_layer or not parts.objective else ()
    if by_layer and not (parts.objective and network.branches):
        raise UserError(
            "precision.loss_scale=layer needs a model that names its `branches`, and an objective "
            "that hands it context.scales; or use global"
        )
    return network.branches if parts.objective else ()


def _plan_attention(config: Config, network: ModelDef, length: int) -> AttentionPlan:
    """How attention over whole rows will run. Refuses a named back end that cannot."""
    a, dtype = network.transformer, network.formats["blocks/0/attention/core"].activation_dtype
    q, k = (
        jax.ShapeDtypeStruct((1, length, heads, a.head_size), dtype)
        for heads in (a.heads, a.kv_heads)
    )
    options = attention_options(config.kernels)
    options.update(causal=a.causal, dropout_rate=a.dropout, dropout_key=np.zeros(2, np.uint32))
    try:
        return attention_plan(q, k, k, **options)
    except ValueError as error:
        raise UserError(f"kernels: {error}") from None
