"""Puts a run's model, task, optimizer and mesh together, and compiles its functions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.batch import AnyBatch
from sunformer.config.fields import Config, check_mesh_settings
from sunformer.config.files import from_json, to_json, updated
from sunformer.data.batches import Split
from sunformer.data.mixture import Mixture
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.block import Block
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import Weights
from sunformer.models.sharding import Layout
from sunformer.ops.attention import AttentionPlan, attention_plan
from sunformer.ops.backends import attention_options, check_backends
from sunformer.ops.dispatch import tracing_for_this_device
from sunformer.parallel import channels
from sunformer.parallel.axes import ALL
from sunformer.parallel.mesh import (
    in_a_group,
    local_groups,
    make_mesh,
    on_host,
    resolve_mesh,
)
from sunformer.parallel.mesh_arrays import MeshArray
from sunformer.parallel.route import Route
from sunformer.parallel.timestamps import Phase, note
from sunformer.precision.master import find_state
from sunformer.precision.policy import Policy
from sunformer.tasks.base import Task
from sunformer.tasks.evaluation import collect_scores
from sunformer.tasks.objective import NextTokenObjective, Objective, next_token_loss
from sunformer.tasks.registry import task_of
from sunformer.training import boost
from sunformer.training.averaging import AveragedState
from sunformer.training.embedding_rows import TABLE, named_rows, on_named_rows
from sunformer.training.frozen_models import FrozenModel
from sunformer.training.loader import BatchLoader
from sunformer.training.local_steps import LocalStepsUpdater, outer_loop_for
from sunformer.training.losses import Metrics, TaskLoss
from sunformer.training.model_def import ModelDef, module_def, transformer_def
from sunformer.training.offload import OffloadedUpdater
from sunformer.training.optimizer import Optimizer, make_optimizer
from sunformer.training.overlap import OverlappedUpdater, StagedUpdater
from sunformer.training.parts import CustomParts
from sunformer.training.state import StateSharding, TrainState
from sunformer.training.step import local_passes, make_step
from sunformer.training.timestamps import with_timestamps
from sunformer.training.updater import StepDef, Updater
from sunformer.trees import (
    Function,
    OptState,
    Params,
    Tree,
    by_name,
    map_named,
    stack_of_one,
    unstacked,
)


@dataclasses.dataclass(frozen=True)
class Trainer:
    """All that a step depends on. It holds no weights, and nothing in it is still open."""

    config: Config
    chosen: boost.Choices  # the values in `config` that the boost level or tuning filled in
    parts: CustomParts
    loss: TaskLoss
    updater: Updater
    loader: BatchLoader
    timestamps: bool
    embedding_rows: np.ndarray | None = None  # the only ones that the step trains

    @property
    def task(self) -> Task:
        return self.loss.task

    @property
    def model_def(self) -> ModelDef:
        return self.loss.model_def

    @property
    def sharding(self) -> StateSharding:
        return self.loss.sharding

    @property
    def optimizer(self) -> Optimizer:
        return self.sharding.optimizer

    @property
    def is_ours(self) -> bool:
        """Returns whether the model, data and loss are all built in, so that we know their cost."""
        parts = self.parts
        is_given = any(x is not None for x in (parts.model, parts.data, parts.objective))
        return not (is_given or self.task.is_custom)

    @functools.cached_property
    def step(self) -> Tree:
        """Returns the jitted `step(state, *inputs) -> (state, metrics)`, which donates `state`.

        An updater may make it of several programs. It is then lowered and called in the same way.
        """
        passes = local_passes(self.loss, self.loader.micro_batches)
        if self.timestamps and not self.updater.times_whole_step:
            passes = with_timestamps(passes)
        specs = self.sharding.specs
        step = make_step(passes, self.updater)
        if self.embedding_rows is not None:
            step = on_named_rows(step, self.embedding_rows)
        inputs, outputs = (specs, self.loader.specs, P(ALL)), (specs, P())
        return self.updater.programs(
            StepDef(self._with_precision(step), (inputs, outputs), self.timestamps)
        )

    def with_choices(self, choices: boost.Choices) -> "Trainer":
        """Returns a trainer with other values for the settings that the config left open."""
        asked = from_json(to_json(self.config, self.chosen))
        a, shape = self.model_def.architecture, (self.loader.rows, self.loader.length)
        return make_trainer(asked, self.chosen | choices, self.parts, architecture=a, shape=shape)

    def with_policy(self, policy: Policy) -> "Trainer":
        """Returns a trainer for the same state, which computes in another policy's formats."""
        loss = dataclasses.replace(self.loss, model_def=self.model_def.with_policy(policy))
        return dataclasses.replace(self, loss=loss)

    def for_tokens_of(self, split: Split) -> "Trainer":
        """Returns a trainer that leaves out the embedding rows that `split` lacks, if it can."""
        config, a = self.config, self.model_def.architecture
        is_whole = self.sharding.mesh.size == 1 and self.optimizer.collective == "replicated"
        is_plain = is_whole and not config.optimizer.offload
        is_known = self.is_ours and self.optimizer.elementwise
        is_allowed = config.boost in ("O2", "O3") and config.model.pretrained
        if not (a and is_plain and is_known and is_allowed) or TABLE in self.model_def.frozen:
            return self
        return dataclasses.replace(self, embedding_rows=named_rows(a, split))

    def with_seed(self, seed: int) -> "Trainer":
        """Returns a copy with another seed. It shares the compiled functions, which have none."""
        other = dataclasses.replace(self, config=updated(self.config, {"train.seed": seed}))
        vars(other).update({x: getattr(self, x) for x in ("step", "_init", "_score")})
        return other

    @functools.cached_property
    def attention_plan(self) -> AttentionPlan:
        return _plan_attention(self.config, self.model_def, self.loader.length)

    def inputs(self, split: Split, step: int) -> tuple[AnyBatch, np.ndarray | jax.Array]:
        return self.loader.batch(split, self.config.train.seed, step), self.loader.stop_flags()

    def mapped(self, function: Function, inputs: Tree, outputs: Tree) -> Function:
        """Wraps a function in a `shard_map` over every mesh axis, at the run's matmul precision."""
        return self.sharding.mapped(self._with_precision(function), inputs, outputs)

    def _with_precision(self, function: Function) -> Function:
        if self.config.precision.tf32:
            return function
        return jax.default_matmul_precision("highest")(function)

    def init(self, given: dict[str, Tree] | None = None, *, use_up: bool = False) -> TrainState:
        """Makes the first state. Weights that are not given start fresh.

        Each device makes or gets only its own part. `use_up` empties `given` as it goes, so that
        the weights are never in memory twice.
        """
        seed = np.uint32(self.config.train.seed)
        if self.config.optimizer.offload:
            return self._init_on_host(seed, given or {}, use_up)
        if not given and not (self.sharding.stacks_weights and self.model_def.architecture):
            given = self.model_def.fresh(seed)  # op by op, so that like layers compile once
        left = (given or {}) if use_up else dict(given or {})
        placed = Weights()
        for name in list(left):
            placed |= self.sharding.shard_weights(
                {name: self.model_def.to_stored(name, left.pop(name))}
            )
        return self._init(seed, placed)._replace(frozen_models=self._load_frozen_models())

    def _init_on_host(self, seed: np.uint32, given: dict[str, Tree], use_up: bool) -> TrainState:
        """Makes the first state so that the optimizer's part is never whole on a device."""
        model_def = self.model_def
        take = given.pop if use_up else given.get
        missing = [name for name in by_name(model_def.shapes) if name not in given]

        def draw(seed: np.uint32) -> dict[str, jax.Array]:
            return {name: x for name, x in model_def.fresh(seed).items() if name in missing}

        with on_host():
            # The compiler leaves out those that are given. Op by op, like layers compile once.
            fresh = (jax.jit(draw) if given else draw)(seed) if missing else {}
            stored = map_named(
                lambda k, _: model_def.to_stored(k, take(k, fresh.get(k))), model_def.shapes
            )
        weights, frozen = model_def.split(stored)
        working = map_named(model_def.to_working, weights)
        return self.shard_state([working], self.sharding.first_optimizer_shards(weights), frozen)

    @functools.cached_property
    def _init(self) -> jax.stages.Wrapped:
        model_def = self.model_def
        sharding = self.sharding

        def init(seed: jax.Array, given: Weights) -> TrainState:
            is_whole = by_name(model_def.shapes).keys() <= given.keys()
            fresh = {} if is_whole else model_def.fresh(seed)
            missing = {k: x for k, x in fresh.items() if k not in given}
            named = {k: model_def.to_stored(k, sharding.shard(k, x)) for k, x in missing.items()}
            named |= sharding.local(given)
            weights, frozen = model_def.split(map_named(lambda k, _: named[k], model_def.shapes))
            ring = self.optimizer.transformation.init(weights)
            inner_state, updater = stack_of_one(
                self.updater.split_state(unstacked(ring.inner_state))
            )
            state = TrainState(
                sharding.stacked(model_def.policy.cast(weights)),
                ring._replace(inner_state=inner_state),
                sharding.stacked(frozen),
                updater,
            )
            return self.updater.start(state, weights)

        mapped = self.mapped(init, (P(), sharding.weight_spec), sharding.specs)
        return jax.jit(mapped, donate_argnums=1)

    def _load_frozen_models(self) -> dict[str, Params]:
        return {name: model.load() for name, model in self.loss.frozen_models.items()}

    def state_shapes(self) -> TrainState:
        """Returns the state's shapes and dtypes, without making any weights."""
        others = {
            name: jax.eval_shape(self.mapped(model.zeros, (), self.sharding.weight_spec))
            for name, model in self.loss.frozen_models.items()
        }
        return jax.eval_shape(self._init, np.uint32(0), {})._replace(frozen_models=others)

    def state_shardings(self, state: TrainState) -> TrainState:
        """Returns the sharding of each of a state's arrays."""
        weights = NamedSharding(self.sharding.mesh, self.sharding.weight_spec)
        parts = weights, self.sharding.each_device, weights, self.updater.state_sharding, weights
        return TrainState(*map(jax.tree.broadcast, parts, state))

    def shard_state(
        self,
        params: Sequence[Params],
        inner_states: Mapping[int, OptState],
        frozen: Params,
        exchange_states: Sequence[Tree] = (None,),
    ) -> TrainState:
        """Puts a state on the mesh. Each process reads only its own part of any `LazyArray`.

        Args:
          params: the working weights of each group. Without local steps there is one.
          inner_states: the inner optimizer's state for each local device, by position.
          exchange_states: each group's state of a user's collective. None starts it afresh.
        """
        sharding = self.sharding
        ring, updater = self.updater.shard_state(inner_states)
        return TrainState(
            sharding.shard_each_group(params),
            ring._replace(exchange_state=sharding.shard_exchange_state(exchange_states)),
            sharding.shard_weights(frozen),
            updater,
            self._load_frozen_models(),
        )

    def optimizer_arrays(self, state: TrainState, group: int = 0) -> OptState:
        """Returns the inner optimizer's state as one device would have it, in `MeshArray`s."""
        return self.sharding.optimizer_arrays(self.updater.inner_state(state), group)

    def evaluate(
        self, state: TrainState, split: Split, before_batch: Callable[[], object] = bool
    ) -> Metrics:
        """Returns the task's metrics over all of a split, with `loss` among them.

        They are of the average of the weights, if the run keeps one. All processes call this.
        `before_batch` may raise, to give up.
        """
        weights = self._evaluated_weights(state)

        def score(batch: AnyBatch) -> Tree:
            note(Phase.EVALUATING)
            before_batch()
            with tracing_for_this_device():
                return self._score(weights, batch)

        def metrics(part: Split) -> Metrics:
            scores = collect_scores(score, self.loader.eval_batches(part))
            return self.task.metrics(scores, part, self.model_def.architecture)

        return split.metrics(metrics) if isinstance(split, Mixture) else metrics(split)

    def compile_evaluation(self, state: TrainState, split: Split) -> None:
        """Scores one batch, so that `evaluate` has nothing to compile. All processes call this."""
        note(Phase.COMPILING)
        batch = next(self.loader.eval_batches(split))
        with tracing_for_this_device():
            jax.block_until_ready(self._score(self._evaluated_weights(state), batch))

    def _evaluated_weights(self, state: TrainState) -> TrainState:
        return self.updater.with_model_weights(self._averaged(state)).only_weights()

    def _averaged(self, state: TrainState) -> TrainState:
        """Returns the state with the EMA for its weights. Only that moves, a weight at a time."""
        if not self.config.optimizer.ema_decay:
            return state
        sharding = self.sharding

        def place(name: str, x: MeshArray) -> jax.Array:
            # With FSDP each device already has the slice that it needs.
            average = x.local() if sharding.shards_weights else x.whole()
            return sharding.shard_weights({name: self.model_def.to_working(name, average)})[name]

        average = find_state(self.optimizer_arrays(state), AveragedState).average
        return state._replace(params=map_named(place, average.weights))

    @functools.cached_property
    def _score(self) -> jax.stages.Wrapped:
        def score(state: TrainState, batch: AnyBatch) -> Tree:
            models = self.loss.models(self.sharding.local(state.params), state, None)
            return self.loss.score(models, batch)

        return jax.jit(self.mapped(score, (self.sharding.specs, self.loader.specs), P()))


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
    """Builds a config's `Trainer`. It refuses what cannot run, and compiles nothing yet.

    Args:
      choices: values for the settings that are left open. By default, those of the boost level.
      architecture, shape: the model, and a batch's rows and length, where the config alone does
        not say them.
      route: what was chosen from the links.
    """
    config, chosen = boost.settle(config, choices)
    parts, route = parts or CustomParts(), route or Route()
    sizes = resolve_mesh(config.mesh)
    groups = local_groups(sizes, jax.process_count()) if config.optimizer.local_steps else 1
    sizes = dataclasses.replace(sizes, chips=max(config.mesh.chips, route.chips, groups))
    check_mesh_settings(config, sizes)
    check_backends(config.kernels)
    rows, length = shape or (config.train.batch_size, config.model.seq_len)

    policy = parts.policy or Policy.load(config.precision.policy)
    if isinstance(parts.model, nnx.Module):
        policy = policy.migrated(has_gated_mlp=False)
        model_def = module_def(parts.model, policy, config.kernels)
    else:
        a = architecture or from_scratch(config.model)
        policy = policy.migrated(has_gated_mlp=a.gated)
        model_def = transformer_def(a, policy, config.kernels, parts.block or Block)
        _plan_attention(config, model_def, length)
    model_def = model_def.training(parts.trainable, config.train.frozen, config.precision.frozen)

    task = _task(config, parts, model_def.architecture)
    mesh = make_mesh(sizes, route.order)
    of_a_group = in_a_group(sizes) if config.optimizer.local_steps else sizes
    layout = Layout(model_def.architecture, model_def.shapes, of_a_group)
    optimizer = make_optimizer(
        config,
        layout,
        policy,
        model_def.formats,
        _marked_branches(config, parts, model_def),
        inner=parts.optimizer,
        rule=parts.rule,
        markers=parts.markers,
        timed=timestamps,
        route=route,
    )
    sharding = StateSharding(mesh, layout, optimizer, *model_def.split(model_def.shapes))
    frozen_models = {
        name: FrozenModel.open(source, config, policy.preset, mesh, sizes)
        for name, source in task.models.items()
    }
    loss = TaskLoss(task, model_def, sharding, frozen_models)
    has_images = bool(model_def.architecture and model_def.architecture.reads_images)
    loader = BatchLoader(mesh, rows, length, config.train.micro_batches, has_images)
    if config.optimizer.local_steps:
        loader.require_rows_for_each_chip()
    return Trainer(config, chosen, parts, loss, _updater(config, sharding), loader, timestamps)


def _task(config: Config, parts: CustomParts, a: Architecture | None) -> Task:
    if parts.objective:
        return Objective(parts.objective)
    if a is None:
        return NextTokenObjective(next_token_loss(config.model.vocab_size or 1))
    return task_of(a)


def _updater(config: Config, sharding: StateSharding) -> Updater:
    if config.optimizer.local_steps:
        loop = outer_loop_for(config, list(sharding.layout.shapes))
        return LocalStepsUpdater(sharding, loop, config.train.steps)
    if config.optimizer.offload:
        return OffloadedUpdater(sharding)
    if sharding.optimizer.exchange.overlaps:
        return (StagedUpdater if channels.are_usable() else OverlappedUpdater)(sharding)
    return Updater(sharding)


def _marked_branches(config: Config, parts: CustomParts, model_def: ModelDef) -> Sequence[str]:
    """Returns the residual branches that will be handed loss scales.

    With our model and a user's objective, there are none unless loss_scale=layer asks for them.
    """
    by_layer = config.precision.loss_scale == "layer"
    if model_def.architecture:
        return model_def.branches if by_layer or not parts.objective else ()
    if by_layer and not (parts.objective and model_def.branches):
        raise UserError(
            "precision.loss_scale=layer needs a model that names its `branches`, and an objective "
            "that hands it context.scales; or use global"
        )
    return model_def.branches if parts.objective else ()


def _plan_attention(config: Config, model_def: ModelDef, length: int) -> AttentionPlan:
    """Returns the attention plan for whole rows. Refuses a named back end that cannot run it."""
    a, dtype = model_def.transformer, model_def.formats["blocks/0/attention/core"].activation_dtype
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
