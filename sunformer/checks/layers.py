"""Checks of the ops around attention, forward and backward, against NumPy's float64."""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sunformer.checks.oracle import Check, assert_close, require
from sunformer.ops import cuda
from sunformer.ops.activation import activate
from sunformer.ops.adamw import fused_adamw
from sunformer.ops.cross_entropy import linear_cross_entropy
from sunformer.ops.dispatch import CUBLASLT, Backend
from sunformer.ops.dtypes import STORAGE
from sunformer.ops.gelu_mlp import gelu_mlp
from sunformer.ops.linear import linear
from sunformer.ops.norm import add_norm

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}
# Relative to the result's norm: about 1.5 times what rounding normal values to 8 bits gives.
_ERRORS_IN_8_BITS = {"int8": 0.015, "int8_hadamard": 0.015, "float8": 0.09}


def _random(dtype: str, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    """Returns a normal float64 array of each shape, with values that `dtype` holds exactly."""
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(jnp.dtype(dtype)).astype(float) for shape in shapes]


def _values_and_gradients(
    function: Callable[..., object], inputs: list[np.ndarray | None], cotangents: list[np.ndarray]
) -> list[np.ndarray]:
    """Returns the results, and then the gradients of the float32 inputs that are not None."""

    @functools.partial(jax.jit, compiler_options=cuda.compiler_options())
    def run(inputs: list[jax.Array], cotangents: list[jax.Array]) -> list[jax.Array]:
        results, pull_back = jax.vjp(lambda *x: jax.tree.leaves(function(*x)), *inputs)
        typed = [g.astype(y.dtype) for g, y in zip(cotangents, results, strict=True)]
        return jax.tree.leaves((results, pull_back(typed)))

    arrays = jax.tree.map(np.float32, (inputs, cotangents))
    return [np.asarray(x, float) for x in run(*arrays)]


def _compare(got: list[np.ndarray], dtype: str, **want: np.ndarray | None) -> None:
    wanted = {name: x for name, x in want.items() if x is not None}
    assert_close(dict(zip(wanted, got, strict=True)), wanted, dtype)


# A `bare` case leaves out what is optional, so that a back end without it is checked too.


def check_linear(
    backend: str,
    dtype: str,
    format: str | None = None,
    transposed: bool = False,
    bare: bool = False,
) -> None:
    x, kernel, bias, dy = _random(dtype, (272, 144), (144, 80), (80,), (272, 80))
    stored = np.transpose if transposed else np.asarray
    layer = functools.partial(
        linear, dtype=dtype, transposed=transposed, products=(format,) * 3, backend=backend
    )
    got = _values_and_gradients(layer, [x, stored(kernel), None if bare else bias], [dy])
    want = {"y": x @ kernel + bias * (not bare), "dx": dy @ kernel.T, "d_kernel": stored(x.T @ dy)}
    want |= {} if bare else {"d_bias": dy.sum(0)}
    if format is None:
        return _compare(got, dtype, **want)
    for actual, (name, wanted) in zip(got, want.items(), strict=True):
        error = np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)
        require(error <= _ERRORS_IN_8_BITS[format], f"{name} is off by {error:.1%}")
    return None


def check_norm(
    backend: str, dtype: str, rms: bool, rows: int, width: int, bare: bool = False
) -> None:
    x, y, d_sum, d_out, gain, bias = _random(dtype, *[(rows, width)] * 4, (width,), (width,))

    def layer(x: jax.Array, y: jax.Array, *affine: jax.Array) -> object:
        downcast_y = None if bare else y.astype(dtype)
        return add_norm(x, downcast_y, *affine, rms=rms, out_dtype=dtype, backend=backend)

    total, h = x + 1 + y, d_out * gain
    inputs = [total, None, gain, None] if bare else [x + 1, y, gain, bias]
    got = _values_and_gradients(layer, inputs, [d_sum, d_out])
    mean = functools.partial(np.mean, axis=1, keepdims=True)
    centred = total if rms else total - mean(total)
    spread = np.sqrt(mean(centred**2) + 1e-5)
    z = centred / spread
    dx = (h - (0 if rms else mean(h)) - z * mean(h * z)) / spread + d_sum
    dy, d_bias, out = (None, None, z * gain) if bare else (dx, d_out.sum(0), z * gain + bias)
    _compare(got, dtype, sum=total, out=out, dx=dx, dy=dy, d_gain=(d_out * z).sum(0), d_bias=d_bias)


def check_activation(backend: str, dtype: str, name: str, bare: bool = False) -> None:
    x, gate, d_out = _random(dtype, *[(67, 68)] * 3)
    function = _ACTIVATIONS[name]
    layer = functools.partial(activate, function=name, dtype=dtype, backend=backend)
    got = _values_and_gradients(
        lambda x, gate: layer(x, gate=gate), [x, None if bare else gate], [d_out]
    )
    slope = (function(x + 1e-7) - function(x - 1e-7)) / 2e-7
    factor, d_gate = (1, None) if bare else (gate, d_out * function(x))
    _compare(got, dtype, out=function(x) * factor, dx=d_out * factor * slope, d_gate=d_gate)


def check_gelu_mlp(backend: str, bare: bool = False) -> None:
    shapes = (272, 64), (64, 144), (144,), (144, 80), (80,), (272, 80)
    x, w1, b1, w2, b2, dy = _random("bfloat16", *shapes)
    w1, w2 = w1 / 8, w2 / 8
    inputs = [x, w1, None if bare else b1, w2, None if bare else b2]
    got = _values_and_gradients(functools.partial(gelu_mlp, backend=backend), inputs, [dy])
    gelu, hidden = _ACTIVATIONS["gelu_tanh"], x @ w1 + b1 * (not bare)
    d_hidden = dy @ w2.T * (gelu(hidden + 1e-7) - gelu(hidden - 1e-7)) / 2e-7
    _compare(
        got,
        "bfloat16",
        y=gelu(hidden) @ w2 + b2 * (not bare),
        dx=d_hidden @ w1.T,
        d_w1=x.T @ d_hidden,
        d_b1=None if bare else d_hidden.sum(0),
        d_w2=gelu(hidden).T @ dy,
        d_b2=None if bare else dy.sum(0),
    )


def check_cross_entropy(
    backend: str, dtype: str, classes: int, width: int, spread: float = 1, bare: bool = False
) -> None:
    x, table, bias = _random(dtype, (600, width), (classes, width), (classes,))
    x *= spread / 2 ** round(math.log2(width) / 2)
    targets, weights = np.arange(600) * 1009 % classes, np.arange(600) % 3 / 2
    chunk = None if bare else 400

    def loss(x: jax.Array, table: jax.Array, bias: jax.Array) -> jax.Array:
        return linear_cross_entropy(
            x, table, targets, weights, bias=bias, dtype=dtype, chunk=chunk, backend=backend
        )

    value, *got = _values_and_gradients(loss, [x, table, None if bare else bias], [np.ones(())])
    logits, chosen = x @ table.T + bias * (not bare), targets[:, None] == np.arange(classes)
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    _compare([value], "float32", loss=-(weights * logits[chosen]).sum())
    d_logits = weights[:, None] * (np.exp(logits) - chosen)
    d_bias = None if bare else d_logits.sum(0)
    _compare(got, dtype, dx=d_logits @ table, d_table=d_logits.T @ x, d_bias=d_bias)


def check_adamw(backend: str) -> None:
    weights, *gradients = _random("float32", *[(37, 19)] * 3)
    optimizer = fused_adamw(0.1, weight_decay=0.5, backend=backend)
    got = jnp.float32(weights)
    state, update = optimizer.init(got), jax.jit(optimizer.update)
    mu, nu = np.zeros_like(weights), np.zeros_like(weights)
    for count, gradient in enumerate(gradients, start=1):
        updates, state = update(np.float32(gradient), state, got)
        got = optax.apply_updates(got, updates)
        mu, nu = 0.9 * mu + 0.1 * gradient, 0.999 * nu + 0.001 * gradient**2
        step = mu / (1 - 0.9**count) / (np.sqrt(nu / (1 - 0.999**count)) + 1e-8)
        weights = weights - 0.1 * (step + 0.5 * weights)
    _compare([np.asarray(got)], "float32", weights=weights)


def checks(backend: str = "auto") -> Iterator[tuple[str, Check]]:
    """Yields the name and function of each check of the ops that a back end has."""

    def has(op: str) -> bool:
        return backend == "auto" or op in Backend.named(backend).ops

    def bind(check: Callable[..., None], *arguments: object, **options: object) -> Check:
        return functools.partial(check, backend, *arguments, **options)

    if has("linear"):
        for dtype in STORAGE:
            yield f"linear, {dtype}", bind(check_linear, dtype)
        yield "linear, transposed", bind(check_linear, "bfloat16", transposed=True)
        yield "linear, transposed, no bias", bind(check_linear, "float32", None, True, bare=True)
        yield "linear, no bias", bind(check_linear, "float32", bare=True)
        for format in _ERRORS_IN_8_BITS:
            yield f"linear, {format}", bind(check_linear, "bfloat16", format)
            yield f"linear, {format}, transposed", bind(check_linear, "float32", format, True)
    if has("add_norm"):
        for dtype in STORAGE:
            yield f"layer norm, {dtype}", bind(check_norm, dtype, False, 3000, 136)
        yield "RMS norm", bind(check_norm, "bfloat16", True, 9, 8192)
        yield "RMS norm with no sum", bind(check_norm, "float32", True, 9, 36, bare=True)
        yield "layer norm of an odd width", bind(check_norm, "float32", False, 9, 37)
    for name in _ACTIVATIONS if has("activate") else ():
        yield f"{name}, float32", bind(check_activation, "float32", name)
        yield f"{name}, bfloat16", bind(check_activation, "bfloat16", name)
        yield f"{name}, no gate", bind(check_activation, "float32", name, bare=True)
    if has("linear_cross_entropy"):
        loss = functools.partial(bind, check_cross_entropy)
        yield "cross-entropy, float32", loss("float32", 3, 16)
        yield "cross-entropy, no bias or chunks", loss("float32", 301, 16, bare=True)
        yield "cross-entropy, bfloat16", loss("bfloat16", 30_011, 328)
        yield "cross-entropy of an odd width", loss("bfloat16", 30_011, 20)
        yield "cross-entropy of huge logits", loss("bfloat16", 301, 16, spread=64)
    if has("adamw"):
        yield "AdamW", bind(check_adamw)
    if backend in ("auto", CUBLASLT.name) and not CUBLASLT.unavailable():
        mlp = functools.partial(check_gelu_mlp, CUBLASLT.name)
        yield "cublaslt: GELU in the epilogues", mlp
        yield "cublaslt: GELU in the epilogues, no bias", functools.partial(mlp, bare=True)
        yield (
            "cublaslt: a bias's gradient",
            functools.partial(check_linear, CUBLASLT.name, "bfloat16"),
        )
