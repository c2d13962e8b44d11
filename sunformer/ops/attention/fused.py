"""The differentiable core of flash attention, shared by the fused back ends.

It returns the log-sum-exp beside the output and accepts a cotangent for both, so that results
over shards of the keys can be merged.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from sunformer.ops.attention import block_sparse, reference
from sunformer.ops.attention.problem import Backward, Gradients, Operands, Options, Softmax, Wanted
from sunformer.ops.attention.scores import along_diagonals, with_dense_bias
from sunformer.ops.attention.tiling import AttentionPlan
from sunformer.ops.derivatives import differentiable, like
from sunformer.ops.dispatch import NATIVE, XLA, Backend, Kernels, on_platform
from sunformer.ops.sharding import vary_like
from sunformer.trees import Tree

Plans = tuple[tuple[str, AttentionPlan], ...]  # by platform
_Static = tuple[Options, Plans]
_Results = tuple[jax.Array, jax.Array]


def attend(operands: Operands, options: Options, plans: Plans) -> tuple[jax.Array, jax.Array]:
    """Returns the output (B, T, H, E) and the float32 log-sum-exp (B, H, T)."""
    if operands.has_mods:
        operands, options = with_dense_bias(operands, options)
    # A mod is traced for the types that its own arrays have.
    mods = {"mask_mod": operands.mask_mod, "score_mod": operands.score_mod}
    varying = vary_like(operands._replace(mask_mod=None, score_mod=None), operands)
    return _attend((options, plans), varying._replace(**mods))


def _kernels(plan: AttentionPlan) -> Kernels:
    return Backend.named(plan.backend).kernels("attention")


def _readable(
    plan: AttentionPlan, operands: Operands, options: Options
) -> tuple[Operands, Options]:
    """Returns the call in a form that the back end reads: only two take a bias by distance."""
    reads_distances = plan.backend in (XLA.name, NATIVE.name)
    return (operands, options) if reads_distances else with_dense_bias(operands, options)


# Jitted so that like layers share one trace.
@functools.partial(jax.jit, static_argnums=(1, 2))
def forward(operands: Operands, options: Options, plans: Plans) -> Softmax:
    """Runs the platform's forward kernel, and returns the output with its softmax statistics."""

    def run(plan: AttentionPlan, operands: Operands) -> Softmax:
        if not operands.has_mods:
            return _kernels(plan).forward(*_readable(plan, operands, options), plan)

        def run_tile(tile: Operands, options: Options) -> Softmax:
            return _kernels(plan).forward(tile, options, _plan_of_tile(plan, tile))

        return block_sparse.forward(run_tile, operands, options, plan)

    return on_platform(run, dict(plans), operands)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def backward(arrays: Backward, options: Options, plans: Plans, wanted: Wanted) -> Gradients:
    """Runs the platform's backward kernel. `d_bias`, if wanted, is summed to the bias's shape."""

    def run(plan: AttentionPlan, arrays: Backward) -> Gradients:
        if not arrays[0].has_mods:
            return _kernel_gradients(plan, arrays, options, wanted)

        def run_tile(tile: Backward, options: Options, wanted: Wanted) -> Gradients:
            return _kernel_gradients(_plan_of_tile(plan, tile[0]), tile, options, wanted)

        return block_sparse.backward(run_tile, arrays, options, plan, wanted)

    return on_platform(run, dict(plans), arrays)


def _plan_of_tile(plan: AttentionPlan, tile: Operands) -> AttentionPlan:
    return _kernels(plan).plan(tile, "auto", None)


def _kernel_gradients(
    plan: AttentionPlan, arrays: Backward, options: Options, wanted: Wanted
) -> Gradients:
    operands, kernel_options = _readable(plan, arrays[0], options)
    gradients = _kernels(plan).backward((operands, *arrays[1:]), kernel_options, plan, wanted)
    bias = arrays[0].bias
    if not wanted.bias or bias is None:
        return gradients
    if kernel_options != options:
        gradients = gradients._replace(d_bias=along_diagonals(gradients.d_bias))
    shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
    return gradients._replace(d_bias=gradients.d_bias.sum(shared, keepdims=True))


def _primal(static: _Static, operands: Operands) -> _Results:
    """Returns the output and the log-sum-exp, where no gradient is asked for."""

    def fused(operands: Operands) -> _Results:
        options = dataclasses.replace(static[0], forward_only=True)
        out, peak, logsum = forward(operands, options, static[1])
        return out, peak + logsum

    return like(lambda x: reference.attend(x, static[0]), fused, operands)


def _attend_forward(
    static: _Static, operands: Operands
) -> tuple[_Results, tuple[Operands, Softmax]]:
    def unfused(operands: Operands) -> Softmax:
        out, lse = reference.attend(operands, static[0])
        return Softmax(out, jnp.zeros_like(lse), lse)

    saved = like(unfused, lambda x: forward(x, *static), operands)
    return (saved.out, saved.peak + saved.logsum), (operands, saved)


def _attend_backward(static: _Static, residuals: Tree, g: Tree, flags: Tree) -> tuple[Operands]:
    operands, saved = residuals
    d_out, d_lse = g
    wanted = Wanted(bool(flags[0].bias), any(jax.tree.leaves(flags[0].score_mod)))
    d_out = jnp.zeros_like(saved.out) if d_out is None else d_out

    def unfused(arrays: Backward) -> Gradients:
        (_, lse), pull_back = jax.vjp(lambda x: reference.attend(x, static[0]), arrays[0])
        (grads,) = pull_back((arrays[2], jnp.zeros_like(lse) if d_lse is None else arrays[3]))
        d_floats = grads.score_mod.floats if wanted.score_mod else None
        return Gradients(grads.q, grads.k, grads.v, grads.bias if wanted.bias else None, d_floats)

    arrays = operands, saved, d_out, d_lse
    gradients = like(unfused, lambda x: backward(x, *static, wanted), arrays)
    of_mod = None
    if wanted.score_mod:
        of_mod = dataclasses.replace(operands.score_mod, floats=gradients.d_floats, others=None)
    return (Operands(*gradients[:4], *[None] * 5)._replace(score_mod=of_mod),)


_attend = differentiable(_primal, _attend_forward, _attend_backward)
