"""Faster transformer training in JAX.

The names in `__all__` and the command line are the public interface. Other modules may change.
"""

from sunformer.models.layers import MultiHeadAttention
from sunformer.ops.attention import (
    AttentionPlan,
    Tiling,
    attention,
    attention_plan,
    choose_tiling,
    flax_attention,
)

__all__ = [
    "AttentionPlan",
    "MultiHeadAttention",
    "Tiling",
    "attention",
    "attention_plan",
    "choose_tiling",
    "flax_attention",
]
