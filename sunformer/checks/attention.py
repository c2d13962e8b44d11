"""Checks of each option of attention, on each back end that takes it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.checks import oracle
from sunformer.ops import cuda
from sunformer.ops.attention import attention, attention_plan
from sunformer.ops.dispatch import Backend, RefusedError

Keywords = dict[str, Any]
Case = tuple[Keywords, Keywords]  # arguments of `make_inputs`, and of `attention`
_T, _S = 200, 140  # neither is whole tiles
SIZES: Keywords = {"T": _T, "E": 64}


def options() -> dict[str, Case]:
    """Returns the cases by name, each as the sizes of its inputs and its options."""
    rng, causal = np.random.default_rng(0), {"causal": True}
    records = np.sort(rng.integers(6, size=(2, _T)))

    def bias(*shape: int) -> np.ndarray:
        return rng.normal(size=shape).astype(np.float32)

    return {
        "plain": ({"S": _S}, {}),
        "causal": ({}, causal),
        "grouped heads": ({"H": 4, "K": 2, "E": 128}, causal | {"scale": 0.05}),
        "few queries": ({"T": 5, "S": _S, "H": 4, "K": 2}, causal),
        "wide heads": ({"E": 256}, causal),
        "one token": ({"T": 1, "E": 24}, causal),
        "causal window": ({}, causal | {"window": 70}),
        "window": ({"S": _S, "E": 80}, {"window": 33}),
        "offsets": ({"T": 5, "S": _S}, causal | {"q_offset": np.array([-2, 100], np.int32)}),
        "packed records": ({}, causal | {"segment_ids": records}),
        "any segments": (
            {"S": _S},
            {"segment_ids": records - 2, "kv_segment_ids": rng.integers(3, size=(2, _S))},
        ),
        "mask": ({}, causal | {"mask": np.arange(_T) >= np.array([3, 70]).reshape(2, 1, 1, 1)}),
        "bias": ({"S": _S}, {"bias": bias(1, 2, _T, _S)}),
        "bias on records": ({}, {"bias": bias(1, 2, _T, _T), "segment_ids": records}),
        "bias by key": ({}, causal | {"bias": bias(2, 1, 1, _T) + np.float32(100)}),
        "softcap": ({}, causal | {"softcap": 2.0, "bias": bias(2, 2, _T, _T)}),
        "dropout": ({"K": 1}, causal | {"dropout_rate": 0.3, "dropout_key": jax.random.key(1)}),
    }


def _variants(named: str) -> Iterator[tuple[str, str, str, list[str] | None]]:
    """Yields a back end, a fusion, a dtype, and the cases to run with them, or None for all."""
    few = ["causal", "dropout"]
    if named != "auto":
        if "attention" in Backend.named(named).ops:
            yield named, "auto", "float32", None
            yield named, "auto", "bfloat16", None
            yield named, "auto", "float16", few
        return
    if (gpu := cuda.gpu()) and gpu.has_bfloat16:
        for backend in ("cuda", "cudnn"):
            yield backend, "fine", "bfloat16", None
            yield backend, "fine", "float16", ["grouped heads", "packed records", "bias"]
        yield "xla", "fine", "float32", None
        yield "xla", "coarse", "float32", few
        yield "xla", "fine", "bfloat16", ["softcap", "dropout", "wide heads"]
        return
    yield "auto", "fine", "float32", None
    yield "auto", "coarse", "float32", few
    yield "auto", "auto", "bfloat16", few
    yield "auto", "auto", "float16", few[:1]
    yield "xla", "fine", "float32", ["packed records", "softcap"]


def _mapped(attend: Callable[..., jax.Array], *qkv: jax.Array, **options: object) -> jax.Array:
    """Runs `attend` under `vmap`, with the keys mapped along another axis than the queries."""
    q, k, v = (x[:, None] for x in qkv)
    return jax.vmap(functools.partial(attend, **options), (0, 1, 0))(q, k.swapaxes(0, 1), v)[:, 0]


def check_hidden_key(dtype: str) -> None:
    """Checks that a masked key has no weight, though its score is 2**17 above the others."""
    q, k, v = np.zeros((3, 1, 16, 1, 64), jnp.dtype(dtype))
    q[..., 0], k[:, 0, :, 0], v[:, 0] = 2**10, 2**10, 1
    out = attention(q, k, v, mask=np.arange(16) > 0)
    oracle.require(not out.any(), "a masked key shows in the output")


def checks(named: str = "auto") -> Iterator[tuple[str, oracle.Check]]:
    """Yields the name and function of each check of attention for a back end."""
    cases = options()
    for backend, fusion, dtype, chosen in _variants(named):
        how: Keywords = {"backend": backend, "fusion": fusion}
        attend = functools.partial(attention, **how)
        for name in chosen or cases:
            sizes, given = cases[name]
            inputs = oracle.make_inputs(**SIZES | sizes, dtype=dtype)
            title = f"attention, {dtype}: {name}"
            if named == "auto":
                try:
                    plan = attention_plan(inputs[0], inputs[1], inputs[2], **how, **given)
                except RefusedError:  # "auto" never sends it such a call
                    continue
                title = f"attention on {plan.backend}, {plan.fusion}, {dtype}: {name}"
            yield title, functools.partial(oracle.check, attend, *inputs, **given)
            if name == "causal" and not chosen:
                mapped = functools.partial(_mapped, attend)
                yield (
                    f"{title}, under vmap",
                    functools.partial(oracle.check, mapped, *inputs, **given),
                )
    if named == "auto":
        for dtype in ("bfloat16", "float16"):
            title = f"attention, {dtype}: a masked key with a huge score"
            yield title, functools.partial(check_hidden_key, dtype)
