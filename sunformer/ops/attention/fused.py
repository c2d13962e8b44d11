"""The differentiable inner function of the fused back ends.

It returns the log-sum-exp beside the output and accepts a cotangent for both, so that results
over shards of the keys can be merged.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from sunformer.ops.attention import cuda, cudnn, native, xla
from sunformer.ops.attention.plan import AttentionPlan
from sunformer.ops.attention.problem import Operands, Options, Softmax
from sunformer.ops.attention.tiling import Tiling
from sunformer.ops.sharding import vary_like

Plans = tuple[tuple[str, AttentionPlan], ...]  # by platform


def attend(operands: Operands, options: Options, plans: Plans) -> tuple[jax.Array, jax.Array]:
    """The output (B, T, H, E) and the float32 log-sum-exp (B, H, T)."""
    return _attend(vary_like(operands, operands), options, plans)


def _on_platform(plans: Plans, run: Callable[..., Any], *arrays: Any) -> Any:
    """Calls `run(back end, its extra arguments, ...)` with the plan chosen at lowering."""

    def branch(plan: AttentionPlan, *arrays: Any) -> Any:
        if plan.backend in ("cuda", "cudnn"):
            return run(cuda if plan.backend == "cuda" else cudnn, {}, *arrays)
        tiling = Tiling._make((plan.fusion, plan.query_tile, plan.key_tile))
        if plan.backend == "native":
            return run(native, {"tiling": tiling, "isa": plan.instruction_set}, *arrays)
        return run(xla, {"tiling": tiling}, *arrays)

    branches = {platform: functools.partial(branch, plan) for platform, plan in plans}
    return jax.lax.platform_dependent(*arrays, **branches)


# Jitted so that like layers share one trace.
@functools.partial(jax.jit, static_argnums=(1, 2))
def forward(operands: Operands, options: Options, plans: Plans) -> Softmax:
    def run(backend: Any, extras: dict[str, Any], operands: Operands) -> Softmax:
        return backend.forward(operands, options, **extras)

    return _on_platform(plans, run, operands)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def backward(arrays: tuple[Any, ...], options: Options, plans: Plans, wants_bias: bool) -> Any:
    def run(backend: Any, extras: dict[str, Any], *arrays: Any) -> Any:
        gradients = backend.backward(*arrays, options, wants_bias=wants_bias, **extras)
        if not wants_bias:
            return gradients
        shared = [axis for axis, size in enumerate(arrays[0].bias.shape) if size == 1]
        return gradients._replace(d_bias=gradients.d_bias.sum(shared, keepdims=True))

    return _on_platform(plans, run, *arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attend(operands: Operands, options: Options, plans: Plans) -> tuple[jax.Array, jax.Array]:
    out, peak, logsum = forward(operands, dataclasses.replace(options, forward_only=True), plans)
    return out, peak + logsum


def _attend_forward(primals: Any, options: Options, plans: Plans) -> tuple[Any, Any]:
    operands = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    saved = forward(operands, options, plans)
    # Residuals hold no static values, so the structure says whether the bias needs a gradient.
    wants_bias = () if primals.bias is not None and primals.bias.perturbed else None
    return (saved.out, saved.peak + saved.logsum), (operands, saved, wants_bias)


def _attend_backward(options: Options, plans: Plans, residuals: Any, cotangents: Any) -> Any:
    operands, saved, wants_bias = residuals
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    d_out = jnp.zeros_like(saved.out) if d_out is None else d_out
    gradients = backward((operands, saved, d_out, d_lse), options, plans, wants_bias is not None)
    return (Operands(*gradients, *[None] * 5),)


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
