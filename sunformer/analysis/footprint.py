"""Estimates the memory that a step needs, from shapes alone."""

import collections
import dataclasses
import math

import jax

from sunformer.analysis.kernel_costs import Kernel, model_kernels
from sunformer.data.batches import Work
from sunformer.data.dataset import Dataset
from sunformer.models.sharding import Layout
from sunformer.ops.attention import Tiling
from sunformer.ops.cross_entropy import default_chunk
from sunformer.ops.dtypes import dtype_of
from sunformer.parallel.shards import shard_shape
from sunformer.precision.formats import Format
from sunformer.precision.policy import layer_of
from sunformer.training import memory
from sunformer.training.efficiency import STEP_PASSES
from sunformer.training.offload import OffloadedUpdater
from sunformer.training.optimizer import rounds_updates, transports
from sunformer.training.trainer import Trainer
from sunformer.trees import by_name

_RING_STATE_BYTES = 8  # its gradient norm, and its count of skipped steps
_SURE_SHARE = 0.25  # of the estimate for a step's temporaries. The compiler's figure comes later.


def check_fit(trainer: Trainer, dataset: Dataset) -> None:
    """Raises a UserError for a run that runs out of memory even if the estimate is far too high."""
    if _is_estimable(trainer):
        memory.check(trainer, *_step_bytes(trainer, dataset), _SURE_SHARE)


def host_bytes(trainer: Trainer, dataset: Dataset) -> int:
    """Estimates a run's arrays in the host's memory, with a copy of its state for a checkpoint."""
    if _is_estimable(trainer):
        state, temporaries = _step_bytes(trainer, dataset)
    else:  # float32 weights and two moments, and the gradients
        weights = 4 * sum(x.size for x in jax.tree.leaves(trainer.model_def.shapes))
        state, temporaries = 3 * weights, weights
    computing = state + temporaries if jax.default_backend() == "cpu" else 0
    return trainer.sharding.mesh.size * (state + computing)


def _is_estimable(trainer: Trainer) -> bool:
    """Returns whether the model and the data are ours. Of others only the compiler knows."""
    return trainer.parts.model is None and trainer.parts.data is None


def _step_bytes(trainer: Trainer, dataset: Dataset) -> tuple[int, int]:
    """Estimates one device's bytes of state, and of a step's temporaries, for our own model."""
    footprint = Footprint(trainer)
    layout, length = trainer.sharding.layout, trainer.loader.length
    share = trainer.loader.micro_batch_rows / trainer.loader.rows / layout.mesh.sequence
    work = Work(*(share * x for x in dataset.train.work))
    # Tiles change the traffic, and not what is saved.
    tiling = Tiling("none" if trainer.attention_plan.fusion == "none" else "fine", length, length)
    activations = footprint.passes(layout, work, length, tiling)[1]
    parts = footprint.parts(layout, round(activations))
    state = parts["weights"] + parts["optimizer_state"]
    return state, sum(parts.values()) - state


class Footprint:
    """The memory footprint of a run's model and optimizer on any layout, in one device's bytes."""

    def __init__(self, trainer: Trainer) -> None:
        model_def, updater = trainer.model_def, trainer.updater
        self.a, self.config = model_def.transformer, trainer.config
        self._policy = model_def.policy
        self._has_masters = trainer.optimizer.keeps_masters
        self._offload = updater.plan if isinstance(updater, OffloadedUpdater) else None
        # A user's block may lack our layers, or have weights outside any. It is costed as ours.
        self.formats = collections.defaultdict(Format, model_def.formats)
        state = by_name(jax.eval_shape(trainer.optimizer.scaling.init, trainer.sharding.shapes))
        frozen = jax.eval_shape(
            lambda x: {k: model_def.to_stored(k, x[k]) for k in model_def.frozen},
            by_name(model_def.shapes),
        )
        self._frozen_bytes = {  # of an element
            name: sum(y.size * y.dtype.itemsize for y in jax.tree.leaves(x))
            / max(math.prod(trainer.sharding.layout.shapes[name]), 1)
            for name, x in frozen.items()
        }
        self._state = [(trainer.sharding.layout.owner(path), x) for path, x in state.items()]

    def sizes(self, layout: Layout, sharded: bool) -> dict[str, int]:
        """Returns each parameter's elements on one device, `sharded` over the data axis or not."""
        shards = (layout.mesh.data or 1) if sharded else 1
        return {x: math.prod(shard_shape(layout.block_shape(x), shards)) for x in layout.shapes}

    def parts(self, layout: Layout, activations: int) -> dict[str, int]:
        """Returns the bytes of weights, gradients, optimizer state and activations, by name."""
        settings, a, formats = self.config.optimizer, self.a, self.formats
        local = self.sizes(layout, layout.mesh.fsdp)
        shards = self.sizes(layout, settings.collective != "replicated")
        share = {name: size / math.prod(layout.shapes[name]) for name, size in shards.items()}
        state = (
            round(x.dtype.itemsize * x.size * share.get(name or "", 1)) for name, x in self._state
        )
        itemsize = {k: dtype_of(formats[layer_of(k)].weights).itemsize for k in local}
        trained = sum(n for name, n in local.items() if name not in self._frozen_bytes)
        weights = (n * self._frozen_bytes.get(name, itemsize[name]) for name, n in local.items())
        memory = {
            "weights": round(sum(weights)),
            "gradients": 4 * trained * min(self.config.train.micro_batches, 2),
            "optimizer_state": _RING_STATE_BYTES + sum(state),
            "activations": activations,
        }
        updates = transports(settings, self._policy, layout)["weight_transport"]
        if rounds_updates(updates, layout) and not self._has_masters:  # as one device has none
            masters = (n for k, n in shards.items() if formats[layer_of(k)].weights == "float32")
            memory["optimizer_state"] += 4 * sum(masters)
        if settings.local_steps:  # shared weights and a correction, and at most a group's slices
            memory["optimizer_state"] += 8 * trained + 8 * trained // (layout.mesh.data or 1)
        if self._offload:  # a piece comes for its update, when the activations are gone
            piece = memory["optimizer_state"] // self._offload.count
            memory["optimizer_state"] = max(piece - activations, 0)
        if layout.mesh.fsdp:  # one block and what is outside blocks, with their gradients
            whole = self.sizes(layout, False)
            inside = sum(size for name, size in whole.items() if "blocks/" in name)
            at_once = sum(whole.values()) - inside + inside // (a.layers + a.encoder_layers)
            memory["gathered_weights"] = 8 * at_once
            if not a.remat:  # every block's are saved for the backward pass
                dtype = dtype_of(formats["blocks/0/mlp/out"].activation_dtype)
                memory["gathered_weights"] += inside * dtype.itemsize
        return memory

    def passes(
        self, layout: Layout, work: Work, length: int, tiling: Tiling
    ) -> tuple[list[Kernel], float]:
        """Returns the kernels of one micro-batch, and its peak bytes of activations."""
        mesh = layout.mesh
        weights = collections.Counter[str]()
        for name, size in self.sizes(layout, False).items():
            weights[layer_of(name)] += size
        split = ("heads", "kv_heads", "feed_forward", "vocab_size")
        a = dataclasses.replace(self.a, **{x: -(-getattr(self.a, x) // mesh.tensor) for x in split})
        chunk = self.config.kernels.loss_chunk or default_chunk(self.a.vocab_size)
        kernels = list(model_kernels(a, self.formats, weights, work, length, tiling, chunk))
        for number, (layer, kernel) in enumerate(kernels):
            if "/mlp/" in layer:  # has room for the tokens of every device on the expert axis
                kernels[number] = layer, kernel._replace(saved=kernel.saved * mesh.expert)

        inside = [kernel for layer, kernel in kernels if "blocks/" in layer]
        outside = [kernel for layer, kernel in kernels if "blocks/" not in layer]
        blocks = a.layers + a.encoder_layers
        saved = sum(kernel.saved for kernel in inside)
        one_block = saved / blocks  # the backward pass through a block needs as much again
        if a.remat:  # gradient checkpointing runs each block's forward pass again
            inside = [kernel.repeated((STEP_PASSES + 1) / STEP_PASSES) for kernel in inside]
            saved = one_block + blocks * 4 * work.tokens * a.width
        return inside + outside, saved + one_block + sum(kernel.saved for kernel in outside)
