"""The differentiable inner function of the fused back ends.

It returns the log-sum-exp beside the output and accepts a cotangent for both, so that results
over shards of the keys can be merged.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from sunformer.ops.attention.problem import Backward, Gradients, Operands, Options, Softmax
from sunformer.ops.attention.scores import along_diagonals, written_out
from sunformer.ops.attention.tiling import AttentionPlan
from sunformer.ops.dispatch import NATIVE, XLA, Backend, Kernels, on_platform
from sunformer.ops.sharding import vary_like
from sunformer.trees import Tree

Plans = tuple[tuple[str, AttentionPlan], ...]  # by platform


def attend(operands: Operands, options: Options, plans: Plans) -> tuple[jax.Array, jax.Array]:
    """The output (B, T, H, E) and the float32 log-sum-exp (B, H, T)."""
    return _attend(vary_like(operands, operands), options, plans)


def _kernels(plan: AttentionPlan) -> Kernels:
    return Backend.named(plan.backend).kernels("attention")


def _readable(
    plan: AttentionPlan, operands: Operands, options: Options
) -> tuple[Operands, Options]:
    reads_distances = plan.backend in (XLA.name, NATIVE.name)
    return (operands, options) if reads_distances else written_out(operands, options)


# Jitted so that like layers share one trace.
@functools.partial(jax.jit, static_argnums=(1, 2))
def forward(operands: Operands, options: Options, plans: Plans) -> Softmax:
    def run(plan: AttentionPlan, operands: Operands) -> Softmax:
        return _kernels(plan).forward(*_readable(plan, operands, options), plan)

    return on_platform(run, dict(plans), operands)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def backward(arrays: Backward, options: Options, plans: Plans, wants_bias: bool) -> Gradients:
    def run(plan: AttentionPlan, arrays: Backward) -> Gradients:
        operands, own = _readable(plan, arrays[0], options)
        gradients = _kernels(plan).backward((operands, *arrays[1:]), own, plan, wants_bias)
        if not wants_bias or (bias := arrays[0].bias) is None:
            return gradients
        if own != options:
            gradients = gradients._replace(d_bias=along_diagonals(gradients.d_bias))
        shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
        return gradients._replace(d_bias=gradients.d_bias.sum(shared, keepdims=True))

    return on_platform(run, dict(plans), arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attend(operands: Operands, options: Options, plans: Plans) -> tuple[jax.Array, jax.Array]:
    out, peak, logsum = forward(operands, dataclasses.replace(options, forward_only=True), plans)
    return out, peak + logsum


def _attend_forward(primals: Tree, options: Options, plans: Plans) -> tuple[Tree, Tree]:
    operands = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    saved = forward(operands, options, plans)
    # Residuals hold no static values, so the structure says whether the bias needs a gradient.
    wants_bias = () if primals.bias is not None and primals.bias.perturbed else None
    return (saved.out, saved.peak + saved.logsum), (operands, saved, wants_bias)


def _attend_backward(options: Options, plans: Plans, residuals: Tree, cotangents: Tree) -> Tree:
    operands, saved, wants_bias = residuals
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    d_out = jnp.zeros_like(saved.out) if d_out is None else d_out
    gradients = backward((operands, saved, d_out, d_lse), options, plans, wants_bias is not None)
    return (Operands(*gradients, *[None] * 5),)


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
