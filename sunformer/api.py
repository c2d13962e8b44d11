"""Where each name of `sunformer.__all__` comes from, for type checkers and for lazy imports."""
# ruff: noqa: F401

from sunformer.checkpoints.restoring import load_weights
from sunformer.checks.runner import check
from sunformer.config.fields import Config
from sunformer.errors import UserError
from sunformer.inference.generation import generate
from sunformer.inference.model import Model, load_model
from sunformer.inference.scoring import score
from sunformer.jobs.calibrate import calibrate_policy
from sunformer.jobs.embed import embed
from sunformer.jobs.evaluate import evaluate
from sunformer.jobs.export import export
from sunformer.jobs.predict import predict
from sunformer.jobs.sweep import sweep
from sunformer.jobs.train import train
from sunformer.jobs.user_hooks import flat_metrics
from sunformer.models.attention import MultiHeadAttention, SelfAttention
from sunformer.models.auxiliary import Auxiliary
from sunformer.models.block import Block
from sunformer.models.layers import FeedForward
from sunformer.ops.activation import activate
from sunformer.ops.adamw import fused_adamw
from sunformer.ops.attention import (
    AttentionPlan,
    Tiling,
    attention,
    attention_plan,
    choose_tiling,
    dot_product_attention,
    flax_attention,
)
from sunformer.ops.cross_entropy import linear_cross_entropy
from sunformer.ops.dispatch import Backend
from sunformer.ops.linear import linear
from sunformer.ops.muon import muon
from sunformer.ops.norm import add_norm
from sunformer.ops.number_formats import register_format
from sunformer.parallel.collectives import Collective, Ring
from sunformer.parallel.local_steps import local_steps
from sunformer.parallel.optimizer import ring_adamw, ring_sharded
from sunformer.parallel.stateful import GradientExchange, StatefulCollective
from sunformer.perf.allocator import keep_freed_memory
from sunformer.precision.accelerate import accelerate
from sunformer.precision.calibration import calibrate
from sunformer.precision.formats import Format
from sunformer.precision.markers import branch, value_and_grad
from sunformer.precision.master import master_weights, with_policy
from sunformer.precision.policy import Policy
from sunformer.precision.rules import HeadroomRule, ScaleStatistics, ScalingRule
from sunformer.precision.scaling import with_loss_scaling
from sunformer.tasks.base import Loss, LossContext, Task
from sunformer.tasks.causal_lm import CausalLM
from sunformer.tasks.labelled import LabelTask
