"""What a compiled program holds and sends."""

import collections
import math
import re
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments.workloads import random_tokens
from sunformer.data.batches import Split
from sunformer.data.cache import INDEX, Tokenized
from sunformer.data.packing import pack
from sunformer.tasks.masked_lm import MaskingCollator
from sunformer.training.trainer import Trainer
from sunformer.tuning.candidates import optimizer_step

_BYTES = {"u8": 1, "f32": 4, "s32": 4, "u32": 4, "bf16": 2, "f16": 2, "u16": 2, "pred": 1}
_COLLECTIVE = re.compile(
    r"= (.*?) (collective-permute|all-reduce|reduce-scatter|all-gather|all-to-all)(?:-done)?\("
)


def result_bytes(hlo: str) -> collections.Counter[str]:
    """Counts one device's bytes in the results of each kind of collective, over all loop trips."""
    return _tally(hlo)[0]


def _tally(hlo: str) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """Counts the bytes and the calls of each kind of collective in an HLO module."""
    totals, calls = collections.Counter[str](), collections.Counter[str]()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

    def count(name: str, trips: int) -> None:
        for line in bodies[name].splitlines():
            if found := _COLLECTIVE.search(line):
                calls[found[2]] += trips
                for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", found[1]):
                    size = math.prod(map(int, re.findall(r"\d+", sizes)))
                    totals[found[2]] += trips * size * _BYTES[dtype]
            loop = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for callee in re.findall(r"(?:body|calls|to_apply)=(%[\w.-]+)", line):
                count(callee, trips * (int(loop[1]) if loop else 1))

    count(re.findall(r"^ENTRY (%\S+)", hlo, re.M)[0], 1)
    return totals, calls


def temporary_bytes(compiled: jax.stages.Compiled) -> int:
    return getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)


def sent_bytes(hlo: str, devices: int) -> float:
    """Counts the bytes that a device sends. XLA's own collectives count as if run on a ring."""
    share = (devices - 1) / devices
    per_byte = {"collective-permute": 1, "all-reduce": 2 * share, "reduce-scatter": devices - 1}
    return sum(size * per_byte.get(kind, share) for kind, size in result_bytes(hlo).items())


class OptimizerSizes(NamedTuple):
    """The optimizer's memory and traffic on one device."""

    weight_bytes: int  # in float32
    state_bytes: int
    sent_bytes: float
    ring_bytes: int  # those that collective-permute sends
    hops: int


def compiled_optimizer(trainer: Trainer) -> OptimizerSizes:
    compiled: Any = (
        optimizer_step(trainer).lower(trainer.state_shapes(), trainer.model_def.shapes).compile()
    )
    leaves = map(
        jax.tree.leaves, (compiled.out_info[0].optimizer, compiled.output_shardings[0].optimizer)
    )
    state = sum(
        x.dtype.itemsize * math.prod(y.shard_shape(x.shape)) for x, y in zip(*leaves, strict=True)
    )
    weights, hlo = (
        sum(4 * x.size for x in jax.tree.leaves(trainer.model_def.shapes)),
        compiled.as_text(),
    )
    ring_bytes, hops = (counts["collective-permute"] for counts in _tally(hlo))
    return OptimizerSizes(
        weights, state, sent_bytes(hlo, trainer.sharding.mesh.size), ring_bytes, hops
    )


def compiled_step(trainer: Trainer) -> Any:
    """Compiles the training step from shapes alone, so that no weight is made."""
    shapes = trainer.state_shapes()
    state = jax.tree.map(
        lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where),
        shapes,
        trainer.state_shardings(shapes),
    )
    return trainer.step.lower(state, *trainer.inputs(_rows_like(trainer), 0)).compile()


def _rows_like(trainer: Trainer) -> Split:
    """Returns random rows of full length. An encoder's have the usual share masked."""
    windows, length = random_tokens(trainer.config), trainer.loader.length
    if trainer.model_def.transformer.causal:
        return windows
    entries = np.zeros(trainer.loader.rows, INDEX)
    entries["length"] = length
    tokens = windows.take(np.arange(trainer.loader.rows * length) % windows.size)
    data = Tokenized(tokens, tokens >= 0, entries, [])
    collator = MaskingCollator(causal=False, mask_token=0, vocab_size=1)
    return pack(collator, data, np.arange(trainer.loader.rows), None, trainer.loader.rows, length)


def step_memory(trainer: Trainer) -> int:
    """Returns the bytes of one device's state, batch and temporaries."""
    sizes = compiled_step(trainer).memory_analysis()
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes


class DeviceBytes(NamedTuple):
    """A device's peak bytes over a step's programs, with what they take from the host."""

    weights_and_state: int
    peak: int  # with gradients, activations and all else


def device_bytes(trainer: Trainer) -> DeviceBytes:
    first, *later = jax.tree.leaves(compiled_step(trainer))
    pending = jax.tree.leaves(first.out_info[0].updater) if later else []
    gradients = sum(x.size * x.dtype.itemsize for x in pending) // trainer.sharding.mesh.size
    sizes = [x.memory_analysis() for x in (first, *later)]
    held = [x.argument_size_in_bytes for x in sizes]  # after the first, with the gradients
    grown = [x.temp_size_in_bytes + x.output_size_in_bytes - x.alias_size_in_bytes for x in sizes]
    peak = max(map(sum, zip(held, grown, strict=True)))
    return DeviceBytes(max([held[0], *(x - gradients for x in held[1:])]), peak)
