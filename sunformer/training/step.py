"""The one training step: a `shard_map`, manual over every mesh axis, even on one device."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.config.fields import Config, check_mesh_settings
from sunformer.data.batches import Batch, Split
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import Weights
from sunformer.models.sharding import Layout
from sunformer.models.transformer import Transformer, outline
from sunformer.ops.attention import AttentionPlan, attention_plan
from sunformer.ops.attention.plan import recording
from sunformer.parallel import axes
from sunformer.parallel.axes import ALL, BATCH, EXPERT, SEQUENCE, TOKENS
from sunformer.parallel.exchange import Presharded
from sunformer.parallel.mesh import from_host, make_mesh, settled_mesh
from sunformer.parallel.timestamps import Phase, note
from sunformer.precision.markers import value_and_grad
from sunformer.precision.policy import Policy
from sunformer.precision.probes import Probes
from sunformer.precision.rules import ScalingRule
from sunformer.precision.scaling import own_state
from sunformer.training.optimizer import make_optimizer
from sunformer.training.placement import Placement, State
from sunformer.trees import Tree, by_name, map_named
from sunformer.tuning import boost

Metrics = dict[str, Any]


def summed_loss(
    model: Transformer, batch: Batch, scales: Probes = None, *, training: bool
) -> jax.Array:
    """Cross-entropy in float32, summed over the batch's real tokens."""
    counts = jnp.array(batch.real_tokens()) if training else None
    return _losses(model, batch, scales, counts)[0]


def _losses(model: Transformer, batch: Batch, scales: Probes, counts: jax.Array | None) -> Any:
    keys = None if counts is None else jax.random.wrap_key_data(batch.keys)
    inputs, targets, weights = map(jnp.asarray, batch[:3])
    return model.losses(inputs, targets, weights, keys, batch.packing, scales, counts)


def accumulate(function: Callable[[Batch], Tree], batch: Batch, pieces: int) -> Tree:
    """The sum of `function` over equal pieces of the batch, one at a time."""
    if pieces == 1:
        return function(batch)
    split = jax.tree.map(lambda x: x.reshape(pieces, -1, *x.shape[1:]), batch)
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], split))
    total, _ = jax.lax.scan(
        lambda total, piece: (optax.tree.add(total, function(piece)), None),
        optax.tree.zeros_like(shapes),
        split,
    )
    return total


def _plan_kernels(config: Config, a: Architecture, length: int, dtype: str) -> AttentionPlan:
    """How attention over whole rows will run. Refuses a named back end that cannot."""
    q, k = (
        jax.ShapeDtypeStruct((1, length, heads, a.head_size), dtype)
        for heads in (a.heads, a.kv_heads)
    )
    config.kernels.check()
    options = config.kernels.for_attention()
    options.update(causal=a.causal, dropout_rate=a.dropout, dropout_key=np.zeros(2, np.uint32))
    try:
        return attention_plan(q, k, k, **options)
    except ValueError as error:
        raise UserError(f"kernels: {error}") from None


class Trainer:
    """The model, the optimizer and the jitted functions of one resolved config.

    Args:
      choices: values for the settings that are left open. By default, those of the boost level.
      architecture, shape: the model, and a batch's rows and length, where the config alone does
        not say them.
      policy, rule: replace those that the config names.
      inner: replaces the config's update rule.
      markers: whether the model marks its branches. By default it does where there are scales to
        apply or underflow to measure.
      order: of the processes on the mesh.
      timed: whether the step emits timestamps.
    """

    def __init__(
        self,
        config: Config,
        choices: boost.Choices | None = None,
        *,
        architecture: Architecture | None = None,
        shape: tuple[int, int] | None = None,
        policy: Policy | None = None,
        rule: ScalingRule | None = None,
        markers: bool | None = None,
        inner: optax.GradientTransformation | None = None,
        order: Sequence[int] | None = None,
        timed: bool = False,
    ) -> None:
        self.architecture = a = architecture or from_scratch(config.model)
        self.rows, self.length = shape or (config.train.batch_size, config.model.seq_len)
        given: dict[str, Any] = {"policy": policy, "rule": rule, "markers": markers, "inner": inner}
        self.with_choices: Callable[..., Trainer] = functools.partial(
            Trainer, config, architecture=a, shape=shape, order=order, **given
        )
        config, self.chosen = boost.settle(config, choices)
        self.config, sizes = config, settled_mesh(config.mesh)
        check_mesh_settings(config, sizes)
        self.policy = policy or Policy.load(config.precision.policy)
        model, self.shapes = outline(a, self.policy, config.kernels)
        self.layout, self.mesh = Layout(a, self.shapes, sizes), make_mesh(sizes, order)
        self.first_place = list(self.mesh.devices.flat).index(self.mesh.local_devices[0])
        self.graph = nnx.graphdef(model)
        self.formats, self.branches = self.policy.resolve(model.layer_paths), model.branches
        dtype = self.formats["blocks/0/attention/core"].activation_dtype
        self.attention_plan = _plan_kernels(config, a, self.length, dtype)
        self.traced_plans: list[AttentionPlan] = []  # of the step's calls, once it is traced

        del given["policy"]
        self.optimizer = optimizer = make_optimizer(
            config, self.layout, self.policy, self.formats, self.branches, **given, timed=timed
        )
        self.scaling, self.collective = optimizer.scaling, optimizer.collective
        self.timed, self._exchange = timed, optimizer.exchange
        self.placement = Placement(
            self.mesh, self.layout, optimizer, self.shapes, offload=config.optimizer.offload
        )
        self._batch_loss = jax.jit(
            self.mapped(self._summed_loss, (self.placement.specs.params, P(BATCH)), P())
        )

    @functools.cached_property
    def step(self) -> Any:
        """From a state, which it uses up, and `step_inputs`, to the next state and its metrics."""
        specs = self.placement.specs
        step = self.mapped(self._step, (specs, P(BATCH), P(ALL)), (specs, P()))
        return self.placement.jit(step, self.state_shapes, NamedSharding(self.mesh, P()))

    def mapped(self, function: Callable[..., Tree], inputs: Tree, outputs: Tree) -> Any:
        if not self.config.precision.tf32:
            function = jax.default_matmul_precision("highest")(function)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    @property
    def rows_at_once(self) -> int:
        """The rows in one micro-batch on one device."""
        return -(-self.rows // (self._row_groups * self.config.train.micro_batches))

    @property
    def _row_groups(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in BATCH)

    def model(self, params: Tree) -> Transformer:
        return nnx.merge(self.graph, params)

    def _own_model(self, params: Tree) -> Transformer:
        """Inside the mapped step, from what this device keeps."""
        if not isinstance(exchange := self._exchange, Presharded):
            return self.model(params)
        shape = self.layout.block_shape
        return self.model(params).gathering(lambda name, x: exchange.gathered(x, shape(name)))

    def init(self, given: Weights | None = None) -> State:
        """Weights that are not given start fresh. Each device makes or gets only its own part."""
        seed = np.uint32(self.config.train.seed)
        if not given and not self.placement.stacks_weights:  # op by op, like layers compile once
            given = self._fresh(seed)
        return self.placement.settled(self._init(seed, self.placement.shard_weights(given or {})))

    def _fresh(self, seed: Any) -> dict[str, Any]:
        return by_name(
            nnx.state(Transformer(self.architecture, rngs=nnx.Rngs(jax.random.key(seed))))
        )

    def state_shapes(self) -> State:
        return jax.eval_shape(self._init, np.uint32(0), {})

    @functools.cached_property
    def _init(self) -> Any:
        def init(seed: jax.Array, given: Weights) -> State:
            fresh = self._fresh(seed)
            named = {k: self.placement.shard(k, x) for k, x in fresh.items() if k not in given}
            named |= self.placement.local(given)
            weights = map_named(lambda name, _: named[name], self.shapes)
            return State(
                self.placement.stacked(self.policy.cast(weights)),
                self.optimizer.transformation.init(weights),
            )

        specs = self.placement.specs
        return jax.jit(self.mapped(init, (P(), specs.params), specs))

    def gradients(self, state: State, batch: Batch) -> tuple[jax.Array, Tree, jax.Array, Metrics]:
        """Inside the mapped step: this device's part of the mean loss and of its gradient, the
        scales' statistics, and its part of what experts did."""
        timestamp = self._exchange.timestamp
        counts = timestamp(Phase.WAITING, (batch.weights.sum(), jnp.array(batch.real_tokens())))
        # In one message. A device whose batch is late keeps the others waiting here.
        counts = axes.total(jnp.append(*counts), BATCH)
        counts, batch = timestamp(Phase.COMPUTE, (jnp.maximum(counts, 1), batch))
        count = counts[0]

        def loss(params: Tree, piece: Batch, scales: Probes = None) -> tuple[jax.Array, Any]:
            total, auxiliary = _losses(self._own_model(params), piece, scales, counts[1:])
            return total / count + auxiliary.loss, (total / count, auxiliary.metrics)

        params, scales = self.placement.local(state.params), self.scaling.scales(state.optimizer)
        (_, (mean, experts)), grads, stats = accumulate(
            lambda piece: value_and_grad(loss, has_aux=True)(params, scales, piece),
            batch,
            self.config.train.micro_batches,
        )
        return mean, grads, stats, experts

    @jax.named_scope("optimizer")
    def update(self, state: State, grads: Tree, stats: jax.Array) -> State:
        """Inside the mapped step: the state after this device's part of the gradient is applied."""
        params, whole_along = self.placement.local(state.params), self.layout.whole_along
        grads = map_named(
            lambda name, x: axes.total(x, whole_along(name, (EXPERT, SEQUENCE))), grads
        )
        # The gradients are parts of a sum over the data axis, and the optimizer averages.
        updates, optimizer = self.optimizer.transformation.update(
            grads, state.optimizer, params, stats=stats, grad_scale=self.layout.mesh.data
        )
        return State(self.placement.stacked(optax.apply_updates(params, updates)), optimizer)

    def _step(self, state: State, batch: Batch, stop: jax.Array) -> tuple[State, Metrics]:
        with recording(self.traced_plans):
            loss, grads, stats, experts = self.gradients(state, batch)
        timestamp = self._exchange.timestamp
        # Summing the metrics first takes the wait for the slowest device out of the transfer.
        sums, stop, grads, stats = timestamp(
            Phase.WAITING, ({"loss": loss} | experts, stop, grads, stats)
        )
        sums = axes.total(sums, TOKENS) | {"stop": axes.total(stop.sum(), ALL)}
        sums, grads, stats = timestamp(Phase.TRANSFER, (sums, grads, stats))
        params, optimizer = self.update(state, grads, stats)
        metrics = sums | {
            "grad_norm": optimizer.grad_norm[0],
            "scaling": own_state(optimizer),
        }
        return State(timestamp(Phase.DONE, params), optimizer), metrics

    def step_inputs(self, split: Split, step: int, stop: bool = False) -> tuple[Batch, Any]:
        return self.batch(split, step), self.stop_flags(stop)

    def batch(self, split: Split, step: int) -> Batch:
        share, rows = self._share(split.rows, self.config.train.micro_batches)
        return self._joined(split.draw(self.config.train.seed, step, share), share, rows)

    def stop_flags(self, stop: bool) -> np.ndarray | jax.Array:
        """Whether this process wants to stop, for all of them to learn."""
        stops = np.full(self.mesh.size, stop, np.float32)
        alone = jax.process_count() == 1
        return stops if alone else from_host(stops, NamedSharding(self.mesh, P(ALL)))

    def on_devices(self, batch: Batch) -> Batch:
        """Starts to copy a step's batch there."""
        return jax.device_put(batch, NamedSharding(self.mesh, P(BATCH)))

    def _share(self, rows: int, pieces: int = 1) -> tuple[range, int]:
        """This process's rows of a batch that is padded to equal pieces, and the number of all."""
        each = -(-rows // (self._row_groups * pieces)) * pieces
        own, together = len(self.mesh.local_devices), self.mesh.size // self._row_groups
        first, last = self.first_place // together, (self.first_place + own - 1) // together
        return range(first * each, (last + 1) * each), each * self._row_groups

    def _joined(self, batch: Batch, share: range, rows: int) -> Batch:
        def join(x: np.ndarray) -> jax.Array:
            def part(index: Any) -> np.ndarray:
                start, stop, _ = index[0].indices(rows)
                return x[start - share.start : stop - share.start]

            sharding = NamedSharding(self.mesh, P(BATCH))
            return jax.make_array_from_callback((rows, *x.shape[1:]), sharding, part)

        return batch if jax.process_count() == 1 else jax.tree.map(join, batch)

    def _summed_loss(self, params: Tree, batch: Batch) -> jax.Array:
        loss = summed_loss(self._own_model(self.placement.local(params)), batch, training=False)
        return jnp.stack([axes.total(loss, TOKENS), axes.total(batch.weights.sum(), BATCH)])

    def evaluate(self, params: Tree, split: Split) -> float:
        """The mean loss over all of a split."""
        rows = -(-split.rows // self.config.train.micro_batches)
        share, padded = self._share(rows)
        sums = np.zeros(2)
        for batch in split.sweep(rows, share):
            note(Phase.EVALUATING)
            sums += np.array(self._batch_loss(params, self._joined(batch, share, padded)), float)
        return float(sums[0] / sums[1])
