"""The one training step: a `shard_map`, manual over every mesh axis, even on one device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.data.dataset import Batch, consecutive_windows, random_windows
from sunformer.errors import UserError
from sunformer.models.gpt import GPT
from sunformer.ops.attention import AttentionPlan, attention_plan
from sunformer.parallel.mesh import DATA, make_mesh
from sunformer.train.config import Config
from sunformer.train.optimizer import learning_rate, make_optimizer
from sunformer.trees import Tree

Metrics = dict[str, Any]


class State(NamedTuple):
    params: Tree
    optimizer: optax.OptState


def summed_loss(model: GPT, batch: Batch, *, training: bool) -> jax.Array:
    """Cross-entropy in float32, summed over the batch's real tokens."""
    logits = model(batch.inputs, jax.random.wrap_key_data(batch.keys) if training else None)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    return (losses * batch.weights).sum()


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


def _attention_plan(config: Config) -> AttentionPlan:
    model = config.model
    q, k = (
        jax.ShapeDtypeStruct((1, model.seq_len, heads, model.width // model.heads), jnp.float32)
        for heads in (model.heads, model.kv_heads or model.heads)
    )
    try:
        return attention_plan(
            *(q, k, k),
            causal=True,
            dropout_rate=model.dropout,
            dropout_key=np.zeros(2, np.uint32),
            fusion=model.attention_fusion,
            backend=model.attention_backend,
        )
    except ValueError as error:
        raise UserError(f"model.attention_backend: {error}") from None


class Trainer:
    """The model, the optimizer and the jitted functions of one resolved config."""

    def __init__(self, config: Config, mesh: Mesh | None = None) -> None:
        self.config, self.mesh = config, mesh or make_mesh()
        self.attention_plan = _attention_plan(config)
        self.graph = nnx.graphdef(nnx.eval_shape(self._new_model))
        self.optimizer = make_optimizer(config)
        self.step = jax.jit(self._mapped(self._step), donate_argnums=0)
        self.batch_loss = jax.jit(self._mapped(self._batch_loss))

    def _new_model(self) -> GPT:
        return GPT(self.config.model, rngs=nnx.Rngs(self.config.train.seed))

    def _mapped(self, function: Callable[[Tree, Batch], Tree]) -> Callable[[Tree, Batch], Tree]:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=(P(), P(DATA)), out_specs=P(), check_vma=False
        )

    def model(self, params: Tree) -> GPT:
        return nnx.merge(self.graph, params)

    def init(self) -> State:
        params = nnx.to_pure_dict(nnx.state(self._new_model()))
        return self.place(State(params, self.optimizer.init(params)))

    def place(self, state: State) -> State:
        return jax.device_put(state, NamedSharding(self.mesh, P()))

    def batch(self, tokens: np.ndarray, step: int) -> Batch:
        train = self.config.train
        batch = random_windows(
            tokens, train.batch_size, self.config.model.seq_len, train.seed, step
        )
        return batch.padded_to(self.mesh.size * train.micro_batches)

    def gradients(self, params: Tree, batch: Batch) -> tuple[jax.Array, Tree]:
        """Inside the mapped step: the mean loss over the global batch, and its gradient."""
        count = jnp.maximum(jax.lax.psum(batch.weights.sum(), DATA), 1)

        def loss(params: Tree, piece: Batch) -> jax.Array:
            return summed_loss(self.model(params), piece, training=True) / count

        pieces = self.config.train.micro_batches
        local = accumulate(lambda piece: jax.value_and_grad(loss)(params, piece), batch, pieces)
        return jax.lax.psum(local, DATA)

    def _step(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        loss, grads = self.gradients(state.params, batch)
        updates, optimizer = self.optimizer.update(grads, state.optimizer, state.params)
        metrics = {"loss": loss, "grad_norm": optax.tree.norm(grads)}
        count = optax.tree.get(state.optimizer, "ScaleByAdamState").count
        metrics["learning_rate"] = learning_rate(self.config)(count)
        return State(optax.apply_updates(state.params, updates), optimizer), metrics

    def _batch_loss(self, params: Tree, batch: Batch) -> jax.Array:
        return jax.lax.psum(summed_loss(self.model(params), batch, training=False), DATA)

    def evaluate(self, params: Tree, tokens: np.ndarray) -> float:
        """The mean loss over all of `tokens`, in separate windows."""
        train = self.config.train
        rows = -(-train.batch_size // train.micro_batches)
        batches = consecutive_windows(tokens, rows, self.config.model.seq_len)
        total = sum(float(self.batch_loss(params, x.padded_to(self.mesh.size))) for x in batches)
        return total / (len(tokens) - 1)
