"""Faster transformer training in JAX.

The names in `__all__` and the command line are the public interface. Other modules may change.
"""

from sunformer.ops.attention import (
    AttentionPlan,
    attention,
    attention_plan,
    choose_tiling,
    flax_attention,
)
