"""Attention and its gradients in NumPy's float64, written apart from the library."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sunformer.ops import cuda
from sunformer.trees import Tree

Results = dict[str, np.ndarray]
Check = Callable[[], object]  # raises if something is wrong


def make_inputs(
    B: int = 2,
    T: int = 70,
    S: int | None = None,
    H: int = 2,
    K: int | None = None,
    E: int = 16,
    dtype: DTypeLike = "float32",
    seed: int = 0,
) -> tuple[np.ndarray, ...]:
    """Returns random q, k, v and a cotangent for the output."""
    rng, S, K = np.random.default_rng(seed), T if S is None else S, K or H
    shapes = ((B, T, H, E), (B, S, K, E), (B, S, K, E), (B, T, H, E))
    return tuple(rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes)


def _bits(seed: np.ndarray, position: np.ndarray) -> np.ndarray:
    x = (position.astype(np.int64) % 2**32).astype(np.uint32) * np.uint32(0x9E3779B9) + seed
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _dropout_factors(
    rate: float, key: jax.Array | None, B: int, H: int, queries: np.ndarray, keys: np.ndarray
) -> np.ndarray | float:
    if key is None or not rate:
        return 1.0
    if key.shape:
        seeds = np.array([jax.random.bits(one, (), jnp.uint32) for one in key])
    else:
        seeds = np.array(jax.random.bits(key, (B,), jnp.uint32))
    heads = _bits(seeds.reshape(B, 1, 1, 1), np.arange(H).reshape(1, H, 1, 1))
    return (_bits(_bits(heads, queries), keys) >= round(rate * 2**32)) / (1 - rate)


def expected(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    d_out: np.ndarray,
    *,
    causal: bool = False,
    q_offset: int | np.ndarray | None = None,
    window: int | None = None,
    segment_ids: np.ndarray | None = None,
    kv_segment_ids: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
) -> Results:
    """Returns attention's `out`, `dq`, `dk`, `dv` and perhaps `d_bias`, in float64."""
    (B, T, H, E), (_, S, K, _) = q.shape, k.shape
    q, k, v, d_out = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (q, k, v, d_out))
    k, v = k.repeat(H // K, 1), v.repeat(H // K, 1)
    scale = E**-0.5 if scale is None else scale
    start = np.broadcast_to(S - T if q_offset is None else q_offset, B).reshape(B, 1, 1, 1)
    queries, keys = start + np.arange(T)[:, None], np.arange(S)

    visible = np.ones((B, H, T, S), bool)
    if causal:
        visible &= keys <= queries
    if window is not None:
        visible &= abs(keys - queries) < window
    if segment_ids is not None:
        of_keys = segment_ids if kv_segment_ids is None else kv_segment_ids
        visible &= segment_ids[:, None, :, None] == of_keys[:, None, None, :]
    if mask is not None:
        visible &= mask

    scores, slope = scale * q @ k.mT, 1.0
    if softcap is not None:
        slope = 1 - np.tanh(scores / softcap) ** 2
        scores = softcap * np.tanh(scores / softcap)
    if bias is not None:
        scores = scores + np.asarray(bias, np.float64)
    scores = np.where(visible, scores, -np.inf)
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(np.isinf(peak), 0, peak))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)

    dropout = _dropout_factors(dropout_rate, dropout_key, B, H, queries, keys)
    d_weights = d_out @ v.mT * dropout
    mean = (weights * d_weights).sum(-1, keepdims=True)
    d_scores = weights * (d_weights - mean)

    def per_key_head(x: np.ndarray) -> np.ndarray:
        return x.reshape(B, K, H // K, S, E).sum(2).swapaxes(1, 2)

    results = {
        "out": (weights * dropout @ v).swapaxes(1, 2),
        "dq": (scale * (d_scores * slope) @ k).swapaxes(1, 2),
        "dk": per_key_head(scale * (d_scores * slope).mT @ q),
        "dv": per_key_head((weights * dropout).mT @ d_out),
    }
    if bias is not None:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        shared = tuple(axis for axis in range(4) if shape[axis] == 1)
        results["d_bias"] = d_scores.sum(shared).reshape(bias.shape)
    return results


class MismatchError(AssertionError):
    """A result differs from its reference."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise MismatchError(fault)


def assert_close(
    got: Mapping[str, np.ndarray | jax.Array], want: Results, dtype: DTypeLike = "float32"
) -> None:
    """Raises unless each array is within a few roundings of `want`, relative to its amax."""
    roundings = 100 if jnp.dtype(dtype) == jnp.float32 else 2  # float32 also does the summing
    for name, value in got.items():
        wanted = want[name]
        require(value.shape == wanted.shape, f"{name} has shape {value.shape}, not {wanted.shape}")
        tolerance = roundings * float(jnp.finfo(dtype).eps) * max(1, np.abs(wanted).max())
        error = np.abs(np.asarray(value, np.float64) - wanted).max()
        require(error <= tolerance, f"{name} is off by {error:.3g}, and may be by {tolerance:.3g}")


def computed(
    attend: Callable[..., jax.Array],
    *inputs: np.ndarray,
    bias: np.ndarray | None = None,
    **options: object,
) -> Results:
    """Returns the output and the gradients of `attend`, named as in `expected`."""
    arrays = {name: x for name, x in options.items() if hasattr(x, "shape")}

    @functools.partial(jax.jit, compiler_options=cuda.compiler_options())
    def run(qkv: Tree, d_out: jax.Array, bias: Tree, arrays: Tree) -> tuple[jax.Array, ...]:
        out, pull_back = jax.vjp(
            lambda *x: attend(*x[:3], bias=x[3], **(options | arrays)), *qkv, bias
        )
        return out, *pull_back(d_out)

    outputs = run(inputs[:3], inputs[3], bias, arrays)
    results = zip(("out", "dq", "dk", "dv", "d_bias"), outputs, strict=True)
    return {name: np.asarray(x) for name, x in results if x is not None}


def check(attend: Callable[..., jax.Array], *inputs: np.ndarray, **options: Any) -> Results:
    """Returns the output and the gradients of `attend`, and raises unless they match float64."""
    got = computed(attend, *inputs, **options)
    dtypes = {got[name].dtype for name in ("out", "dq", "dk", "dv")}
    require(dtypes == {inputs[0].dtype}, f"the results are {dtypes}, not {inputs[0].dtype}")
    assert_close(got, expected(*inputs, **options), inputs[0].dtype)
    return got
