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
from sunformer.parallel.collectives import Collective, Ring
from sunformer.parallel.optimizer import ring_adamw, ring_sharded
from sunformer.precision.calibration import calibrate
from sunformer.precision.formats import Format
from sunformer.precision.markers import branch, value_and_grad
from sunformer.precision.master import master_weights, with_policy
from sunformer.precision.policy import Policy
from sunformer.precision.rules import HeadroomRule, ScaleStatistics, ScalingRule
from sunformer.precision.scaling import with_loss_scaling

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
    "attention",
    "attention_plan",
    "branch",
    "calibrate",
    "choose_tiling",
    "flax_attention",
    "master_weights",
    "ring_adamw",
    "ring_sharded",
    "value_and_grad",
    "with_loss_scaling",
    "with_policy",
]
