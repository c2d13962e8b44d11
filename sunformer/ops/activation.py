"""The activations of a feed-forward layer, gated or not, in one pass each way."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sunformer.ops.backends import Backend, as_rows, present
from sunformer.ops.dtypes import floats
from sunformer.ops.sharding import Arrays, sharded_like, vary_like

# In the order of `Function` in ops/native/kernels.h.
FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
}
_AXES = dict.fromkeys(("x", "gate", "d_out", "out", "d_gate"), "BF")


def activate(
    x: ArrayLike, function: str = "gelu", *, gate: ArrayLike | None = None, backend: str = "auto"
) -> jax.Array:
    """`function(x) * gate`, computed in float32 and returned in x's dtype.

    Args:
      x, gate: of one shape and dtype. SwiGLU is "silu" with a gate.
      function: "gelu" (exact), "gelu_tanh", "silu" or "relu".
      backend: "xla", "native", or "auto" for native on a CPU.
    """
    x = floats("x", x)
    if function not in FUNCTIONS:
        raise ValueError(f"function must be one of {', '.join(FUNCTIONS)}; got {function!r}")
    if gate is not None and (gate := floats("gate", gate, x.shape)).dtype != x.dtype:
        raise TypeError(f"gate must have x's dtype, {x.dtype}; got {gate.dtype}")
    return _run(x, gate, function, Backend.named(backend))


def reference(function: str, x: jax.Array, gate: jax.Array | None) -> jax.Array:
    y = FUNCTIONS[function](x.astype(jnp.float32))
    return (y if gate is None else y * gate).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _run(x: jax.Array, gate: Any, function: str, backend: Backend) -> jax.Array:
    def run(x: jax.Array, gate: Any) -> jax.Array:
        arrays = as_rows(x), as_rows(gate)
        return _activate(*vary_like(arrays, arrays), function, backend).reshape(x.shape)

    return sharded_like(run, x)(x, gate)


def _either_way(function: str, backend: Backend, x: Any, gate: Any, d_out: Any) -> Arrays:
    """`out` is the result, or with `d_out` the gradient of x."""

    def on_xla(a: Arrays) -> Arrays:
        out, pull_back = jax.vjp(functools.partial(reference, function), a["x"], a.get("gate"))
        out, d_gate = pull_back(a["d_out"]) if "d_out" in a else (out, None)
        return present({"out": out, "d_gate": d_gate})

    def on_native(a: Arrays) -> Arrays:
        return backend.call(
            "SunformerActivate",
            [a.get(name) for name in ("x", "gate", "d_out")],
            {"out": a["x"], "d_gate": a.get("gate") if "d_out" in a else None},
            {2: 0} if "d_out" in a else None,
            function=np.int64(list(FUNCTIONS).index(function)),
        )

    return backend.run(on_xla, on_native, {"x": x, "gate": gate, "d_out": d_out}, _AXES)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _activate(x: jax.Array, gate: Any, function: str, backend: Backend) -> jax.Array:
    return _either_way(function, backend, x, gate, None)["out"]


def _backward(function: str, backend: Backend, saved: Any, d_out: jax.Array) -> Any:
    gradients = _either_way(function, backend, saved[0], saved[1], d_out)
    return gradients["out"], gradients.get("d_gate")


_activate.defvjp(lambda x, gate, *how: (_activate(x, gate, *how), (x, gate)), _backward)
