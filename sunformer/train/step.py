"""The one training step: a `shard_map`, manual over every mesh axis, even on one device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.data.dataset import Batch, consecutive_windows, random_windows
from sunformer.errors import UserError
from sunformer.models.gpt import GPT
from sunformer.ops.attention import AttentionPlan, attention_plan
from sunformer.ops.backends import Backend
from sunformer.parallel.mesh import DATA, from_host, make_mesh, to_host
from sunformer.parallel.optimizer import RingState
from sunformer.precision.formats import SHORT_RANGE
from sunformer.precision.markers import value_and_grad
from sunformer.precision.master import with_policy
from sunformer.precision.policy import Policy
from sunformer.precision.probes import Probes
from sunformer.precision.rules import ScalingRule
from sunformer.precision.scaling import choose_mode, own_state, with_loss_scaling
from sunformer.train import boost
from sunformer.train.config import Config
from sunformer.train.optimizer import distribute, learning_rate, load_plugin, make_adamw
from sunformer.trees import Tree

Metrics = dict[str, Any]


class State(NamedTuple):
    params: Tree  # the working copy, whole on every device
    optimizer: RingState


STATE_SPECS = State(P(), P(DATA))  # type: ignore[arg-type]


def summed_loss(model: GPT, batch: Batch, scales: Probes = None, *, training: bool) -> jax.Array:
    """Cross-entropy in float32, summed over the batch's real tokens."""
    keys = jax.random.wrap_key_data(batch.keys) if training else None
    inputs, targets, weights = map(jnp.asarray, batch[:3])
    return model.loss(inputs, targets, weights, keys, scales)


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


def _plan_kernels(config: Config, dtype: str) -> AttentionPlan:
    """How attention will run. Refuses a named back end that cannot."""
    model = config.model
    q, k = (
        jax.ShapeDtypeStruct((1, model.seq_len, heads, model.width // model.heads), dtype)
        for heads in (model.heads, model.kv_heads or model.heads)
    )
    options = config.kernels.for_attention()
    options.update(causal=True, dropout_rate=model.dropout, dropout_key=np.zeros(2, np.uint32))
    try:
        for name in (config.kernels.backend, config.kernels.product_backend):
            Backend.named(name)
        return attention_plan(q, k, k, **options)
    except ValueError as error:
        raise UserError(f"kernels: {error}") from None


class Trainer:
    """The model, the optimizer and the jitted functions of one resolved config.

    Args:
      choices: values for the settings that are left open. By default, those of the boost level.
      policy, rule: replace those that the config names.
      markers: whether the model marks its branches. By default it does where there are scales to
        apply or underflow to measure.
    """

    def __init__(
        self,
        config: Config,
        choices: boost.Choices | None = None,
        *,
        policy: Policy | None = None,
        rule: ScalingRule | None = None,
        markers: bool | None = None,
    ) -> None:
        config, self.chosen = boost.settle(config, choices)
        self.config, self.mesh = config, make_mesh(config.mesh)
        self.policy = policy or Policy.load(config.precision.policy)
        model = nnx.eval_shape(self._new_model)
        self.graph, self.shapes = nnx.graphdef(model), nnx.to_pure_dict(nnx.state(model))
        self.formats, self.branches = self.policy.resolve(model.layer_paths), model.branches
        self.attention_plan = _plan_kernels(config, self.formats["blocks/0/attention/core"].compute)

        mode: str = config.precision.loss_scale
        mode = choose_mode(self.formats, self.branches) if mode == "auto" else mode
        if markers is None:
            markers = mode == "layer" or any(
                x.gradients in SHORT_RANGE for x in self.formats.values()
            )
        if rule is None and config.precision.rule:
            rule = load_plugin("precision.rule", config.precision.rule, "init", "update")
        self.scaling = with_loss_scaling(
            with_policy(make_adamw(config), self.policy, layers=self.formats),
            mode,
            branches=self.branches if markers else (),
            policy=self.policy,
            rule=rule,
        )
        self.optimizer = distribute(self.scaling, config.optimizer, self.mesh.size)

        step = self.mapped(self._step, (STATE_SPECS, P(DATA), P(DATA)), (STATE_SPECS, P()))
        self.step = jax.jit(step, donate_argnums=0)
        self._batch_loss = jax.jit(self.mapped(self._summed_loss, (P(), P(DATA)), P()))

    def _new_model(self) -> GPT:
        config = self.config
        return GPT(config.model, self.policy, config.kernels, rngs=nnx.Rngs(config.train.seed))

    def mapped(self, function: Callable[..., Tree], inputs: Tree, outputs: Tree) -> Any:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    @property
    def rows_at_once(self) -> int:
        """The examples in one micro-batch on one device."""
        train = self.config.train
        return -(-train.batch_size // (self.mesh.size * train.micro_batches))

    def model(self, params: Tree) -> GPT:
        return nnx.merge(self.graph, params)

    def init(self) -> State:
        weights = self.replicate(nnx.to_pure_dict(nnx.state(self._new_model())))
        return State(self.policy.cast(weights), self.optimizer.init_on(self.mesh, weights))

    def replicate(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: from_host(to_host(x), NamedSharding(self.mesh, P())), tree)

    def gradients(self, state: State, batch: Batch) -> tuple[jax.Array, Tree, jax.Array]:
        """Inside the mapped step: this device's part of the mean loss, its gradient and stats."""
        count = jnp.maximum(jax.lax.psum(batch.weights.sum(), DATA), 1)

        def loss(params: Tree, piece: Batch, scales: Probes = None) -> jax.Array:
            return summed_loss(self.model(params), piece, scales, training=True) / count

        scales, pieces = self.scaling.scales(state.optimizer), self.config.train.micro_batches
        return accumulate(lambda x: value_and_grad(loss)(state.params, scales, x), batch, pieces)

    @jax.named_scope("optimizer")
    def update(self, state: State, grads: Tree, stats: jax.Array) -> State:
        """Inside the mapped step: the state after this device's part of the gradient is applied."""
        # The gradients are parts of a sum, and the optimizer averages.
        updates, optimizer = self.optimizer.update(
            grads, state.optimizer, state.params, stats=stats, grad_scale=self.mesh.size
        )
        return State(optax.apply_updates(state.params, updates), optimizer)

    def _step(self, state: State, batch: Batch, stop: jax.Array) -> tuple[State, Metrics]:
        loss, grads, stats = self.gradients(state, batch)
        params, optimizer = self.update(state, grads, stats)
        count = optax.tree.get(state.optimizer, "ScaleByAdamState").count[0]
        metrics = jax.lax.psum({"loss": loss, "stop": stop.sum()}, DATA) | {
            "grad_norm": optimizer.grad_norm[0],
            "learning_rate": learning_rate(self.config)(count),
            "scaling": own_state(optimizer),
        }
        return State(params, optimizer), metrics

    def step_inputs(self, tokens: np.ndarray, step: int, stop: bool = False) -> tuple[Batch, Any]:
        """The step's batch, and whether this process wants to stop, for all of them to learn."""
        train, seq_len = self.config.train, self.config.model.seq_len
        share = self._share(train.batch_size, train.micro_batches)
        batch = random_windows(tokens, train.batch_size, seq_len, train.seed, step, share)
        return self._joined((batch, np.full(len(self.mesh.local_devices), stop, np.float32)))

    def _share(self, rows: int, pieces: int = 1) -> range:
        """This process's rows of a batch, once it is padded to equal pieces on every device."""
        each = -(-rows // (self.mesh.size * pieces)) * pieces * len(self.mesh.local_devices)
        return range(jax.process_index() * each, (jax.process_index() + 1) * each)

    def _joined(self, shares: Tree) -> Tree:
        if jax.process_count() == 1:
            return shares
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, P(DATA)), shares)

    def _summed_loss(self, params: Tree, batch: Batch) -> jax.Array:
        return jax.lax.psum(summed_loss(self.model(params), batch, training=False), DATA)

    def evaluate(self, params: Tree, tokens: np.ndarray) -> float:
        """The mean loss over all of `tokens`, in separate windows."""
        rows = -(-self.config.train.batch_size // self.config.train.micro_batches)
        batches = consecutive_windows(tokens, rows, self.config.model.seq_len, self._share(rows))
        total = sum(float(self._batch_loss(params, self._joined(batch))) for batch in batches)
        return total / (len(tokens) - 1)
