"""Boost levels: values for the settings that a config leaves open."""

import operator
from typing import Any

import jax

from sunformer.ops import native
from sunformer.train.config import Config
from sunformer.train.config_files import updated

Choices = dict[str, Any]  # by dotted name


def allows(config: Config, field: str, value: Any = None) -> bool:
    """Whether a setting is open, or has this value already."""
    return operator.attrgetter(field)(config) in ("auto", None, value)


def fastest_policy() -> str:
    """bfloat16 where the device multiplies it faster than float32."""
    if jax.default_backend() == "cpu":
        paired = native.library() and native.is_paired(native.instruction_set(), "bfloat16")
        return "bfloat16" if paired else "float32"
    generation = getattr(jax.local_devices()[0], "compute_capability", "")
    return (
        "float16" if generation.startswith(("6.", "7.")) else "bfloat16"
    )  # NVIDIA's before Ampere


def level_choices(config: Config) -> Choices:
    if config.boost != "O0":
        return {"precision.policy": "float32" if config.boost == "O1" else fastest_policy()}
    asked = config.kernels.for_attention()
    fused = asked["backend"] in ("native", "cudnn") or any(asked["tiles"])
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
