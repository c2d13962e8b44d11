"""Monitors the quantization error of int8 matmuls, and warns where it is high or growing."""

import logging
import math

import jax
from flax import nnx
from jax.sharding import PartitionSpec as P

from sunformer.batch import AnyBatch
from sunformer.data.batches import Split
from sunformer.models.layers import named_layers
from sunformer.ops import int8
from sunformer.parallel import axes
from sunformer.parallel.axes import ALL
from sunformer.precision.error_observers import ErrorObserver, readings
from sunformer.training.state import TrainState
from sunformer.training.trainer import Trainer

Errors = dict[str, float]  # by layer: the largest among its int8 matmuls
HARMLESS, TOO_HIGH, GROWTH = 0.03, 0.1, 2
_MOST_NAMED = 3
log = logging.getLogger("sunformer")


class Drift:
    """A monitor of each layer's int8 error. Every process must call `measure`.

    That costs about a step on a few rows, once compiled.
    """

    def __init__(self, trainer: Trainer, first: Errors) -> None:
        """Sets up the observers. `first` is the first measurement, if a resumed run has one."""
        self._trainer = trainer
        self._warned = set[str]()
        self.first = first
        self._observers = {
            layer: ErrorObserver.of(
                *((x,) if x in int8.FORMATS else ("float32",) for x in format.products)
            )
            for layer, format in trainer.model_def.formats.items()
            if set(format.products) & set(int8.FORMATS)
        }
        specs = trainer.sharding.specs, trainer.loader.specs
        self._run = jax.jit(trainer.mapped(self._on_device, specs, P()))

    def measure(self, state: TrainState, split: Split, step: int) -> Errors:
        """Returns each int8 layer's relative error on that step's batch; nothing without int8."""
        if not self._observers:
            return {}
        batch, _ = self._trainer.inputs(split, step)
        found = readings(self._run(state.only_weights(), batch))
        errors = {
            layer: max(error for each in reading.errors.values() for error in each.values())
            for layer, reading in found.items()
        }
        errors = {layer: x for layer, x in errors.items() if math.isfinite(x)}  # skips are logged
        self.first = errors | self.first
        self._warn(errors, step)
        return errors

    def _on_device(self, state: TrainState, batch: AnyBatch) -> dict[str, ErrorObserver]:
        trainer = self._trainer
        rows = min(trainer.loader.micro_batch_rows, -(-int8.BLOCK // trainer.loader.length))
        batch = jax.tree.map(lambda x: x[:rows], batch)

        def loss(observers: dict[str, ErrorObserver]) -> jax.Array:
            models = trainer.loss.models(trainer.sharding.local(state.params), state, batch)
            counts = trainer.loss.count(models, batch)
            # A user's model or loss may pass no observers on.
            for _, layer in named_layers(models.trained):
                layer.probes = nnx.data(observers)
            return trainer.loss.mean(models, batch, counts, None)[0]

        return axes.psum(jax.grad(loss)(self._observers), ALL)

    def _warn(self, errors: Errors, step: int) -> None:
        def has_drifted(layer: str) -> bool:
            return errors[layer] > min(TOO_HIGH, max(HARMLESS, GROWTH * self.first[layer]))

        new = sorted(set(filter(has_drifted, errors)) - self._warned, key=lambda x: -errors[x])
        self._warned.update(new)
        if not new:
            return
        named = [
            f"{errors[x]:.1%} in {x}"
            + f" (from {self.first[x]:.1%})" * (errors[x] != self.first[x])
            for x in new[:_MOST_NAMED]
        ]
        more = f", and high in {len(new) - _MOST_NAMED} more" if len(new) > _MOST_NAMED else ""
        log.warning(
            "At step %d int8's error is %s%s. Calibrating with dtype=int8 finds a policy "
            "that bounds it, and a run can resume with that",
            *(step, ", ".join(named), more),
        )
