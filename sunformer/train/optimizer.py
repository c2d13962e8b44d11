"""The optimizer of a config: reduce, check for overflow, clip, AdamW, master weights, cast."""

import functools
import importlib
import os
import sys
from typing import Any

import jax
import optax

from sunformer.errors import UserError
from sunformer.ops.adamw import fused_adamw
from sunformer.parallel.collectives import Collective, Ring
from sunformer.parallel.exchange import COLLECTIVES
from sunformer.parallel.mesh import DATA
from sunformer.parallel.optimizer import RingOptimizer, ring_sharded
from sunformer.train.config import Config, OptimizerConfig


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
        mask=lambda params: jax.tree.map(lambda x: x.ndim >= 2, params),  # no gains or biases
    )


def collective_name(settings: OptimizerConfig, devices: int) -> str:
    """Resolves "auto", by the measurements in docs/benchmarks.md."""
    if settings.collective != "auto":
        return settings.collective
    if devices == 1:
        return "replicated"
    return "ring" if jax.default_backend() == "cpu" and jax.process_count() > 1 else "xla"


def distribute(
    inner: optax.GradientTransformation, settings: OptimizerConfig, devices: int
) -> RingOptimizer:
    name = collective_name(settings, devices)
    collective: str | Collective = name
    if name == "ring":
        collective = Ring(both_directions=settings.both_directions)
    elif name not in COLLECTIVES:
        if ":" not in name:
            raise UserError(
                f"optimizer.collective must be auto, {', '.join(COLLECTIVES)} or module:name; "
                f"got {name!r}"
            )
        collective = load_plugin("optimizer.collective", name, "reduce_scatter", "all_gather")
    return ring_sharded(
        inner,
        DATA,
        max_grad_norm=settings.max_grad_norm or None,
        collective=collective,
        bucket_bytes=settings.bucket_bytes,
        transport=settings.transport,
    )


def load_plugin(field: str, reference: str, *methods: str) -> Any:
    """The object named by `module:name`, or an instance of it if it is a class."""
    module, _, name = reference.partition(":")
    if not module or not name:
        raise UserError(f"{field} must look like module:name, got {reference!r}")
    if os.curdir not in sys.path:  # the installed command does not look there, as `python -m` does
        sys.path.append(os.curdir)
    try:
        found = getattr(importlib.import_module(module), name)
        plugin = found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError) as error:
        raise UserError(f"{field}={reference!r} cannot be loaded: {error}") from None
    if not all(hasattr(plugin, method) for method in methods):
        raise UserError(f"{field}={reference!r} needs the methods {' and '.join(methods)}")
    return plugin
