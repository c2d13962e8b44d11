"""cuDNN's flash attention as a back end.

Causality, a causal window and grouped heads go to it as they are. Whatever else hides or shifts a
score, segments too, is written out as one bias over queries and keys.
"""

import jax
import jax.numpy as jnp

from sunformer.ops.attention import binding, cuda, cudnn_call
from sunformer.ops.attention.problem import UNLIMITED, Operands, Options
from sunformer.ops.attention.scores import Span, scores
from sunformer.ops.attention.tiling import AttentionPlan
from sunformer.ops.dispatch import CUDNN
from sunformer.ops.sharding import Arrays

_UNIT = 8  # beside such an array, cuDNN needs even lengths, and is faster with multiples of this
_NEVER = 1e30  # a log-sum-exp under which every weight is 0
_HIDDEN = -(2.0**41)  # a hidden key's bias, as in JAX: cuDNN has not always coped with -inf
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


def _padded(x: jax.Array, *axes: int, value: float = 0) -> jax.Array:
    widths = [(0, -size % _UNIT if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


def _describe(arrays: Arrays, options: Options) -> tuple[cudnn_call.Call, jax.Array | None]:
    """Translates our operands to a cuDNN call, with a dense bias if it needs one.

    Its scores are then ours less the second result, which broadcasts to (B, H, T) and is -inf for
    a row that sees nothing.
    """
    operands = Operands._make(map(arrays.get, Operands._fields))
    (B, T, H, _), S = operands.q.shape, operands.k.shape[1]
    if is_direct(operands, options):
        window = options.behind + 1 if options.behind < S else 0
        causal = options.ahead == 0
        return cudnn_call.Call(*operands[:3], None, options.scale, causal, window), None

    added, _ = scores(
        jnp.zeros((B, 1, T, S), jnp.float32), operands, options, Span(0, T), Span(0, S)
    )
    added = _padded(added, 2, 3, value=-jnp.inf)
    shift = added.max(3, keepdims=True)
    # With each row's largest entry at 0, those that matter lose little when they are rounded.
    added = jnp.where(shift == -jnp.inf, 0, added - shift)
    bias = jnp.maximum(added, _HIDDEN).astype(operands.q.dtype)
    if "d_bias" in arrays:  # or cuDNN would sum the heads' gradients in 16 bits
        bias = jnp.broadcast_to(bias, (B, H, *bias.shape[2:]))
    q, k, v = (_padded(x, 1) for x in operands[:3])
    return cudnn_call.Call(q, k, v, bias, options.scale), shift[..., 0]


def _forward(arrays: Arrays, options: Options, _: AttentionPlan) -> Arrays:
    call, shift = _describe(arrays, options)
    out, lse = cudnn_call.forward(call)
    if shift is None:
        return {"out": out, "peak": lse, "logsum": jnp.zeros_like(lse)}
    T = arrays["q"].shape[1]
    peak = jnp.broadcast_to(shift, lse.shape)[:, :, :T]
    fully_masked = peak == -jnp.inf
    out = jnp.where(fully_masked.swapaxes(1, 2)[..., None], 0, out[:, :T])
    return {"out": out, "peak": peak, "logsum": jnp.where(fully_masked, 0, lse[:, :, :T])}


def _backward(arrays: Arrays, options: Options, _: AttentionPlan) -> Arrays:
    """Returns dq, dk and dv, and d_bias if it is wanted.

    The saved softmax may be over more keys than these, as in ring attention.
    """
    if "d_lse" in arrays:
        raise NotImplementedError("cuDNN takes no cotangent for the log-sum-exp")
    call, shift = _describe(arrays, options)
    T, S = arrays["q"].shape[1], arrays["k"].shape[1]
    out, d_out, peak, logsum = (arrays[x] for x in ("out", "d_out", "peak", "logsum"))
    if shift is None:
        lse = peak + logsum
    else:
        out, d_out = _padded(out, 1), _padded(d_out, 1)
        lse = (_padded(peak, 2) - shift + _padded(logsum, 2)).clip(max=_NEVER)
        lse = jnp.where(shift == -jnp.inf, _NEVER, lse)
    dq, dk, dv, *d_bias = cudnn_call.backward(call, out, lse, d_out, "d_bias" in arrays)
    results = {"dq": dq[:, :T], "dk": dk[:, :S], "dv": dv[:, :S]}
    if d_bias:
        shared = [axis for axis, size in enumerate(arrays["d_bias"].shape) if size == 1]
        results["d_bias"] = d_bias[0][:, :, :T, :S].sum(shared, jnp.float32, keepdims=True)
    return results


_KERNELS = binding.per_example(_forward, _backward, lambda *_: _PLAN)
CUDNN.register("attention", _KERNELS, refusal=_refusal)
