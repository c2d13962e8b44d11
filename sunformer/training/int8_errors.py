"""Measures the error that int8, float8 or a user's format leaves in each matmul of a run."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

from sunformer.batch import AnyBatch
from sunformer.data.batches import Split
from sunformer.models.layers import Layer, named_layers
from sunformer.models.transformer import Stack
from sunformer.ops.dispatch import tracing_for_this_device
from sunformer.ops.number_formats import is_quantized
from sunformer.parallel import axes, processes
from sunformer.parallel.axes import ALL, TENSOR
from sunformer.parallel.timestamps import Phase, note
from sunformer.perf.caches import compile_for_this_rank
from sunformer.precision.error_observers import MEASURED, ErrorObserver, LayerErrors, readings
from sunformer.precision.policy import Policy
from sunformer.training.state import TrainState
from sunformer.training.trainer import Trainer

Measured = dict[str, LayerErrors]  # by layer
_TOKENS = 512  # on each device, unless a row is longer


class ErrorMeter:
    """Runs a few rows forward and backward in float32, with an observer on each quantized layer."""

    def __init__(self, trainer: Trainer, *, of_float8: bool = False) -> None:
        """With `of_float8` it measures that format alone, in the layers that have it."""
        model_def = trainer.model_def
        self._layers = [
            layer
            for layer, format in model_def.formats.items()
            if any(x == "float8" if of_float8 else is_quantized(x) for x in format.products)
        ]
        self._formats = ("float8",) if of_float8 else (*model_def.policy.custom_formats, *MEASURED)
        self._trainer = trainer.with_policy(Policy()) if self._layers else trainer
        specs = trainer.sharding.specs, trainer.loader.specs
        self._run = jax.jit(trainer.mapped(self._on_device, specs, P()))
        self._compiled: jax.stages.Compiled | None = None

    def measure(self, state: TrainState, split: Split, step: int) -> Measured:
        """Returns the errors on that step's batch, if a layer is quantized. All processes call."""
        if not self._layers:
            return {}
        arguments = state.only_weights(), self._trainer.inputs(split, step)[0]
        if self._compiled is None:
            note(Phase.COMPILING)
            devices = list(self._trainer.sharding.mesh.devices.flat)
            with tracing_for_this_device():
                lowered = self._run.lower(*arguments)
            self._compiled = compile_for_this_rank(lowered, devices)
            processes.broadcast(None)  # Gloo gives up on a group's first meeting after 30 seconds
        note(Phase.EVALUATING)
        return readings([self._compiled(*arguments)])

    def _on_device(self, state: TrainState, batch: AnyBatch) -> dict[str, ErrorObserver]:
        trainer = self._trainer
        rows = trainer.loader.micro_batch_rows
        if trainer.is_ours:  # a user's loss may need all of them
            rows = min(rows, max(_TOKENS // trainer.loader.length, 1))
        batch = jax.tree.map(lambda x: x[:rows], batch)

        def loss(observers: dict[str, ErrorObserver]) -> jax.Array:
            models = trainer.loss.models(trainer.sharding.local(state.params), state, batch)
            # On the layers themselves, since a user's block or loss may pass no observers on.
            for _, layer in named_layers(models.trained):
                if layer.path in observers:
                    layer.probes = nnx.data({layer.path: _for_layer(observers[layer.path], layer)})
            for stack in (models.trained, getattr(models.trained, "encoder", None)):
                if isinstance(stack, Stack):
                    stack.scans_blocks = not stack.architecture.block
            counts = trainer.loss.count(models, batch)
            return trainer.loss.mean(models, batch, counts, None, observers)[0]

        observers = dict.fromkeys(self._layers, ErrorObserver.blank(self._formats))
        samples = jax.grad(loss)(observers)
        is_first = axes.index(TENSOR) == 0  # the others' partial sums could cancel this one's
        return axes.psum(jax.tree.map(lambda x: jnp.where(is_first, x, 0), samples), ALL)


def _for_layer(observer: ErrorObserver, layer: Layer) -> ErrorObserver:
    is_frozen = {"kernel", "table"} & set(layer.frozen)
    return observer.without_weight_gradient() if is_frozen else observer
