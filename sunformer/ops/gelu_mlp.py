"""An MLP in bfloat16 whose GELU, forward and backward, is in the epilogues of its matmuls.

So the activation has no pass over memory of its own. It is the GELU by tanh, which cuBLASLt has.
"""

import functools

import jax
import jax.numpy as jnp

from sunformer.ops import activation, matmul
from sunformer.ops.cuda import cublaslt
from sunformer.ops.derivatives import differentiable
from sunformer.ops.dispatch import CUBLASLT, XLA, Choice, Kernels, choose
from sunformer.ops.dtypes import downcast
from sunformer.ops.matmul import BindMatmul
from sunformer.ops.sharding import Arrays, Given, as_rows, present, sharded_like, vary_like

_DTYPE = "bfloat16"
_WEIGHTS = {"w1": "DF", "b1": "F", "w2": "FN", "b2": "N"}
_AXES = _WEIGHTS | {f"d_{name}": axes for name, axes in _WEIGHTS.items()}
_AXES |= {"x": "BD", "d_x": "BD", "hidden": "BF", "activated": "BF", "y": "BN", "dy": "BN"}

_gelu = functools.partial(activation.reference, "gelu_tanh", gate=None)


def gelu_mlp(
    x: jax.Array,
    w1: jax.Array,
    b1: jax.Array | None,
    w2: jax.Array,
    b2: jax.Array | None,
    backend: str = CUBLASLT.name,
) -> jax.Array:
    """Returns `gelu_tanh(x @ w1 + b1) @ w2 + b2` in bfloat16, for x (..., D).

    Operands are rounded to bfloat16, and summed in float32. Each gradient has its argument's dtype.
    """
    weights = present({"w1": w1, "b1": b1, "w2": w2, "b2": b2})
    return sunformer_gelu_mlp(x, weights, choose("gelu_mlp", backend, len(w1), *w2.shape))


@functools.partial(jax.jit, static_argnums=2)
def sunformer_gelu_mlp(x: jax.Array, weights: Arrays, choice: Choice) -> jax.Array:
    def run(x: jax.Array, weights: Arrays) -> jax.Array:
        arrays = {name: w.astype(jnp.float32) for name, w in weights.items()}
        arrays["x"] = downcast(as_rows(x), _DTYPE)
        return _mlp(choice, vary_like(arrays, arrays)).reshape(*x.shape[:-1], -1)

    return sharded_like(run, x)(x, weights)


def _multiply(spec: str, a: jax.Array, b: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    return matmul.on_xla(None, spec, b, _DTYPE)(a, _DTYPE, bias=bias)[0]


def _with_output(a: Arrays, activated: jax.Array, hidden: jax.Array) -> Arrays:
    y = _multiply("MK,KN", activated, a["w2"], a.get("b2"))
    return {"y": y, "activated": activated, "hidden": hidden}


def _gradients(bind: BindMatmul, a: Arrays, d_hidden: jax.Array) -> Arrays:
    d_w1, d_b1 = bind(None, "KM,KN", d_hidden, _DTYPE, sums="b1" in a)(a["x"])
    d_w2, d_b2 = bind(None, "KM,KN", a["dy"], _DTYPE, sums="b2" in a)(a["activated"])
    d_x = _multiply("MK,NK", d_hidden, a["w1"])
    return present({"d_x": d_x, "d_w1": d_w1, "d_b1": d_b1, "d_w2": d_w2, "d_b2": d_b2})


def _xla_forward(a: Arrays) -> Arrays:
    hidden = _multiply("MK,KN", a["x"], a["w1"], a.get("b1"))
    return _with_output(a, _gelu(hidden), hidden)


def _xla_backward(a: Arrays) -> Arrays:
    (d_hidden,) = jax.vjp(_gelu, a["hidden"])[1](_multiply("MK,NK", a["dy"], a["w2"]))
    return _gradients(matmul.on_xla, a, d_hidden)


def _cublaslt_forward(a: Arrays) -> Arrays:
    return _with_output(a, *cublaslt.gelu(a["x"], a["w1"], a.get("b1")))


def _cublaslt_backward(a: Arrays) -> Arrays:
    d_hidden = cublaslt.gelu_gradient(a["dy"], a["w2"], a["hidden"])
    return _gradients(matmul.on_cublaslt, a, d_hidden)


def _refusal(*widths: int) -> str | None:
    if cublaslt.takes_widths(*widths):
        return None
    return f"its widths are multiples of 8, not {widths}"


XLA.register("gelu_mlp", Kernels(_xla_forward, _xla_backward))
CUBLASLT.register("gelu_mlp", Kernels(_cublaslt_forward, _cublaslt_backward), refusal=_refusal)


def _forward(choice: Choice, arrays: Arrays) -> tuple[jax.Array, Arrays]:
    rounded = {name: downcast(x, _DTYPE) for name, x in arrays.items()}
    results = choice.run_per_row(lambda kernels, a: kernels.forward(a), rounded, _AXES)
    return results["y"], rounded | {name: results[name] for name in ("activated", "hidden")}


def _backward(choice: Choice, saved: Arrays, dy: jax.Array, _: object) -> tuple[Given]:
    results = choice.run_per_row(lambda kernels, a: kernels.backward(a), saved | {"dy": dy}, _AXES)
    return ({name.removeprefix("d_"): x for name, x in results.items()},)


_mlp = differentiable(lambda *arguments: _forward(*arguments)[0], _forward, _backward)
