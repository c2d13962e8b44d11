"""cuDNN's flash attention, through `jax.nn.dot_product_attention`.

Causality, a causal window and grouped heads go to it as they are. Whatever else hides or shifts a
score is written out as one array over queries and keys. JAX's public function takes no offsets of
packed records, so segments go that way too.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from sunformer.ops.attention import binding, cuda
from sunformer.ops.attention.problem import UNLIMITED, Operands, Options
from sunformer.ops.attention.scores import Span, scores
from sunformer.ops.attention.tiling import AttentionPlan
from sunformer.ops.dispatch import CUDNN
from sunformer.ops.sharding import Arrays

_UNIT = 8  # beside such an array, cuDNN needs even lengths, and is faster with multiples of this
_NEVER = 1e30  # a log-sum-exp under which every weight is 0
_PLAN = AttentionPlan("cudnn", "fine")


def _refusal(operands: Operands, options: Options, fusion: str) -> str | None:
    E = operands.q.shape[3]
    may_leak = operands.q.dtype == jnp.float16 and not is_direct(operands, options)
    reasons = {
        "it has no softcap": options.softcap is not None,
        "its dropout bits differ from ours": operands.seeds is not None,
        "it has no log-sum-exp with a gradient": options.returns_lse,
        "its scale is positive": options.scale <= 0,
        f"its head size is at most 128, or 256, and not {E}": E > 128 and E != 256,
        "this call needs a mask, and in float16 a large score would show through it": may_leak,
    }
    first = next((reason for reason, applies in reasons.items() if applies), None)
    return cuda.refusal(operands, options, fusion) or first


def is_direct(operands: Operands, options: Options) -> bool:
    """Returns whether cuDNN's own options express the call, so that it needs no dense mask."""
    T, S = operands.q.shape[1], operands.k.shape[1]
    if min(T, S) == 1 or any(x is not None for x in (operands.bias, operands.mask)):
        return False
    # It lines up the first query with the first key, and its window looks back only.
    causal = options.ahead == 0 and T == S and options.default_offsets
    return operands.q_segments is None and (causal or options.ahead == UNLIMITED)


def dense_mask_size(operands: Operands, options: Options) -> int:
    """Returns the number of entries in the dense mask or bias that cuDNN needs for the call."""
    if is_direct(operands, options):
        return 0
    B, T, heads, _ = operands.q.shape
    if operands.bias is None:
        heads = 1 if operands.mask is None else operands.mask.shape[1]
    return B * heads * T * operands.k.shape[1]


class _Call(NamedTuple):
    """One call of cuDNN, whose output is `run(*inputs)`. Its scores are ours less `shift`."""

    run: Callable[..., jax.Array]
    inputs: tuple[jax.Array, ...]  # q, k, v, and a bias if there is one
    shift: jax.Array  # broadcasts to (B, H, T); -inf for a row that sees nothing
    is_direct: bool = False


def _padded(x: jax.Array, *axes: int, value: float = 0) -> jax.Array:
    widths = [(0, -size % _UNIT if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


def _describe(arrays: Arrays, options: Options) -> _Call:
    """Translates our operands to a cuDNN call, with a dense mask or bias if it needs one."""
    operands = Operands._make(map(arrays.get, Operands._fields))
    (B, T, H, _), S = operands.q.shape, operands.k.shape[1]
    run = functools.partial(_dot_product_attention, scale=options.scale)
    if is_direct(operands, options):
        window = (options.behind, 0) if options.behind < S else None
        run = functools.partial(run, is_causal=options.ahead == 0, local_window_size=window)
        return _Call(run, operands[:3], jnp.zeros((1, 1, 1), jnp.float32), is_direct=True)

    added, _ = scores(
        jnp.zeros((B, 1, T, S), jnp.float32), operands, options, Span(0, T), Span(0, S)
    )
    added = _padded(added, 2, 3, value=-jnp.inf)
    shift = added.max(3, keepdims=True)
    # With each row's largest entry at 0, those that matter lose little when they are rounded.
    added = jnp.where(shift == -jnp.inf, 0, added - shift)
    qkv = tuple(_padded(x, 1) for x in operands[:3])
    if operands.bias is None:
        return _Call(functools.partial(run, mask=added == 0), qkv, shift[..., 0])
    # As JAX lowers a masked key, since cuDNN has not always coped with a whole tile of -inf.
    added = jnp.maximum(added, -(2.0**41))
    added = jnp.broadcast_to(added, (B, H, *added.shape[2:])).astype(operands.q.dtype)
    return _Call(run, (*qkv, added), shift[..., 0])


def _dot_product_attention(*inputs: jax.Array, **options: Any) -> jax.Array:
    return jax.nn.dot_product_attention(*inputs, implementation="cudnn", **options)


def _is_lse(residual: jax.Array) -> bool:
    """Returns whether a residual of JAX's pullback is the float32 log-sum-exp.

    JAX's function itself returns it only in 16 bits.
    """
    return residual.dtype == jnp.float32 and residual.ndim == 3


def _forward(arrays: Arrays, options: Options) -> Arrays:
    call = _describe(arrays, options)
    T = arrays["q"].shape[1]
    out, pull_back = jax.vjp(call.run, *call.inputs)
    (lse,) = filter(_is_lse, jax.tree.leaves(pull_back))
    if call.is_direct:
        return {"out": out, "peak": lse, "logsum": jnp.zeros_like(lse)}
    peak = jnp.broadcast_to(call.shift, lse.shape)[:, :, :T]
    fully_masked = peak == -jnp.inf
    out = jnp.where(fully_masked.swapaxes(1, 2)[..., None], 0, out[:, :T])
    return {"out": out, "peak": peak, "logsum": jnp.where(fully_masked, 0, lse[:, :, :T])}


def _backward(arrays: Arrays, options: Options) -> Arrays:
    """Returns dq, dk, dv and perhaps d_bias, by running cuDNN's pullback on our saved softmax.

    That softmax may be over more keys than these, as in ring attention.
    """
    if "d_lse" in arrays:
        raise NotImplementedError("cuDNN takes no cotangent for the log-sum-exp")
    call = _describe(arrays, options)
    T, S = arrays["q"].shape[1], arrays["k"].shape[1]
    out, d_out, peak, logsum = (arrays[x] for x in ("out", "d_out", "peak", "logsum"))
    if not call.is_direct:
        out, d_out = _padded(out, 1), _padded(d_out, 1)
        peak, logsum = _padded(peak, 2), _padded(logsum, 2)
    lse = jnp.where(call.shift == -jnp.inf, _NEVER, (peak - call.shift + logsum).clip(max=_NEVER))
    # The forward pass is traced only for its pullback, and is dropped once that holds ours.
    unused, pull_back = jax.vjp(call.run, *call.inputs)
    residuals, structure = jax.tree.flatten(pull_back)
    (of_out,) = (at for at, x in enumerate(residuals) if x is unused)
    (of_lse,) = (at for at, x in enumerate(residuals) if _is_lse(x))
    residuals[of_out], residuals[of_lse] = out, lse
    dq, dk, dv, *d_bias = jax.tree.unflatten(structure, residuals)(d_out)
    results = {"dq": dq[:, :T], "dk": dk[:, :S], "dv": dv[:, :S]}
    if "d_bias" in arrays:
        shared = [axis for axis, size in enumerate(arrays["d_bias"].shape) if size == 1]
        results["d_bias"] = d_bias[0][:, :, :T, :S].sum(shared, jnp.float32, keepdims=True)
    return results


def _only_on_cuda(kernel: Callable[[Arrays, Options], Arrays]) -> binding.Pass:
    """Wraps a pass so that it lowers to zeros on any platform but CUDA.

    An export lowers each branch for all its platforms, and cuDNN has a rule for one alone.
    """

    def call(arrays: Arrays, options: Options, _: AttentionPlan) -> Arrays:
        program, shapes = jax.make_jaxpr(lambda a: kernel(a, options), return_shape=True)(arrays)
        results = _ON_CUDA.bind(*jax.tree.leaves(arrays), program=program)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _never_run(*_: jax.Array, program: ClosedJaxpr) -> list[jax.Array]:
    return [jnp.zeros(x.shape, x.dtype) for x in program.out_avals]


_ON_CUDA = Primitive("on_cuda")
_ON_CUDA.multiple_results = True
_ON_CUDA.def_impl(lambda *arrays, program: jaxpr_as_fun(program)(*arrays))
_ON_CUDA.def_abstract_eval(lambda *_, program: program.out_avals)
mlir.register_lowering(_ON_CUDA, mlir.lower_fun(_ON_CUDA.impl), platform="cuda")
mlir.register_lowering(_ON_CUDA, mlir.lower_fun(_never_run))

_KERNELS = binding.per_example(_only_on_cuda(_forward), _only_on_cuda(_backward), lambda *_: _PLAN)
CUDNN.register("attention", _KERNELS, refusal=_refusal)
