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
from sunformer.training.offload import OffloadedUpdater
from sunformer.training.optimizer import rounds_updates, transports
from sunformer.training.trainer import Trainer
from sunformer.trees import by_name

_RING_STATE_BYTES = 8  # its gradient norm, and its count of skipped steps
_SURE_SHARE = 0.25  # of the estimate for a step's temporaries. The compiler's figure comes later.


def check_fit(trainer: Trainer, dataset: Dataset) -> None:
    """Refuses a run that cannot fit even if the estimate is far too high."""
    if trainer.parts.model is not None or trainer.parts.data is not None:
        return  # only the compiler knows, later on
    footprint, layout, length = Footprint(trainer), trainer.sharding.layout, trainer.loader.length
    share = trainer.loader.rows_at_once / trainer.loader.rows / layout.mesh.sequence
    work = Work(*(share * x for x in dataset.train.work))
    # Tiles change the traffic, and not what is held.
    tiling = Tiling("none" if trainer.attention_plan.fusion == "none" else "fine", length, length)
    activations = footprint.passes(layout, work, length, tiling)[1]
    parts = footprint.parts(layout, round(activations))
    state = parts["weights"] + parts["optimizer_state"]
    memory.check(trainer, state, sum(parts.values()) - state, _SURE_SHARE)


class Footprint:
    """A run's model and optimizer on any layout. Bytes are one device's."""

    def __init__(self, trainer: Trainer) -> None:
        self.a, self.config = trainer.model_def.transformer, trainer.config
        self._policy, self._has_masters = trainer.model_def.policy, trainer.optimizer.keeps_masters
        self._offload = (
            trainer.updater.plan if isinstance(trainer.updater, OffloadedUpdater) else None
        )
        # A user's block may lack our layers, or have weights outside any. It is costed as ours.
        self.formats = collections.defaultdict(Format, trainer.model_def.formats)
        state = by_name(
            jax.eval_shape(trainer.optimizer.scaling.init, trainer.sharding.shapes)
        ).items()
        network = trainer.model_def
        held = jax.eval_shape(
            lambda x: {k: network.held(k, x[k]) for k in network.frozen}, by_name(network.shapes)
        )
        self._frozen_bytes = {  # of an element
            name: sum(y.size * y.dtype.itemsize for y in jax.tree.leaves(x))
            / max(math.prod(trainer.sharding.layout.shapes[name]), 1)
            for name, x in held.items()
        }
        self._state = [(trainer.sharding.layout.owner(path), x) for path, x in state]

    def sizes(self, layout: Layout, sharded: bool) -> dict[str, int]:
        """Each parameter's elements on a device."""
        shards = layout.mesh.data or 1 if sharded else 1
        return {x: math.prod(shard_shape(layout.block_shape(x), shards)) for x in layout.shapes}

    def parts(self, layout: Layout, activations: int) -> dict[str, int]:
        settings, a, formats = self.config.optimizer, self.a, self.formats
        held, shards = (
            self.sizes(layout, layout.mesh.fsdp),
            self.sizes(layout, settings.collective != "replicated"),
        )
        share = {name: size / math.prod(layout.shapes[name]) for name, size in shards.items()}
        state = (
            round(x.dtype.itemsize * x.size * share.get(name or "", 1)) for name, x in self._state
        )
        each = {
            k: dtype_of(formats[layer_of(k)].weights).itemsize for k in held
        } | self._frozen_bytes
        trained = sum(n for name, n in held.items() if name not in self._frozen_bytes)
        memory = {
            "weights": round(sum(n * each[name] for name, n in held.items())),
            "gradients": 4 * trained * min(self.config.train.micro_batches, 2),
            "optimizer_state": _RING_STATE_BYTES + sum(state),
            "activations": activations,
        }
        updates = transports(settings, self._policy, layout)["weight_transport"]
        if rounds_updates(updates, layout) and not self._has_masters:  # as one device has none
            wide = (n for k, n in shards.items() if formats[layer_of(k)].weights == "float32")
            memory["optimizer_state"] += 4 * sum(wide)
        if self._offload:  # a piece comes for its update, when the activations are gone
            piece = memory["optimizer_state"] // self._offload.count
            memory["optimizer_state"] = max(piece - activations, 0)
        if layout.mesh.fsdp:  # one block and what is outside blocks, with their gradients
            whole = self.sizes(layout, False)
            inside = sum(size for name, size in whole.items() if "blocks/" in name)
            at_once = sum(whole.values()) - inside + inside // (a.layers + a.encoder_layers)
            saved = (
                0
                if a.remat
                else inside * dtype_of(formats["blocks/0/mlp/hidden"].activation_dtype).itemsize
            )
            memory["gathered_weights"] = 8 * at_once + saved
        return memory

    def passes(
        self, layout: Layout, work: Work, length: int, tiling: Tiling
    ) -> tuple[list[Kernel], float]:
        """The kernels of one micro-batch, and the most bytes of activations that it holds."""
        mesh, weights = layout.mesh, collections.Counter[str]()
        for name, size in self.sizes(layout, False).items():
            weights[layer_of(name)] += size
        cut = ("heads", "kv_heads", "feed_forward", "vocab_size")
        a = dataclasses.replace(self.a, **{x: -(-getattr(self.a, x) // mesh.tensor) for x in cut})
        chunk = self.config.kernels.loss_chunk or default_chunk(self.a.vocab_size)
        found = list(model_kernels(a, self.formats, weights, work, length, tiling, chunk))
        for number, (layer, kernel) in enumerate(found):
            if "/mlp/" in layer:  # has room for the tokens of every device on the expert axis
                found[number] = layer, kernel._replace(saved=kernel.saved * mesh.expert)

        inside = [kernel for layer, kernel in found if "blocks/" in layer]
        outside = [kernel for layer, kernel in found if "blocks/" not in layer]
        blocks, saved = a.layers + a.encoder_layers, sum(kernel.saved for kernel in inside)
        one_block = saved / blocks  # the backward pass through a block needs as much again
        if a.remat:  # a forward pass is a third of the work
            inside = [kernel.times(4 / 3) for kernel in inside]
            saved = one_block + blocks * 4 * work.tokens * a.width
        return inside + outside, saved + one_block + sum(kernel.saved for kernel in outside)
