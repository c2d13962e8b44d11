"""Faster transformer training in JAX.

The names in `__all__` and the command line are the public interface. Other modules may change.
"""

# ruff: noqa: F403, F405

import ast
import functools
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sunformer.api import *

__all__ = [
    "AttentionPlan",
    "Auxiliary",
    "Backend",
    "Block",
    "CausalLM",
    "Collective",
    "Config",
    "FeedForward",
    "Format",
    "GradientExchange",
    "HeadroomRule",
    "LabelTask",
    "Loss",
    "LossContext",
    "Model",
    "MultiHeadAttention",
    "Policy",
    "Ring",
    "ScaleStatistics",
    "ScalingRule",
    "SelfAttention",
    "StatefulCollective",
    "Task",
    "Tiling",
    "UserError",
    "accelerate",
    "activate",
    "add_norm",
    "attention",
    "attention_plan",
    "branch",
    "calibrate",
    "calibrate_policy",
    "check",
    "choose_tiling",
    "dot_product_attention",
    "embed",
    "evaluate",
    "export",
    "flat_metrics",
    "flax_attention",
    "fused_adamw",
    "generate",
    "keep_freed_memory",
    "linear",
    "linear_cross_entropy",
    "load_model",
    "load_weights",
    "local_steps",
    "master_weights",
    "muon",
    "predict",
    "register_format",
    "ring_adamw",
    "ring_sharded",
    "score",
    "sweep",
    "train",
    "value_and_grad",
    "with_loss_scaling",
    "with_policy",
]


@functools.cache
def _modules() -> dict[str, str]:
    """Maps each public name to its module. It parses api.py, as running that imports them all."""
    statements = ast.parse(Path(__file__).with_name("api.py").read_bytes()).body
    imports = [node for node in statements if isinstance(node, ast.ImportFrom)]
    return {alias.name: str(node.module) for node in imports for alias in node.names}


def __getattr__(name: str) -> object:
    """Imports a name's own module on first use, so that an op does not wait for the trainer."""
    if name in __all__:
        return getattr(importlib.import_module(_modules()[name]), name)
    if name.isidentifier() and importlib.util.find_spec(f"sunformer.{name}"):
        return importlib.import_module(f"sunformer.{name}")
    raise AttributeError(f"module 'sunformer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
