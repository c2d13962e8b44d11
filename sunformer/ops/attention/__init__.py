"""Flash attention: one public function, a plain reference, and a file per back end."""

from sunformer.ops.attention.api import attention, attention_plan
from sunformer.ops.attention.flax_hook import flax_attention
from sunformer.ops.attention.jax_hook import dot_product_attention
from sunformer.ops.attention.tiling import AttentionPlan, Tiling, choose_tiling

__all__ = [
    "AttentionPlan",
    "Tiling",
    "attention",
    "attention_plan",
    "choose_tiling",
    "dot_product_attention",
    "flax_attention",
]
