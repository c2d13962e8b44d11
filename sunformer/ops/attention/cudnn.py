"""cuDNN's fused attention, through JAX, for the calls where its meaning equals ours."""

from typing import Literal

import jax
import jax.numpy as jnp

from sunformer.ops.attention.problem import UNLIMITED, Operands, Options


def mismatch(operands: Operands, options: Options) -> str | None:
    """Why cuDNN would not compute this call as we define it, or None."""
    (_, T, _, E), S = operands.q.shape, operands.k.shape[1]
    causal, windowed = options.ahead == 0, options.behind < UNLIMITED
    reasons = {
        "it takes only bfloat16 and float16": operands.q.dtype == jnp.float32,
        "its head size is a multiple of 8, up to 128": E % 8 != 0 or E > 128,
        "it has no softcap": options.softcap is not None,
        "its dropout bits differ from ours": operands.seeds is not None,
        "under a mask, a bias or segments, it does not give 0 for a query that sees no key": any(
            x is not None for x in (operands.mask, operands.bias, operands.q_segments)
        ),
        "its window is causal only": windowed and not causal,
        "it lines up the first query with the first key, so causal calls need T == S and no "
        "q_offset": causal and (T != S or not options.default_offsets),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def refusal(operands: Operands, options: Options) -> str | None:
    """Why this call cannot run on cuDNN here, or None."""
    if reason := mismatch(operands, options):
        return reason
    if jax.default_backend() != "gpu":
        return f"it needs an NVIDIA GPU, and JAX is running on {jax.default_backend()}"
    try:  # JAX checks the GPU's generation and cuDNN's version while it traces
        jax.eval_shape(lambda operands: attend(operands, options), operands)
    except (RuntimeError, NotImplementedError, ValueError) as error:
        return str(error)
    return None


def attend(
    operands: Operands, options: Options, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> jax.Array:
    return jax.nn.dot_product_attention(
        *operands[:3],
        scale=options.scale,
        is_causal=options.ahead == 0,
        local_window_size=(options.behind, 0) if options.behind < UNLIMITED else None,
        implementation=implementation,
    )
