"""The optimizer of a config: reduce, check for overflow, clip, AdamW, master weights, cast."""

import dataclasses
import functools
from typing import Any

import jax
import optax

from sunformer.config.fields import Config, OptimizerConfig
from sunformer.errors import UserError
from sunformer.models.sharding import Layout
from sunformer.ops.adamw import fused_adamw
from sunformer.parallel.axes import DATA, EXPERT, SEQUENCE, TENSOR
from sunformer.parallel.collectives import Collective, MarkedRing, Ring
from sunformer.parallel.exchange import COLLECTIVES, Exchange, Presharded, make_exchange
from sunformer.parallel.marks import mark, unmarked
from sunformer.plugins import load_plugin
from sunformer.trees import Tree, map_named


def learning_rate(config: Config) -> optax.Schedule:
    peak, steps = config.optimizer.learning_rate, config.train.steps
    warmup = min(config.optimizer.warmup_steps, steps // 10)
    return optax.warmup_cosine_decay_schedule(
        init_value=peak / (warmup + 1),  # so that the first step is not wasted
        peak_value=peak,
        warmup_steps=warmup,
        decay_steps=steps,
        end_value=peak * config.optimizer.final_fraction,
    )


def decay_mask(params: Tree) -> Tree:
    """No gains, and no biases, not even a stack of them."""
    return map_named(lambda name, x: x.ndim >= 2 and not name.endswith("bias"), params)


def make_adamw(config: Config) -> optax.GradientTransformation:
    backend = config.kernels.backend
    adamw: Any = (
        optax.adamw if backend == "xla" else functools.partial(fused_adamw, backend=backend)
    )
    return adamw(
        learning_rate(config),
        b1=config.optimizer.beta1,
        b2=config.optimizer.beta2,
        weight_decay=config.optimizer.weight_decay,
        mask=decay_mask,
    )


def collective_name(settings: OptimizerConfig, devices: int) -> str:
    """Resolves "auto", by the measurements in docs/benchmarks.md."""
    if settings.collective != "auto":
        return settings.collective
    if devices == 1:
        return "replicated"
    return "ring" if jax.default_backend() == "cpu" and jax.process_count() > 1 else "xla"


def choose_exchange(settings: OptimizerConfig, layout: Layout, timed: bool) -> Exchange:
    mesh = layout.mesh
    name = collective_name(settings, mesh.data or 1)
    collective: str | Collective = name
    if name == "ring":
        ring = MarkedRing if timed and jax.process_count() > 1 else Ring
        collective = ring(both_directions=settings.both_directions)
    elif name not in COLLECTIVES:
        if ":" not in name:
            raise UserError(
                f"optimizer.collective must be auto, {', '.join(COLLECTIVES)} or module:name; "
                f"got {name!r}"
            )
        collective = load_plugin("optimizer.collective", name, "reduce_scatter", "all_gather")
    others = tuple(axis for axis in (EXPERT, SEQUENCE, TENSOR) if getattr(mesh, axis) > 1)
    exchange = make_exchange(DATA, collective, settings.bucket_bytes, settings.transport)
    exchange = dataclasses.replace(
        exchange, others=others, copies=layout.copies, mark=mark if timed else unmarked
    )
    return Presharded(**vars(exchange)) if mesh.fsdp and mesh.data != 1 else exchange
