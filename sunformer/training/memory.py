"""Refuses a run that is too large for its devices, or for the host or container."""

import sys

import jax

from sunformer.errors import UserError
from sunformer.parallel.processes import Launch
from sunformer.perf.machine import available_memory_bytes
from sunformer.training.trainer import Trainer
from sunformer.trees import Tree

_SMALLER_STEP = (
    "lower train.batch_size or model.seq_len, raise train.micro_batches, or set model.remat"
)


def check(trainer: Trainer, state: float, temporaries: float, sure_share: float = 1) -> None:
    """Refuses a run that would be out of memory, given the bytes that one device needs.

    Only `sure_share` of the temporaries can count against a run.
    """
    devices = trainer.sharding.mesh.local_devices
    on_cpu = jax.default_backend() == "cpu"
    launch = Launch.own()
    processes = launch.processes if launch else 1  # known to be on this host
    scaled = jax.eval_shape(trainer.optimizer.scaling.init, trainer.sharding.shapes)
    # Frozen weights mostly stay with the pretrained model.
    weights = (
        trainer.sharding.shapes if trainer.config.model.pretrained else trainer.model_def.shapes
    )
    saved = weights, scaled.inner_state.inner_state
    host = available_memory_bytes()
    copy = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(saved))  # for a checkpoint
    if jax.process_count() > 1:  # each writes its own part, and on a CPU from the state itself
        copy = 0 if on_cpu else copy * processes // jax.process_count()
    if on_cpu:  # whose devices share the host's memory
        state, temporaries = (processes * len(devices) * x for x in (state, temporaries))
        limit, holder, remedy = host, "this machine or its container", "use a smaller model"
    else:
        limit = (devices[0].memory_stats() or {}).get("bytes_limit") or sys.maxsize
        holder = f"the part of each {devices[0].device_kind} that JAX may use"
        remedy = "use a smaller model, more devices with mesh.fsdp, or optimizer.offload"
    if state + sure_share * temporaries > limit:
        raise UserError(
            f"a step needs about {_size(state + temporaries)} of memory, and {holder} has "
            f"{_size(limit)}. Weights and optimizer state take {_size(state)} of that; "
            + (remedy if state > min(limit, temporaries) else _SMALLER_STEP)
        )
    saving = copy + state if on_cpu else copy
    if saving > host:
        raise UserError(
            f"saving a checkpoint needs about {_size(saving)} of memory, and this machine or its "
            f"container has {_size(host)}; use a smaller model"
        )


def check_compiled(trainer: Trainer, step: Tree) -> None:
    """Checks the compiler's memory analysis of a step, before the first one allocates."""
    for program in jax.tree.leaves(step):
        if sizes := program.memory_analysis():
            grown = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            check(trainer, sizes.argument_size_in_bytes, sizes.temp_size_in_bytes + grown)


def _size(count: float) -> str:
    unit, name = next((x for x in ((1e9, "GB"), (1e6, "MB")) if count >= x[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"
