"""The activations of a feed-forward layer, gated or not, in one pass each way."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sunformer.ops import native
from sunformer.ops.derivatives import barrier, differentiable
from sunformer.ops.dispatch import NATIVE, XLA, Choice, Kernels, choose, default_if, delegate
from sunformer.ops.dtypes import downcast, floats, storage_name
from sunformer.ops.sharding import Arrays, as_rows, present, sharded_like, vary_like


def _gelu(x: jax.Array) -> jax.Array:
    """Computes the exact GELU by erf.

    JAX's goes by erfc, which is too much arithmetic to hide behind a GPU's memory.
    """
    return x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5))


# In the order of `Function` in ops/native/kernels.h.
FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": _gelu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}
_AXES = dict.fromkeys(("x", "gate", "d_out", "out", "d_gate"), "BF")


class _Spec(NamedTuple):
    function: str
    stored: str
    choice: Choice


def activate(
    x: ArrayLike,
    function: str = "gelu",
    *,
    gate: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Returns `function(x) * gate`, computed in float32. It and the gradients have x's dtype.

    Args:
      x, gate: of one shape and dtype. SwiGLU is "silu" with a gate.
      function: "gelu" (exact), "gelu_tanh", "silu", "relu", or "relu2" for its square.
      dtype: float32 inputs and their result are rounded to this, and the inputs are saved in it.
      backend: "xla", "native", your own, or "auto" for native on a CPU.
    """
    x = floats("x", x)
    if function not in FUNCTIONS:
        raise ValueError(f"function must be one of {', '.join(FUNCTIONS)}; got {function!r}")
    gate = None if gate is None else floats("gate", gate, x.shape)
    if gate is not None and gate.dtype != x.dtype:
        raise TypeError(f"gate must have x's dtype, {x.dtype}; got {gate.dtype}")
    stored = storage_name("dtype", dtype or x.dtype)
    if x.dtype not in (jnp.float32, stored):
        raise TypeError(f"x must be float32 to be stored as {stored}, got {x.dtype}")
    if run := delegate("activate", backend):
        return run(x, x, function, gate=gate, dtype=default_if(x.dtype == stored, stored))
    return _run(x, gate, _Spec(function, stored, choose("activate", backend)))


def reference(function: str, x: jax.Array, gate: jax.Array | None) -> jax.Array:
    y = FUNCTIONS[function](x.astype(jnp.float32))
    return (y if gate is None else y * gate).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=2)
def _run(x: jax.Array, gate: jax.Array | None, spec: _Spec) -> jax.Array:
    def run(x: jax.Array, gate: jax.Array | None) -> jax.Array:
        arrays = present({"x": as_rows(x), "gate": as_rows(gate)})
        return _activate(spec, vary_like(arrays, arrays)).reshape(x.shape)

    return sharded_like(run, x)(x, gate)


# Each kernel serves both passes. `out` is the result, or with `d_out` the gradient of x.


def _on_xla(a: Arrays, function: str) -> Arrays:
    if "d_out" in a:  # or XLA shares the forward pass's terms, and saves those in float32
        a = barrier(a)
    dtype = a.get("d_out", a["x"]).dtype
    inputs = jax.tree.map(lambda x: x.astype(dtype), (a["x"], a.get("gate")))
    out, pull_back = jax.vjp(functools.partial(reference, function), *inputs)
    out, d_gate = pull_back(a["d_out"]) if "d_out" in a else (out, None)
    # Without this, a sum that follows makes XLA cut the pass in two, with float32 between.
    return barrier(present({"out": out, "d_gate": d_gate}))


def _on_native(a: Arrays, function: str) -> Arrays:
    like = a.get("d_out", a["x"])
    return native.call(
        "SunformerActivate",
        [a.get(name) for name in ("x", "gate", "d_out")],
        {"out": like, "d_gate": a.get("d_out") if "gate" in a else None},
        {2: 0} if "d_out" in a else None,
        function=np.int64(list(FUNCTIONS).index(function)),
        wide=bool(like.dtype == jnp.float32),
    )


XLA.register("activate", Kernels(_on_xla))
NATIVE.register("activate", Kernels(_on_native))


def _run_kernel(arrays: Arrays, spec: _Spec) -> Arrays:
    """Runs the forward pass, or the backward pass if `arrays` has `d_out`."""
    return spec.choice.run_per_row(lambda x, a: x.forward(a, spec.function), arrays, _AXES)


def _forward(spec: _Spec, arrays: Arrays) -> tuple[jax.Array, Arrays]:
    saved = {name: downcast(x, spec.stored) for name, x in arrays.items()}
    return _run_kernel(saved, spec)["out"].astype(arrays["x"].dtype), saved


def _backward(spec: _Spec, saved: Arrays, d_out: jax.Array, _: object) -> tuple[Arrays]:
    gradients = _run_kernel(saved | {"d_out": d_out}, spec)
    return (present({"x": gradients["out"], "gate": gradients.get("d_gate")}),)


_activate = differentiable(lambda *arguments: _forward(*arguments)[0], _forward, _backward)
