"""Boost levels: values for the settings that a config leaves open."""

import dataclasses
import operator
from typing import Any

import jax

from sunformer.config.fields import (
    FROM_PYTHON,
    FROM_SCRATCH_RATE,
    Config,
    refuse_ignored,
    warmup_steps,
)
from sunformer.config.files import updated
from sunformer.ops import cuda
from sunformer.ops.backends import attention_options

Choices = dict[str, Any]  # by dotted name


def allows(config: Config, field: str, value: Any = None) -> bool:
    """Returns whether a setting is left open, or has this value already."""
    return operator.attrgetter(field)(config) in ("auto", None, value)


def half_format() -> str:
    """Returns the preset in 16 bits that suits this accelerator, or float32 on a CPU."""
    if gpu := cuda.gpu():
        return "bfloat16" if gpu.has_bfloat16 else "float16"
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def _policy(config: Config) -> str:
    """Returns the level's preset. On a CPU, `train` may offer int8 in its place."""
    gpu = cuda.gpu()
    if config.boost == "O0":
        return "float32"
    if config.boost == "O1":  # every fused op, and on a GPU fused attention takes only 16 bits
        return "bfloat16" if gpu and gpu.has_bfloat16 else "float32"
    # Weights that were trained elsewhere may overflow float16, as Flan-T5's do.
    from_scratch = not (config.model.pretrained or config.model.module)
    return half_format() if from_scratch or half_format() != "float16" else "float32"


def level_choices(config: Config) -> Choices:
    """Returns the boost level's values for every setting but the precision policy."""
    if config.boost != "O0":
        return {}
    asked = attention_options(config.kernels)
    fused = asked["backend"] not in ("auto", "xla") or any(asked["tiles"])
    return {
        "optimizer.collective": "replicated",
        "kernels.backend": "xla",
        "kernels.attention_fusion": "auto" if fused else "none",
        "kernels.loss_chunk": config.train.batch_size * config.model.seq_len,
    }


def settle(config: Config, choices: Choices | None = None) -> tuple[Config, Choices]:
    """Fills the open settings from `choices` and the boost level. Also returns the values taken."""
    refuse_ignored(config)  # again, since it now names the parts that were given in Python
    offered = level_choices(config) | (choices or {})
    # Never an earlier attempt's choice: like the rest of the schedule, it follows the run's length.
    offered["optimizer.warmup_steps"] = warmup_steps(config)
    if not config.optimizer.name.startswith(FROM_PYTHON):
        offered.setdefault("optimizer.learning_rate", FROM_SCRATCH_RATE)
    if allows(config, "precision.policy") and "precision.policy" not in offered:
        offered = {"precision.policy": _policy(config)} | offered
    taken = {field: value for field, value in offered.items() if allows(config, field)}
    settled = dataclasses.replace(updated(config, taken), given=config.given)
    return settled, taken
