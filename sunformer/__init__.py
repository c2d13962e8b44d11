"""Faster transformer training in JAX.

The names in `__all__` and the command line are the public interface. Other modules may change.
"""

# ruff: noqa: F403, F405

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sunformer.api import *

__all__ = [
    "AttentionPlan",
    "Collective",
    "Format",
    "HeadroomRule",
    "MultiHeadAttention",
    "Policy",
    "Ring",
    "ScaleStatistics",
    "ScalingRule",
    "Tiling",
    "activate",
    "add_norm",
    "attention",
    "attention_plan",
    "branch",
    "calibrate",
    "choose_tiling",
    "flax_attention",
    "fused_adamw",
    "generate",
    "keep_freed_memory",
    "linear",
    "linear_cross_entropy",
    "load_model",
    "master_weights",
    "ring_adamw",
    "ring_sharded",
    "value_and_grad",
    "with_loss_scaling",
    "with_policy",
]


def __getattr__(name: str) -> object:
    """JAX takes seconds to import, and the command line has work to do before that."""
    if name in __all__:
        return getattr(importlib.import_module("sunformer.api"), name)
    if name.isidentifier() and importlib.util.find_spec(f"sunformer.{name}"):
        return importlib.import_module(f"sunformer.{name}")
    raise AttributeError(f"module 'sunformer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
