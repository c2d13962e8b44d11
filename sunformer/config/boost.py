"""Boost levels: values for the settings that a config leaves open."""

import operator
from typing import Any

import jax

from sunformer.config.fields import Config
from sunformer.config.files import updated
from sunformer.ops import cuda, native

Choices = dict[str, Any]  # by dotted name


def allows(config: Config, field: str, value: Any = None) -> bool:
    """Whether a setting is open, or has this value already."""
    return operator.attrgetter(field)(config) in ("auto", None, value)


def fastest_policy() -> str:
    """bfloat16 where the device multiplies it faster than float32."""
    if gpu := cuda.gpu():
        return "bfloat16" if gpu.has_bfloat16 else "float16"
    if jax.default_backend() == "cpu":
        paired = native.library() and native.is_paired(native.instruction_set(), "bfloat16")
        return "bfloat16" if paired else "float32"
    return "bfloat16"


def level_choices(config: Config) -> Choices:
    if config.boost != "O0":
        # O1 is every fused op, and on a GPU fused attention takes only 16 bits.
        wide = config.boost == "O1" and not ((gpu := cuda.gpu()) and gpu.has_bfloat16)
        return {"precision.policy": "float32" if wide else fastest_policy()}
    asked = config.kernels.for_attention()
    fused = asked["backend"] not in ("auto", "xla") or any(asked["tiles"])
    return {
        "precision.policy": "float32",
        "optimizer.collective": "replicated",
        "kernels.backend": "xla",
        "kernels.attention_fusion": "auto" if fused else "none",
        "kernels.loss_chunk": config.train.batch_size * config.model.seq_len,
    }


def settle(config: Config, choices: Choices | None = None) -> tuple[Config, Choices]:
    """`config` with its open settings taken from `choices` and its level, and the values taken."""
    offered = level_choices(config) | (choices or {})
    taken = {field: value for field, value in offered.items() if allows(config, field)}
    return updated(config, taken), taken
